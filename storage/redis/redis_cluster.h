// Routes commands by the cluster's slot map, and keeps that map fresh. A single server is a cluster
// whose one node has every slot. Thread-safe.
#pragma once

#include <map>
#include <memory>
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

  RedisCluster(std::vector<Endpoint> seeds, RedisAccess access, Duration timeout);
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

  void AskForMap(RedisNode& node);
  void TakeMap(RedisNode& from, const RedisAnswer& answer);
  Status CheckSingleServer(const RedisNode& node, absl::string_view error) const;
  void RetireUnusedNodes();
  bool AwaitMap(uint64_t newer_than) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<NodePtr> NodeAt(const Endpoint& endpoint) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t CountNodes(RedisNode::State state) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::vector<Endpoint> seeds_;  // The nodes that the URL names.
  const RedisAccess access_;
  const Duration timeout_;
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
  bool connected_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace reckv
