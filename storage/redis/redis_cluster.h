// Routes commands by the cluster's slot map, and keeps that map fresh. A single server is a cluster
// whose one node has every slot. The URL's addresses, the seeds, only give the map: blocks go to
// the addresses that the map names, on connections of their own. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/mutex.h"
#include "storage/redis/redis_node.h"

namespace reckv {

class RedisCluster final : private RedisNode::Listener {
 public:
  using NodePtr = std::shared_ptr<RedisNode>;

  // For a key without a {hash tag}.
  static uint16_t SlotOf(absl::string_view key);

  struct Topology {
    bool clustered = false;
    std::map<NodePtr, size_t> masters;  // With the number of slots that each has.
  };

  RedisCluster(const std::vector<Endpoint>& seeds, RedisAccess access, Duration timeout);
  ~RedisCluster() override;

  // Waits a moment for the nodes. Fails only if the URL or the credentials are wrong.
  Status Connect();
  // Tries the nodes that are down at once, and waits for a new slot map.
  Result<Topology> RefreshTopology();

  // Each command has a slot. Those for one node go out together.
  void Send(std::vector<RedisCommand> commands);
  // Null if nobody is known to have the slot.
  NodePtr NodeOf(uint16_t slot) const;
  size_t nodes_down() const;
  uint64_t outages() const { return outages_; }

 private:
  void Changed(RedisNode& node, RedisNode::State before, bool new_failure) override;
  void MayHaveRestarted() override { ++outages_; }
  void Tick(RedisNode& node) override;
  bool Redirect(const RedisNode& from, RedisCommand& command, absl::string_view error) override;

  void AskForMap(RedisNode& node, bool just_greeted = false);
  void TakeMap(RedisNode& from, const RedisAnswer& answer);
  Status CheckSingleServer(const RedisNode& node, absl::string_view error) const;
  void RetireUnusedNodes();
  bool AwaitMap(uint64_t newer_than) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<NodePtr> NodeAt(const Endpoint& endpoint) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  RedisNode* NextSeed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ServesEverySlot() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<NodePtr> SeedsAndNodes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t CountNodes(RedisNode::State state) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const RedisAccess access_;
  const Duration timeout_;
  std::vector<NodePtr> seeds_;  // Only the constructor changes it.
  std::atomic<uint64_t> outages_ = 0;

  mutable Mutex mutex_;
  CondVar changed_;
  std::map<Endpoint, NodePtr> nodes_ ABSL_GUARDED_BY(mutex_);
  std::vector<NodePtr> slots_ ABSL_GUARDED_BY(mutex_);
  Topology topology_ ABSL_GUARDED_BY(mutex_);  // As of the last map.
  uint64_t maps_ ABSL_GUARDED_BY(mutex_) = 0;
  Status unusable_ ABSL_GUARDED_BY(mutex_);  // Why a node gave no map.
  bool map_is_stale_ ABSL_GUARDED_BY(mutex_) = true;
  Time last_asked_ ABSL_GUARDED_BY(mutex_);
  size_t next_seed_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t maps_due_from_seeds_ ABSL_GUARDED_BY(mutex_) = 0;
  bool connected_ ABSL_GUARDED_BY(mutex_) = false;
  // The nodes whose failure was left for Connect to log.
  std::set<const RedisNode*> failed_early_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace reckv
