#include "storage/redis/redis_sweep.h"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "base/status.h"
#include "storage/redis/redis_identity.h"
#include "storage/redis/redis_slots.h"

namespace reckv {
namespace {

// About a millisecond of the server's time, which its other clients wait.
constexpr absl::string_view kKeysPerScan = "500";
// A walk that loses its connection starts over, since its cursor means nothing to another server.
constexpr int kMaxSweepAttempts = 3;
// Replicas report once a second. WAIT would be quicker, but it covers only its own connection's
// writes, and so not those of an earlier attempt.
constexpr auto kReplicaPollInterval = std::chrono::milliseconds(50);
constexpr int kReplicaPolls = 60;

Status SlotsMoved() {
  return Unavailable("the remote cluster is moving slots, or its masters disagree about them");
}

// One master's part of a sweep, all on one connection. That connection is new, because the node's
// name may have moved on from a server that still takes itself for the primary.
class MasterSweep {
 public:
  MasterSweep(const SweepTarget& target, RedisNode& node, size_t mapped_slots, bool clustered)
      : target_(target),
        node_(node),
        mapped_slots_(mapped_slots),
        clustered_(clustered),
        was_up_(node.state() == RedisNode::State::kUp) {}

  // Whether it failed because something changed under it, so that another attempt may succeed.
  bool interrupted() const { return interrupted_; }

  Result<SlotView> ViewSlots() {
    RECKV_ASSIGN_OR_RETURN(const RedisAnswer nodes, Call({"CLUSTER", "NODES"}, REDIS_REPLY_STRING));
    std::optional<SlotView> view = ParseSlotView(TextOf(*nodes.reply));
    if (!view || view->own_slots != mapped_slots_) return SlotsMoved();
    return *std::move(view);
  }

  Status Erase() {
    RECKV_ASSIGN_OR_RETURN(const RedisIdentity before, Identify());
    // Whatever is unproven, the values that this server has are erased.
    RECKV_RETURN_IF_ERROR(Walk());
    RECKV_ASSIGN_OR_RETURN(RedisIdentity after, Identify());
    // A replica that lacks the erasures would bring the values back if it were promoted.
    const uint64_t erased_offset = after.written_offset;
    for (int poll = 0; after.confirmed_offset < erased_offset; ++poll) {
      if (poll == kReplicaPolls) return Failure("has a replica that has not confirmed the erasure");
      std::this_thread::sleep_for(kReplicaPollInterval);
      RECKV_ASSIGN_OR_RETURN(after, Identify());
    }
    if (before.role != after.role || before.replication_id != after.replication_id) {
      return Interrupt("changed its role or its replication id during the sweep");
    }
    return ProvePrimary(after);
  }

 private:
  Status Failure(absl::string_view what) const {
    return Unavailable("remote node %s %s", node_.endpoint().ToString(), what);
  }

  Status Interrupt(absl::string_view what) {
    interrupted_ = was_up_;
    return Failure(what);
  }

  Status Expect(int type, const RedisAnswer& answer) const {
    return answer.Is(type) ? Status() : Failure("answered " + Quote(std::string(answer.error())));
  }

  // Sends `commands` together, and waits for an answer to each.
  Result<std::vector<RedisAnswer>> Run(std::vector<RedisCommand> commands) {
    std::vector<std::future<RedisAnswer>> futures;
    for (RedisCommand& command : commands) {
      const auto promise = std::make_shared<std::promise<RedisAnswer>>();
      command.done = [promise](RedisAnswer answer) { promise->set_value(std::move(answer)); };
      command.channel = RedisNode::kSweepChannel;
      command.on_new_connection = !connection_ && futures.empty();
      futures.push_back(promise->get_future());
    }
    node_.Send(std::move(commands));
    std::vector<RedisAnswer> answers;
    answers.reserve(futures.size());
    for (std::future<RedisAnswer>& future : futures) answers.push_back(future.get());
    for (const RedisAnswer& answer : answers) {
      if (!answer.reply) return Interrupt("is out of service (" + node_.failure().message() + ")");
      if (!connection_) connection_ = answer.connection;
      if (answer.connection != connection_) return Interrupt("closed the sweep's connection");
    }
    return answers;
  }

  Result<RedisAnswer> Call(RedisCommand::Words words, int reply_type) {
    RECKV_ASSIGN_OR_RETURN(std::vector<RedisAnswer> answers, Run({RedisCommand(words, nullptr)}));
    RECKV_RETURN_IF_ERROR(Expect(reply_type, answers.front()));
    return std::move(answers.front());
  }

  Result<RedisIdentity> Identify() {
    RECKV_ASSIGN_OR_RETURN(const std::vector<RedisAnswer> answers, Run(RedisIdentity::Questions()));
    RedisIdentity identity;
    for (const RedisAnswer& answer : answers) identity.Learn(answer);
    return identity;
  }

  // An accepted UNLINK proves nothing: a replica may be writable, and there may be nothing to
  // erase.
  Status ProvePrimary(const RedisIdentity& server) {
    if (server.role == RedisIdentity::Role::kReplica) return Interrupt("has become a replica");
    if (server.role == RedisIdentity::Role::kUnknown) {
      return Failure("does not say whether it is a primary; let it answer HELLO or INFO");
    }
    if (!clustered_ && server.mode != RedisIdentity::Mode::kStandalone) {
      return Failure("may be one node of a cluster; allow CLUSTER SLOTS and CLUSTER NODES");
    }
    return {};
  }

