// One server, and the thread that talks to it. A node that fails is out of service, and refuses
// commands at once, until it has answered a greeting again; so no caller waits to find that out.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "storage/io/doorbell.h"
#include "storage/redis/redis_channel.h"

namespace reckv {

class RedisNode {
 public:
  // A channel for each RemoteRequest::Queue, and the last for sweeps.
  static constexpr size_t kChannels = 4;
  static constexpr size_t kSweepChannel = kChannels - 1;

  enum class State : uint8_t { kNew, kUp, kDown };
  enum class Use : uint8_t {
    // All channels must reach the same server.
    kBlocks,
    // An address in the URL, which is only asked for the slot map. It may be a balancer's, and lead
    // each connection to another server, so it has one channel and takes whichever answers.
    kSeed,
  };

  // Called on the node's thread, with no lock held.
  class Listener {
   public:
    virtual ~Listener() = default;
    // After each attempt to connect, and when a node that was up has failed.
    // `new_failure`: it is down for another reason than the last time.
    virtual void Changed(RedisNode& node, State before, bool new_failure) = 0;
    // The node stays in service on a new connection, but cannot tell whether its server is the
    // same.
    virtual void MayHaveRestarted() = 0;
    // Several times a second, while the node is up.
    virtual void Tick(RedisNode& node) = 0;
    // Takes over the command, if `error` says where else to send it.
    virtual bool Redirect(const RedisNode& from, RedisCommand& command,
                          absl::string_view error) = 0;
  };

  // Borrows `access` and `listener`.
  RedisNode(Endpoint endpoint, Use use, const RedisAccess& access, Duration timeout,
            Listener& listener);
  ~RedisNode() { Stop(); }

  Status Start();
  // Ends every command. No callback runs on the node's thread after this.
  void Stop();

  const Endpoint& endpoint() const { return endpoint_; }
  bool is_seed() const { return use_ == Use::kSeed; }
  State state() const { return state_; }
  // Whether it has lately refused a write for want of memory.
  bool full() const { return RedisClock::now() < full_until_.load(); }
  // Whether its server said, when last greeted, that it runs in cluster mode.
  bool in_cluster_mode() const { return in_cluster_mode_; }
  // Why it last went down. kInvalidArgument if either side refused the other's credentials, or if
  // it is a Sentinel.
  Status failure() const;

  // Each command's `done` runs once: on the node's thread, or here if the node is down.
  void Send(std::vector<RedisCommand> commands);
  // Takes the node down for being slow.
  void ReportTimeout();
  // Ends the backoff of a node that is down, which counts as new until that attempt has ended.
  void RetryNow();

 private:
  using Channels = std::vector<RedisChannel>;

  void Run();
  Status Greet(Channels& channels);
  Status Admit(const RedisIdentity& server, bool after_loss);
  Status Serve(Channels& channels);
  Status Exchange(Channels& channels);
  void Deliver(RedisCommand command, RedisAnswer answer);
  void GoDown(Status failure);

  const Endpoint endpoint_;
  const Use use_;
  const RedisAccess& access_;
  const Duration timeout_;
  Listener& listener_;
  std::shared_ptr<Doorbell> doorbell_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> too_slow_ = false;
  std::atomic<Time> full_until_{};
  std::atomic<bool> in_cluster_mode_ = false;
  // Of the server that all channels must reach. Only the node's thread uses it.
  std::optional<std::string> run_id_;

  mutable Mutex mutex_;
  std::atomic<State> state_ = State::kNew;  // Changes only under the lock.
  Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<RedisCommand> inbox_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace reckv
