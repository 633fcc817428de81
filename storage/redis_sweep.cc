#include "storage/redis_sweep.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

// About a millisecond of the server's time, which its other clients wait.
constexpr absl::string_view kKeysPerScan = "500";

// Commands for one node, sent together.
class Pipeline {
 public:
  void Add(RedisCommand::Words words) {
    const auto promise = std::make_shared<std::promise<RedisAnswer>>();
    answers_.push_back(promise->get_future());
    commands_.emplace_back(words,
                           [promise](RedisAnswer got) { promise->set_value(std::move(got)); });
    commands_.back().channel = RedisNode::kSweepChannel;
  }

  std::vector<RedisAnswer> Run(RedisNode& node) && {
    node.Send(std::move(commands_));
    std::vector<RedisAnswer> answers;
    answers.reserve(answers_.size());
    for (std::future<RedisAnswer>& answer : answers_) answers.push_back(answer.get());
    return answers;
  }

 private:
  std::vector<RedisCommand> commands_;
  std::vector<std::future<RedisAnswer>> answers_;
};

RedisAnswer Call(RedisNode& node, RedisCommand::Words words) {
  Pipeline pipeline;
  pipeline.Add(words);
  return std::move(std::move(pipeline).Run(node).front());
}

Status Expect(int type, const RedisAnswer& answer, const RedisNode& node) {
  if (answer.Is(type)) return {};
  return Unavailable("remote node %s %s", node.endpoint().ToString(),
                     answer.reply ? "answered " + Quote(std::string(answer.error()))
                                  : "is out of reach (" + node.failure().message() + ")");
}

Status SlotsMoved() { return Unavailable("the remote cluster is moving slots"); }

// A master's epoch and slots in its own words, which change whenever a slot comes or goes. Fails if
// one is on its way, or if the node does not have as many as the map says.
Result<std::string> Holdings(RedisNode& node, size_t mapped_slots) {
  const RedisAnswer answer = Call(node, {"CLUSTER", "NODES"});
  RECKV_RETURN_IF_ERROR(Expect(REDIS_REPLY_STRING, answer, node));
  constexpr size_t kFlags = 2;
  constexpr size_t kEpoch = 6;
  constexpr size_t kFirstRange = 8;
  for (const absl::string_view line : absl::StrSplit(TextOf(*answer.reply), '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < kFirstRange || !absl::StrContains(fields[kFlags], "myself")) continue;
    std::string holdings(fields[kEpoch]);
    size_t slots = 0;
    for (const absl::string_view range : std::span(fields).subspan(kFirstRange)) {
      size_t first = 0;
      size_t last = 0;
      // "5" or "5-9". A slot on its way is in brackets.
      if (!absl::SimpleAtoi(range.substr(0, range.find('-')), &first) ||
          !absl::SimpleAtoi(range.substr(range.find('-') + 1), &last)) {
        return SlotsMoved();
      }
      slots += last - first + 1;
      absl::StrAppend(&holdings, " ", range);
    }
    if (slots == mapped_slots) return holdings;
  }
  return SlotsMoved();
}

// SCAN returns every key that is on the node from its first call to its last.
Status SweepNode(RedisNode& node, const std::string& prefix, size_t head_bytes,
                 const RemoteStore::HeadTest& doomed) {
  const std::string last_byte = absl::StrCat(head_bytes - 1);
  std::string cursor = "0";
  do {
    const RedisAnswer page =
        Call(node, {"SCAN", cursor, "MATCH", prefix + "*", "COUNT", kKeysPerScan});
    RECKV_RETURN_IF_ERROR(Expect(REDIS_REPLY_ARRAY, page, node));
    if (page.reply->elements != 2) return Unavailable("a remote node gave no cursor for SCAN");
    cursor = std::string(TextOf(*page.reply->element[0]));
    const std::span keys(page.reply->element[1]->element, page.reply->element[1]->elements);

    Pipeline reads;
    for (const redisReply* key : keys) reads.Add({"GETRANGE", TextOf(*key), "0", last_byte});
    const std::vector<RedisAnswer> heads = std::move(reads).Run(node);
    Pipeline erasures;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!absl::StartsWith(heads[i].error(), "WRONGTYPE")) {
        RECKV_RETURN_IF_ERROR(Expect(REDIS_REPLY_STRING, heads[i], node));
        if (!doomed(std::as_bytes(std::span(heads[i].reply->str, heads[i].reply->len)))) continue;
      }
      erasures.Add({"UNLINK", TextOf(*keys[i])});
    }
    for (const RedisAnswer& erased : std::move(erasures).Run(node)) {
      RECKV_RETURN_IF_ERROR(Expect(REDIS_REPLY_INTEGER, erased, node));
    }
  } while (cursor != "0");
  return {};
}

// A key that moved from a node not yet swept to one already swept would be missed. So all masters
// must hold the same slots after the whole sweep as before it.
Result<std::vector<std::string>> AllHoldings(const RedisCluster::Survey& survey) {
  std::vector<std::string> all;
  if (!survey.clustered) return all;
  for (const auto& [node, slots] : survey.masters) {
    RECKV_ASSIGN_OR_RETURN(all.emplace_back(), Holdings(*node, slots));
  }
  return all;
}

}  // namespace

Status SweepRedis(RedisCluster& cluster, const std::string& prefix, size_t head_bytes,
                  const RemoteStore::HeadTest& doomed) {
  RECKV_ASSIGN_OR_RETURN(const RedisCluster::Survey survey, cluster.Resurvey());
  // Whatever fails, the nodes that do answer are swept.
  const Result<std::vector<std::string>> before = AllHoldings(survey);
  std::vector<std::future<Status>> sweeps;
  sweeps.reserve(survey.masters.size());
  for (const auto& master : survey.masters) {
    sweeps.push_back(
        std::async([&] { return SweepNode(*master.first, prefix, head_bytes, doomed); }));
  }
  Status outcome = before.status();
  for (std::future<Status>& sweep : sweeps) {
    if (const Status swept = sweep.get(); outcome.ok()) outcome = swept;
  }
  RECKV_RETURN_IF_ERROR(outcome);
  RECKV_ASSIGN_OR_RETURN(const std::vector<std::string> after, AllHoldings(survey));
  return after == *before ? Status() : SlotsMoved();
}

}  // namespace reckv