  // SCAN returns every key that is on the node from its first call to its last.
  Status Walk() {
    std::string cursor = "0";
    do {
      RECKV_ASSIGN_OR_RETURN(
          const RedisAnswer page,
          Call({"SCAN", cursor, "MATCH", target_.prefix + "*", "COUNT", kKeysPerScan},
               REDIS_REPLY_ARRAY));
      if (page.reply->elements != 2) return Failure("gave no cursor for SCAN");
      cursor = std::string(TextOf(*page.reply->element[0]));
      const redisReply& keys = *page.reply->element[1];
      RECKV_RETURN_IF_ERROR(ErasePage({keys.element, keys.elements}));
    } while (cursor != "0");
    return {};
  }

  Status ErasePage(std::span<redisReply*> keys) {
    const std::string last_byte = absl::StrCat(target_.head_bytes - 1);
    std::vector<RedisCommand> reads;
    for (const redisReply* key : keys) {
      reads.push_back({{"GETRANGE", TextOf(*key), "0", last_byte}, nullptr});
    }
    RECKV_ASSIGN_OR_RETURN(const std::vector<RedisAnswer> heads, Run(std::move(reads)));
    std::vector<RedisCommand> erasures;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!absl::StartsWith(heads[i].error(), "WRONGTYPE")) {
        RECKV_RETURN_IF_ERROR(Expect(REDIS_REPLY_STRING, heads[i]));
        if (!target_.matches(std::as_bytes(std::span(heads[i].reply->str, heads[i].reply->len))))
          continue;
      }
      erasures.push_back({{"UNLINK", TextOf(*keys[i])}, nullptr});
    }
    RECKV_ASSIGN_OR_RETURN(const std::vector<RedisAnswer> counts, Run(std::move(erasures)));
    for (const RedisAnswer& count : counts)
      RECKV_RETURN_IF_ERROR(Expect(REDIS_REPLY_INTEGER, count));
    return {};
  }

  const SweepTarget& target_;
  RedisNode& node_;
  const size_t mapped_slots_;
  const bool clustered_;
  const bool was_up_;
  std::optional<uint64_t> connection_;
  bool interrupted_ = false;
};

// The masters must agree: one that has been replaced while cut off from the rest does not know it.
Result<std::vector<SlotView>> AgreedViews(std::span<MasterSweep> masters) {
  std::vector<SlotView> views;
  for (MasterSweep& master : masters) {
    RECKV_ASSIGN_OR_RETURN(views.emplace_back(), master.ViewSlots());
    if (views.back().ranges_by_owner != views.front().ranges_by_owner) return SlotsMoved();
  }
  // Two addresses may lead to one master, and would then leave another unswept.
  for (const auto& [owner, ranges] : views.front().ranges_by_owner) {
    if (std::ranges::count(views, owner, &SlotView::id) != 1) {
      return Unavailable(
          "the remote cluster's primary %s was not reached; let each node announce an address "
          "that leads to it alone",
          Quote(owner));
    }
  }
  return views;
}

// Whatever fails, the masters that do answer are swept.
Status EraseOnAll(std::span<MasterSweep> masters) {
  std::vector<std::future<Status>> erasures;
  erasures.reserve(masters.size());
  for (MasterSweep& master : masters) erasures.push_back(std::async(&MasterSweep::Erase, &master));
  Status outcome;
  for (std::future<Status>& erasure : erasures) {
    if (const Status erased = erasure.get(); outcome.ok()) outcome = erased;
  }
  return outcome;
}

// A key that moved from a node not yet swept to one already swept would be missed. So all masters
// must hold the same slots after the whole sweep as before it.
Status EraseOnCluster(std::span<MasterSweep> masters) {
  const Result<std::vector<SlotView>> before = AgreedViews(masters);
  const Status erased = EraseOnAll(masters);
  RECKV_RETURN_IF_ERROR(before.status());
  RECKV_RETURN_IF_ERROR(erased);
  RECKV_ASSIGN_OR_RETURN(const std::vector<SlotView> after, AgreedViews(masters));
  return after == *before ? Status() : SlotsMoved();
}

}  // namespace

Status SweepRedis(RedisCluster& cluster, const SweepTarget& target) {
  for (int attempt = 1;; ++attempt) {
    RECKV_ASSIGN_OR_RETURN(const RedisCluster::Topology topology, cluster.RefreshTopology());
    if (topology.masters.empty()) return Unavailable("no node of the remote cluster has a slot");
    std::vector<MasterSweep> masters;
    masters.reserve(topology.masters.size());
    for (const auto& [node, slots] : topology.masters) {
      masters.emplace_back(target, *node, slots, topology.clustered);
    }
    Status swept = topology.clustered ? EraseOnCluster(masters) : EraseOnAll(masters);
    if (attempt == kMaxSweepAttempts || std::ranges::none_of(masters, &MasterSweep::interrupted)) {
      return swept;
    }
  }
}

}  // namespace reckv
