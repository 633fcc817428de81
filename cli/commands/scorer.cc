// An op is a function and a row of Ops(). Without a cache there is nothing to flush or evict,
// so those succeed, and one script runs with and without --no-cache.
#include "scorer.h"

#include <array>
#include <span>

#include "absl/algorithm/container.h"
#include "answer_json.h"
#include "base/config/nearest_name.h"
#include "base/status.h"
#include "cli/json.h"

namespace reckv::tools {
namespace {

Result<std::string> Done(const Status& status) {
  RECKV_RETURN_IF_ERROR(status);
  return std::string(R"({"ok":true})");
}

Result<std::string> Flush(const RequestLine& /*line*/, Scorer& scorer) {
  return Done(scorer.cache ? scorer.cache->Flush() : Status());
}

Result<std::string> Evict(const RequestLine& line, Scorer& scorer) {
  struct NamedTier {
    std::string_view name;
    Tier tier;
  };
  static constexpr auto kTiers =
      std::to_array<NamedTier>({{"gpu", Tier::kGpu}, {"cpu", Tier::kCpu}, {"ssd", Tier::kSsd}});
  RECKV_ASSIGN_OR_RETURN(const NamedTier* named, FindByName("tier", line.tier, kTiers));
  std::optional<UserId> user;
  if (line.Has("user")) user = line.requests[0].user;
  return Done(scorer.cache ? scorer.cache->Evict(named->tier, user) : Status());
}

Result<std::string> Forget(const RequestLine& line, Scorer& scorer) {
  RECKV_ASSIGN_OR_RETURN(const std::span<const UserId> users, line.UsersToForget());
  std::vector<uint64_t> erased(users.size());
  RECKV_RETURN_IF_ERROR(scorer.cache ? scorer.cache->ForgetUsers(users, erased)
                                     : ForgetStoredUsers(scorer.options, users, erased));
  return ErasureJson(erased);
}

Result<std::string> Prefetch(const RequestLine& line, Scorer& scorer) {
  // Without a cache, scoring no candidates checks the history and does nothing else.
  return Done(scorer.cache ? scorer.model.Prefetch(line.requests[0], *scorer.cache)
                           : scorer.model.forward_nokvcache(line.requests).status());
}

Result<std::string> Stats(const RequestLine& /*line*/, Scorer& scorer) {
  return cli::StatsJson(scorer.cache ? scorer.cache->Stats() : scorer.uncached_stats);
}

struct Op {
  std::string_view name;
  Result<std::string> (*run)(const RequestLine&, Scorer&);
  std::vector<std::string_view> required_keys;
  std::vector<std::string_view> optional_keys;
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

Status CheckKeys(const Op& op, const RequestLine& line) {
  for (const std::string_view key : op.required_keys) {
    if (!line.Has(key)) return InvalidArgument(R"(%s needs "%s"; add it)", op.name, key);
  }
  for (const std::string_view key : line.keys) {
    if (key != "op" && !absl::c_linear_search(op.required_keys, key) &&
        !absl::c_linear_search(op.optional_keys, key))
      return InvalidArgument(R"(%s takes no "%s"; remove it)", op.name, key);
  }
  return {};
}

Result<std::string> AnswerRequests(const RequestLine& line, Scorer& scorer) {
  const Model& model = scorer.model;
  RECKV_ASSIGN_OR_RETURN(std::vector<Answer> answers,
                         scorer.cache ? model.forward_with_kvcache(line.requests, *scorer.cache)
                                      : model.forward_nokvcache(line.requests));
  std::vector<Result<Answer>> results;
  results.reserve(answers.size());
  for (Answer& answer : answers) {
    if (!scorer.cache) {
      ++scorer.uncached_stats.requests;
      ++scorer.uncached_stats.uncached_requests;
      scorer.uncached_stats.tokens += answer.tokens;
    }
    results.emplace_back(std::move(answer));
  }
  std::string json;
  AppendAnswersJson(line, results, model.num_outputs(), json);
  return json;
}

}  // namespace

Result<std::string> Scorer::AnswerLine(std::string_view text) {
  RECKV_ASSIGN_OR_RETURN(const RequestLine line, ParseRequestLine(text));
  if (!line.op) return AnswerRequests(line, *this);
  RECKV_ASSIGN_OR_RETURN(const Op* op, FindByName("op", line.op.value_or(""), Ops()));
  RECKV_RETURN_IF_ERROR(CheckKeys(*op, line));
  return op->run(line, *this);
}

}  // namespace reckv::tools
