// The histories that wait for spare time, and what became of those that were announced. It has no
// clock, thread or I/O.
//
//   pending ─Finish─► ready ─Claim─► used, or wasted if its blocks have gone
//      ├─Claim─► late    └─Expire─► wasted
//      └─Drop, Expire or a limit─► dropped
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/time.h"
#include "base/units.h"
#include "hstu/input/prepared_request.h"
#include "reckv/engine.h"

namespace reckv::serving {

// A history to make ready. Once it is queued, only its device's spare thread changes it.
struct SpareTask {
  Request request;
  Time arrived;
  PreparedRequest prepared = {};  // It borrows from `request`.
  HistoryKeys block_keys = {};
  // Histories of one user that start alike have one key, and the newest stands for them all.
  uint64_t key = 0;
  size_t device = 0;
  uint64_t bytes = 0;
  int32_t tokens = 0;  // In whole pages, since a cache keeps no others.
  int32_t done_tokens = 0;
};

class SpareQueue {
 public:
  using Task = std::shared_ptr<SpareTask>;

  static constexpr uint64_t kMaxBytes = 256 * kMiB;
  static constexpr size_t kMaxReady = size_t{1} << 18;
  // An announced history that has waited so long has probably missed its request. It then goes
  // last, and for as long again the newest go first, or a flood would make every announcement late.
  static constexpr Duration kUrgentFor = std::chrono::seconds(2);
  static constexpr Duration kKeptFor = std::chrono::seconds(60);

  SpareQueue(size_t devices, size_t max_tasks) : lanes_(devices), max_tasks_(max_tasks) {}

  // Beyond the limits it drops the least urgent. Only the `announced` are counted. If it throws,
  // nothing has changed.
  void Add(const Task& task, bool announced, Time now);
  void CountDropped() { ++stats_.dropped; }
  // Gives the most urgent task that is not `under_way`, or null. It stays in the queue.
  Task Next(size_t device, absl::FunctionRef<bool(uint64_t key)> under_way, Time now);
  // These two do nothing if the task has been claimed, replaced or dropped.
  void Finish(const SpareTask& task, Time now);
  void Drop(const SpareTask& task);
  void DropAll();
  // A request has come, and has found so many of its tokens in the cache. It allocates nothing.
  void Claim(uint64_t key, int32_t tokens, int32_t cached_tokens);
  // Gives the time at which it next has something to do.
  Time Expire(Time now);

  std::vector<Task> PendingTasks() const;
  bool IsPending(uint64_t key) const;
  size_t pending_on(size_t device) const { return lanes_[device].size(); }
  // It alone may be called without the owner's lock.
  bool empty() const { return size_ == 0; }
  const PrefetchStats& stats() const { return stats_; }

 private:
  struct Entry;
  using Entries = std::list<Entry>;
  struct Entry {
    uint64_t key;
    Entries* list;
    Task task = {};  // Null once it is ready.
    int32_t tokens = 0;
    Time since = {};
    uint64_t announcements = 0;
  };
  struct Lane {
    size_t size() const { return started.size() + urgent.size() + warming.size() + stale.size(); }

    // They are served in this order, but in a flood warming takes every other turn.
    Entries started;  // These keep their turn until they are done.
    Entries urgent;
    Entries warming;
    Entries stale;
    Time flooded_until = {};
    bool warms_next = false;
  };

  void DropLeastUrgent(Time now);
  std::optional<Entries::iterator> Holding(const SpareTask& task) const;
  static void Move(Entries::iterator entry, Entries& list, Time now);
  void SetTask(Entry& entry, Task task);
  void End(Entries::iterator entry, uint64_t PrefetchStats::*outcome);

  std::vector<Lane> lanes_;
  Entries ready_;
  std::unordered_map<uint64_t, Entries::iterator> entries_;
  const size_t max_tasks_;
  uint64_t bytes_ = 0;
  std::atomic<size_t> size_ = 0;
  PrefetchStats stats_;
};

}  // namespace reckv::serving
