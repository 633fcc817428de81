// An op is a function and a row of Ops(). Without a cache there is nothing to flush or evict,
// so those succeed, and one script runs with and without --no-cache.
#include "ops.h"

#include <algorithm>
#include <array>
#include <span>

#include "answer_json.h"
#include "cli/json.h"
#include "cli/wording.h"

namespace reckv::tools {
namespace {

using Names = std::vector<std::string_view>;

bool Contains(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

Result<std::string> Done(const Status& status) {
  if (!status.ok()) return status;
  return std::string(R"({"ok":true})");
}

Result<std::string> Flush(const RequestLine& /*line*/, Scorer& scorer) {
  return Done(scorer.cache() ? scorer.cache()->Flush() : Status());
}

Result<std::string> Evict(const RequestLine& line, Scorer& scorer) {
  struct NamedTier {
    std::string_view name;
    Tier tier;
  };
  static constexpr auto kTiers =
      std::to_array<NamedTier>({{"gpu", Tier::kGpu}, {"cpu", Tier::kCpu}, {"ssd", Tier::kSsd}});
  const auto named = cli::FindByName("tier", line.tier, kTiers);
  if (!named.ok()) return named.status();
  std::optional<UserId> user;
  if (Contains(line.keys, "user")) user = line.requests[0].user;
  return Done(scorer.cache() ? scorer.cache()->Evict((*named)->tier, user) : Status());
}

Result<std::string> Forget(const RequestLine& line, Scorer& scorer) {
  const bool one = Contains(line.keys, "user");
  if (one == Contains(line.keys, "users")) {
    return cli::BadInput(one ? R"(forget takes "user" or "users", not both; remove one)"
                             : R"(forget needs "user" or a list of "users"; add one)");
  }
  const std::span<const UserId> users =
      one ? std::span(&line.requests[0].user, 1) : std::span(line.listed_users);
  std::vector<uint64_t> erased(users.size());
  const Status status = scorer.cache() ? scorer.cache()->ForgetUsers(users, erased)
                                       : ForgetStoredUsers(scorer.options(), users, erased);
  if (!status.ok()) return status;
  return ErasureJson(erased);
}

Result<std::string> Prefetch(const RequestLine& line, Scorer& scorer) {
  // Without a cache, scoring no candidates checks the history and does nothing else.
  return Done(scorer.cache() ? scorer.model().Prefetch(line.requests[0], *scorer.cache())
                             : scorer.model().forward_nokvcache(line.requests).status());
}

Result<std::string> Stats(const RequestLine& /*line*/, Scorer& scorer) {
  return cli::StatsJson(scorer.Stats());
}

struct Op {
  std::string_view name;
  Result<std::string> (*run)(const RequestLine&, Scorer&);
  Names required_keys;
  Names optional_keys;
};

const std::vector<Op>& Ops() {
  static const std::vector<Op> ops = {
      {"flush", Flush},
      {"evict", Evict, {"tier"}, {"user"}},
      {"forget", Forget, {}, {"user", "users"}},
      {"prefetch", Prefetch, {"user", "items"}, {"context", "actions", "timestamps", "time"}},
      {"stats", Stats},
  };
  return ops;
}

Status CheckKeys(const Op& op, const Names& keys) {
  const std::string name(op.name);
  for (const std::string_view key : op.required_keys) {
    if (!Contains(keys, key)) return cli::BadInput(name + " needs " + cli::Quote(key) + "; add it");
  }
  for (const std::string_view key : keys) {
    if (key != "op" && !Contains(op.required_keys, key) && !Contains(op.optional_keys, key)) {
      return cli::BadInput(name + " takes no " + cli::Quote(key) + "; remove it");
    }
  }
  return {};
}

}  // namespace

Result<std::string> RunOp(const RequestLine& line, Scorer& scorer) {
  const Result<const Op*> op = cli::FindByName("op", line.op.value_or(""), Ops());
  if (!op.ok()) return op.status();
  if (Status status = CheckKeys(**op, line.keys); !status.ok()) return status;
  return (*op)->run(line, scorer);
}

}  // namespace reckv::tools
