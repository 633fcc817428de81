// An engine's second class of work: histories to load and compute while no request of the process
// wants their device. One thread for each device does it, in pieces that yield.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <thread>

#include "serving/job/job.h"
#include "serving/spare/device_use.h"
#include "serving/spare/spare_piece.h"
#include "serving/spare/spare_queue.h"

namespace reckv::serving {

// Any thread may use it. Its lock comes after the engine's and the cache's.
class SpareWork {
 public:
  // The piece that a request has followed has ended. It runs under no lock.
  using Unblock = std::function<void(RequestId)>;

  // It borrows `worker`, and keeps at most `max_tasks` waiting.
  SpareWork(JobWorker& worker, size_t max_tasks, Unblock unblock);

  // It throws as std::thread does.
  void StartThreads();
  // Drops what has not been done. One thread at a time may call it.
  void Close();

  // Queues the request's history. Those that are `announced` go first, and are counted.
  Status Add(Request request, Time arrived, bool announced);
  // The tokens of the request's history that it would find on this machine.
  Result<int32_t> CachedTokens(const Request& request) const;

  // Ends the spare work on the history of a request that has arrived. If a piece of it is nearly
  // done, that runs on without yielding, and this makes the `arrival` follow it. It allocates
  // nothing.
  void Claim(const PreparedRequest& request, RequestQueue::Arrival& arrival);

  DeviceUse& use(size_t device) const { return lanes_[device].use; }
  bool HasCapacityToSpare(Time now) const;
  PrefetchStats Stats() const;
  uint64_t computed_tokens() const { return computed_tokens_; }

 private:
  // A piece that holds pages.
  struct Open {
    SparePiece piece;
    bool loaded = false;
  };
  using Pieces = std::list<Open>;
  // One device's share. Only its thread changes `pieces`, and the rest changes under the lock.
  struct Lane {
    enum class Order : uint8_t { kYield, kFinish, kStop };

    explicit Lane(DeviceUse& device) : use(device) {}
    // Gives false after a while, or at once if the order is not to yield.
    bool TakeTurn();

    DeviceUse& use;
    CondVar changed;
    Pieces pieces;
    std::function<void()> make_room;  // It is lent to `use` while the thread runs.
    bool makes_room = false;
    // These are about the piece that runs.
    const SparePiece* running = nullptr;
    std::atomic<double> left_seconds = 0;
    std::atomic<Order> order = Order::kYield;
    std::optional<RequestId> follower;
    std::thread thread;
  };

  uint64_t KeyOf(const PreparedRequest& request) const;
  size_t ChooseDevice(uint64_t preferred) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MakeRoom(Lane& lane);

  void Work(size_t device);
  // Each of these five may let go of the lock. The first two give the time at which to look again.
  Time Advance(size_t device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Time Begin(Lane& lane, const SpareQueue::Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitIdle(Lane& lane, const SpareTask& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run(Lane& lane, Pieces::iterator open) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(Lane& lane, Pieces::iterator open) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status RunYielding(Lane& lane, SparePiece& piece);
  // Fails once the user has been forgotten.
  Status CheckWanted(const SpareTask& task) const;
  // Now and then it frees the histories of forgotten users, which would store nothing anyway. Call
  // it without the lock.
  void DropForgotten();

  JobWorker& worker_;
  const Unblock unblock_;
  std::atomic<uint64_t> computed_tokens_ = 0;

  mutable Mutex mutex_;
  mutable SpareQueue queue_;  // Guarded by mutex_, but for empty().
  std::deque<Lane> lanes_;
  size_t next_device_ ABSL_GUARDED_BY(mutex_) = 0;
  Time next_purge_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

// For code inside the project that moves users between engines.
SpareWork& SpareWorkOf(Engine& engine);

}  // namespace reckv::serving
