#include "cli/forget/erasure.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/commands/request_line.h"

namespace reckv::tools {
namespace {

// An even balancer sends so many probes to the same one of two replicas once in two billion runs.
constexpr int kProbes = 32;
// A probe erases nobody, and so is answered at once.
constexpr double kLongestProbeSeconds = 10;

constexpr const char* kNameTheReplicas =
    "name each replica's own address, or a DNS name that has them all";

struct ForgetAnswer {
  std::string replica;
  uint64_t erased_blocks = 0;
};

Result<ForgetAnswer> ReadAnswer(const cli::HttpReply& reply) {
  if (reply.status == 403) {
    return Unavailable("%s; if that is a proxy, %s", reply.Explain(), kNameTheReplicas);
  }
  if (!reply.ok()) return Unavailable("%s", reply.Explain());
  const auto refuse = [](std::string_view text) {
    return Unavailable("%s is no answer to forget; name the HTTP port of `reckv serve`",
                       Quote(text));
  };
  const Result<JsonDocument> body = JsonDocument::Parse(reply.json(), {.remedy = ""});
  if (!body.ok()) return refuse(reply.body);
  for (const JsonValue output : body->root()["outputs"]) {
    if (output["name"].string() != "answer" || output["data"].size() != 1) continue;
    const std::string text = (*output["data"].begin()).Text();
    const Result<JsonDocument> line = JsonDocument::Parse(text, {.remedy = ""});
    const JsonValue answer = line.ok() ? line->root() : JsonValue();
    const std::optional<int64_t> blocks = answer["erased_blocks"].natural();
    if (answer["ok"].boolean() != true || !blocks) return refuse(text);
    return ForgetAnswer{std::string(answer["replica"].string().value_or("")),
                        static_cast<uint64_t>(*blocks)};
  }
  return refuse(reply.body);
}

}  // namespace

void Erasure::Probe() {
  for (int probe = 0; probe < kProbes && status_.ok(); ++probe) {
    // The ids are far apart, since a weak hash would keep neighbours together.
    const auto id = static_cast<UserId>(probe * uint64_t{0x9E3779B97F4A7C15} >> 1);
    const cli::HttpReply reply = Call({}, id, std::min(timeout_s_, kLongestProbeSeconds));
    listening_ |= reply.end != cli::HttpReply::End::kNoConnection;
    // A server that gives no name may also refuse an empty list.
    status_ = reply.status == 400 ? AcceptReplica("") : Accept(reply);
  }
}

void Erasure::Erase(std::span<const UserId> users) {
  while (status_.ok() && !users.empty()) {
    const std::span<const UserId> part = users.first(std::min(users.size(), kMaxListedUsers));
    users = users.subspan(part.size());
    status_ = Accept(Call(part, part.front(), timeout_s_));
  }
}

cli::HttpReply Erasure::Call(std::span<const UserId> users, UserId routed_as, double timeout_s) {
  return client_.Call(
      {.url = server_.url.base + "/v2/models/forget/infer",
       .body = absl::StrCat(R"({"inputs":[{"name":"request","datatype":"BYTES","shape":[1,1],)",
                            R"("data":["{\"users\":[)", absl::StrJoin(users, ","), R"(]}"]}]})"),
       .headers = {"Content-Type: application/json", absl::StrCat("X-User-Id: ", routed_as)},
       .timeout_s = timeout_s,
       .address = server_.address});
}

Status Erasure::Accept(const cli::HttpReply& reply) {
  RECKV_ASSIGN_OR_RETURN(const ForgetAnswer answer, ReadAnswer(reply));
  erased_blocks_ += answer.erased_blocks;
  return AcceptReplica(answer.replica);
}

Status Erasure::AcceptReplica(const std::string& name) {
  if (!replica_) replica_ = name;
  if (replica_ == name) return {};
  return Unavailable(
      "the replicas %s and %s both answered, so this is a balancer, or a replica that has just "
      "restarted; %s",
      Quote(*replica_), Quote(name), kNameTheReplicas);
}

}  // namespace reckv::tools
