#include "storage/redis/redis_cluster.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "storage/redis/redis_slots.h"

namespace reckv {
namespace {

using State = RedisNode::State;

constexpr int kMaxRedirections = 5;
constexpr auto kMapInterval = std::chrono::milliseconds(500);
constexpr auto kMinMapWait = std::chrono::seconds(1);
constexpr Duration kMapWaitTurn = std::chrono::milliseconds(200);

void LogDown(const RedisNode& node) {
  LogWarning("remote node %s is out of service (%s); its blocks are recomputed until it answers",
             node.endpoint().ToString(), node.failure().message());
}

}  // namespace

// CRC-16/XMODEM, as the cluster specification prescribes.
uint16_t RedisCluster::SlotOf(absl::string_view key) {
  static constexpr auto kTable = [] {
    std::array<uint16_t, 256> table{};
    for (unsigned byte = 0; byte < table.size(); ++byte) {
      unsigned crc = byte << 8;
      for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
      table[byte] = static_cast<uint16_t>(crc);
    }
    return table;
  }();
  uint16_t crc = 0;
  for (const char c : key) crc = (crc << 8) ^ kTable[(crc >> 8) ^ static_cast<uint8_t>(c)];
  return crc % kRedisSlots;
}

RedisCluster::RedisCluster(const std::vector<Endpoint>& seeds, RedisAccess access, Duration timeout)
    : access_(std::move(access)), timeout_(timeout), slots_(kRedisSlots) {
  for (const Endpoint& seed : seeds) {
    seeds_.push_back(std::make_shared<RedisNode>(seed, RedisNode::Use::kSeed, access_, timeout_,
                                                 static_cast<Listener&>(*this)));
  }
}

RedisCluster::~RedisCluster() {
  std::vector<NodePtr> nodes;
  {
    MutexLock lock(mutex_);
    closing_ = true;
    nodes = SeedsAndNodes();
  }
  for (const NodePtr& node : nodes) node->Stop();
}

Status RedisCluster::Connect() {
  std::vector<NodePtr> down;
  bool still_trying = false;
  {
    MutexLock lock(mutex_);
    for (const NodePtr& seed : seeds_) RECKV_RETURN_IF_ERROR(seed->Start());
    const bool mapped = AwaitMap(0);
    if (!mapped && unusable_.code() == StatusCode::kInvalidArgument) return unusable_;
    for (const NodePtr& node : SeedsAndNodes()) {
      if (node->state() != State::kDown) continue;
      if (node->is_seed() && nodes_.contains(node->endpoint())) continue;
      const Status failure = node->failure();
      if (!mapped && failure.code() == StatusCode::kInvalidArgument) {
        return failure.At("remote node " + node->endpoint().ToString());
      }
      down.push_back(node);
    }
    connected_ = true;
    const std::set<const RedisNode*> failed_early = std::move(failed_early_);
    still_trying = !mapped && down.empty();
    // A node that went down just now has yet to call Changed, which will log it.
    std::erase_if(down, [&](const NodePtr& node) { return !failed_early.contains(node.get()); });
  }
  if (still_trying) {
    LogWarning("remote node %s has not answered yet; blocks are recomputed until it does",
               seeds_.front()->endpoint().ToString());
  }
  for (const NodePtr& node : down) LogDown(*node);
  return {};
}

Result<RedisCluster::Topology> RedisCluster::RefreshTopology() {
  std::vector<NodePtr> up;
  uint64_t maps = 0;
  {
    MutexLock lock(mutex_);
    maps = maps_;
    unusable_ = {};
    for (const NodePtr& node : SeedsAndNodes()) {
      node->state() == State::kUp ? up.push_back(node) : node->RetryNow();
    }
  }
  for (const NodePtr& node : up) AskForMap(*node);
  MutexLock lock(mutex_);
  if (AwaitMap(maps)) return topology_;
  RECKV_RETURN_IF_ERROR(unusable_);
  const RedisNode& seed = *seeds_.front();
  return Unavailable("remote node %s is out of service (%s)", seed.endpoint().ToString(),
                     seed.state() == State::kDown ? seed.failure().message() : "no answer");
}

// Also waits for the nodes that are still connecting, and for the seeds' maps, since the URL may
// now lead to another cluster. It counts the wait in turns, so that a pause of this process uses up
// only one.
bool RedisCluster::AwaitMap(uint64_t newer_than) {
  Duration left = std::max<Duration>(timeout_, kMinMapWait);
  while (left > Duration::zero() &&
         (CountNodes(State::kNew) > 0 || maps_due_from_seeds_ > 0 ||
          (maps_ == newer_than && unusable_.ok() && CountNodes(State::kUp) > 0))) {
    const Time start = RedisClock::now();
    changed_.WaitUntil(mutex_, start + std::min(left, kMapWaitTurn));
    left -= std::min(RedisClock::now() - start, kMapWaitTurn);
  }
  return maps_ > newer_than;
}

std::vector<RedisCluster::NodePtr> RedisCluster::SeedsAndNodes() const {
  std::vector<NodePtr> all = seeds_;
  for (const auto& [endpoint, node] : nodes_) all.push_back(node);
  return all;
}

size_t RedisCluster::CountNodes(State state) const {
  return std::ranges::count(SeedsAndNodes(), state, &RedisNode::state);
}

Result<RedisCluster::NodePtr> RedisCluster::NodeAt(const Endpoint& endpoint) {
  if (const auto known = nodes_.find(endpoint); known != nodes_.end()) return known->second;
  if (closing_) return Unavailable("the cache is closing");
  auto node = std::make_shared<RedisNode>(endpoint, RedisNode::Use::kBlocks, access_, timeout_,
                                          static_cast<Listener&>(*this));
  RECKV_RETURN_IF_ERROR(node->Start());
  return nodes_[endpoint] = node;
}

void RedisCluster::Send(std::vector<RedisCommand> commands) {
  std::map<NodePtr, std::vector<RedisCommand>> batches;
  {
    MutexLock lock(mutex_);
    for (RedisCommand& command : commands) {
      batches[slots_[command.slot.value_or(0)]].push_back(std::move(command));
    }
  }
  for (auto& [node, batch] : batches) {
    if (node) {
      node->Send(std::move(batch));
    } else {
      for (const RedisCommand& command : batch) command.done({});
    }
  }
}

RedisCluster::NodePtr RedisCluster::NodeOf(uint16_t slot) const {
  MutexLock lock(mutex_);
  return slots_[slot];
}

size_t RedisCluster::nodes_down() const {
  MutexLock lock(mutex_);
  if (maps_ == 0) return seeds_.size();
  return std::ranges::count_if(
      topology_.masters, [](const auto& master) { return master.first->state() == State::kDown; });
}

void RedisCluster::Changed(RedisNode& node, State before, bool new_failure) {
  const bool up = node.state() == State::kUp;
  if (!up && before == State::kUp && !node.is_seed()) ++outages_;
  bool logs = false;
  bool wants_map = false;
  {
    MutexLock lock(mutex_);
    if (!connected_ && !up) failed_early_.insert(&node);
    // Once there is a map, a seed that fails costs no blocks.
    logs = connected_ && (!node.is_seed() || maps_ == 0);
    // Its slots may have gone to another, if it has been away.
    wants_map = up && (maps_ == 0 || before == State::kDown);
    changed_.NotifyAll();
  }
  if (wants_map) AskForMap(node, /*just_greeted=*/true);
  if (logs && up && before == State::kDown) {
    LogInfo("remote node %s is back in service", node.endpoint().ToString());
  } else if (logs && !up && (before != State::kDown || new_failure)) {
    LogDown(node);
  }
}

bool RedisCluster::ServesEverySlot() const {
  size_t served = 0;
  for (const auto& [master, slots] : topology_.masters) {
    if (master->state() != State::kDown) served += slots;
  }
  return served == kRedisSlots;
}

// The seeds that are up take turns. Null if there is none, or if one has yet to answer.
RedisNode* RedisCluster::NextSeed() {
  for (size_t i = 0; i < seeds_.size() && maps_due_from_seeds_ == 0; ++i) {
    RedisNode& seed = *seeds_[next_seed_++ % seeds_.size()];
    if (seed.state() == State::kUp) return &seed;
  }
  return nullptr;
}

// While a slot has no master in service, a replica may take it over at any time. A seed is then
// asked as well, because every node that is known may have left the cluster.
void RedisCluster::Tick(RedisNode& node) {
  RedisNode* seed = nullptr;
  {
    MutexLock lock(mutex_);
    if (RedisClock::now() - last_asked_ < kMapInterval) return;
    if (!ServesEverySlot()) {
      seed = NextSeed();
    } else if (!map_is_stale_) {
      return;
    }
  }
  if (!node.is_seed()) AskForMap(node);
  if (seed != nullptr) AskForMap(*seed);
}

void RedisCluster::AskForMap(RedisNode& node, bool just_greeted) {
  RedisCommand question({"CLUSTER", "SLOTS"}, [this, &node](RedisAnswer answer) {
    if (answer.reply) {
      TakeMap(node, answer);
      RetireUnusedNodes();
    }
    MutexLock lock(mutex_);
    if (node.is_seed()) --maps_due_from_seeds_;
    changed_.NotifyAll();
  });
  {
    MutexLock lock(mutex_);
    last_asked_ = RedisClock::now();
    if (node.is_seed()) ++maps_due_from_seeds_;
    // A seed's last connection may have led to a node that is cut off, or not in the cluster.
    question.on_new_connection = node.is_seed() && topology_.clustered && !just_greeted;
  }
  node.Send({std::move(question)});
}

// Whether a node that answered CLUSTER SLOTS with `error` can be taken to have every slot.
Status RedisCluster::CheckSingleServer(const RedisNode& node, absl::string_view error) const {
  const std::string address = node.endpoint().ToString();
  if (!absl::StartsWith(error, "ERR") && !absl::StartsWith(error, "NOPERM")) {
    return Unavailable("remote node %s answered CLUSTER SLOTS with %s", address,
                       Quote(std::string(error)));
  }
  if (node.in_cluster_mode()) {
    return InvalidArgument(
        "remote node %s is in cluster mode, but answered CLUSTER SLOTS with %s; allow CLUSTER "
        "SLOTS and CLUSTER NODES",
        address, Quote(std::string(error)));
  }
  if (seeds_.size() == 1) return {};
  return InvalidArgument(
      "remote_url names %d nodes, but %s is not in cluster mode; name one server, or nodes of one "
      "cluster",
      seeds_.size(), address);
}

void RedisCluster::TakeMap(RedisNode& from, const RedisAnswer& answer) {
  const bool clustered = answer.Is(REDIS_REPLY_ARRAY);
  MutexLock lock(mutex_);
  // A node without slots may be of a cluster that the URL has left, so its map is a last resort.
  const auto is_from = [&](const auto& master) { return master.first.get() == &from; };
  if (!from.is_seed() && std::ranges::none_of(topology_.masters, is_from) && !map_is_stale_ &&
      ServesEverySlot()) {
    return;
  }
  std::vector<SlotRange> ranges;
  if (clustered) {
    ranges = ParseSlotMap(*answer.reply, from.endpoint());
    if (ranges.empty() && maps_ > 0) return;  // It has been reset, and knows less than we do.
  } else {
    unusable_ = CheckSingleServer(from, answer.error());
    if (!unusable_.ok()) return;
    ranges = {{0, kRedisSlots - 1, from.endpoint()}};
  }

  Topology topology = {.clustered = clustered};
  std::vector<NodePtr> slots(kRedisSlots);
  for (const SlotRange& range : ranges) {
    const Result<NodePtr> master = NodeAt(range.master);
    unusable_ = master.status();
    if (!master.ok()) return;
    std::fill(slots.begin() + range.first, slots.begin() + range.last + 1, *master);
    topology.masters[*master] += range.last - range.first + 1;
  }
  slots_ = std::move(slots);
  topology_ = std::move(topology);
  map_is_stale_ = false;
  ++maps_;
}

// Runs on the thread of a node that is up, and so never stops its own.
void RedisCluster::RetireUnusedNodes() {
  std::vector<NodePtr> retired;
  {
    MutexLock lock(mutex_);
    if (closing_ || map_is_stale_) return;
    for (const auto& [endpoint, node] : nodes_) {
      if (node->state() == State::kDown && !topology_.masters.contains(node)) {
        retired.push_back(node);
      }
    }
    for (const NodePtr& node : retired) nodes_.erase(node->endpoint());
  }
  for (const NodePtr& node : retired) node->Stop();
}

bool RedisCluster::Redirect(const RedisNode& from, RedisCommand& command, absl::string_view error) {
  const std::optional<Redirection> redirection = ParseRedirection(error, from.endpoint());
  if (!redirection || ++command.redirections > kMaxRedirections) return false;
  const bool moved = redirection->permanent;
  NodePtr target;
  {
    MutexLock lock(mutex_);
    Result<NodePtr> node = NodeAt(redirection->target);
    if (!node.ok()) return false;
    target = *std::move(node);
    if (moved) slots_[command.slot.value_or(0)] = target;
    map_is_stale_ |= moved;
  }
  command.asking = !moved;
  target->Send({std::move(command)});
  return true;
}

}  // namespace reckv
