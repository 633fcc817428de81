// Keeps a backend's workspaces between passes, and gives back memory that passes no longer need.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <exception>
#include <list>
#include <memory>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "base/units.h"

namespace reckv {

// A workspace is stale once no pass has needed a quarter of its memory for the keep time.
struct WorkspaceLimits {
  // What the stale workspaces may hold together. The most recently used keep theirs.
  size_t stale_bytes = 128 * kMiB;
  // The keep time starts at the first. If released memory is needed again after some gap, it
  // becomes twice that gap, so that a periodic load stops paying for allocation.
  std::chrono::milliseconds min_keep{1'000};
  std::chrono::milliseconds max_keep{60'000};
};

// Any thread may use it. `Workspace` has these, none of which throws:
//   size_t held_bytes() const;
//   size_t TakeNeededBytes();  // The most that was in use since the last call.
//   void ReleaseMemory();      // From any thread. The workspace stays usable.
template <typename Workspace>
class WorkspacePool {
  using Clock = std::chrono::steady_clock;
  struct Entry {
    std::unique_ptr<Workspace> workspace;
    size_t bytes_when_lent = 0;
    Clock::time_point lent_at;
    Clock::time_point needed_at;
  };
  // Entries move between lists by splicing, so that a destructor needs no memory to return one.
  using Entries = std::list<Entry>;

 public:
  // One pass's hold on a workspace. It must not outlive the pool.
  class Lease {
   public:
    Lease(WorkspacePool& pool, Entries entry) : pool_(pool), entry_(std::move(entry)) {}
    Lease(Lease&& other) noexcept : pool_(other.pool_) { entry_.swap(other.entry_); }
    ~Lease() {
      if (!empty()) pool_.Return(entry_);
    }

    bool empty() const { return entry_.empty(); }
    Workspace& operator*() const { return *entry_.front().workspace; }
    Workspace* operator->() const { return &**this; }

   private:
    WorkspacePool& pool_;
    Entries entry_;
  };

  explicit WorkspacePool(const WorkspaceLimits& limits) : limits_(limits), keep_(limits.min_keep) {}

  ~WorkspacePool() {
    std::thread trimmer;
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
      trimmer.swap(trimmer_);
    }
    wake_.NotifyAll();
    if (trimmer.joinable()) trimmer.join();
  }

  // The one returned last, which is the likeliest to fit; of the preferred ones, if any is idle.
  // Empty if none is.
  Lease TakeIdle(bool (Workspace::*preferred)() const = nullptr) {
    Entries entry;
    const MutexLock lock(mutex_);
    const auto best = std::ranges::find_if(idle_, [&](const Entry& idle) {
      return preferred == nullptr || (*idle.workspace.*preferred)();
    });
    if (!idle_.empty())
      entry.splice(entry.end(), idle_, best != idle_.end() ? best : idle_.begin());
    return Lend(std::move(entry));
  }

  Lease Add(std::unique_ptr<Workspace> workspace) {
    Entries entry;
    entry.push_back({.workspace = std::move(workspace)});
    return Lend(std::move(entry));
  }

 private:
  static bool Justifies(size_t needed_bytes, size_t held_bytes) {
    return needed_bytes >= held_bytes / 4;
  }

  Lease Lend(Entries entries) {
    for (Entry& entry : entries) {
      entry.bytes_when_lent = entry.workspace->held_bytes();
      entry.lent_at = Clock::now();
    }
    return {*this, std::move(entries)};
  }

  void Return(Entries& returned) {
    Entry& entry = returned.front();
    const size_t held_bytes = entry.workspace->held_bytes();
    const size_t needed_bytes = entry.workspace->TakeNeededBytes();
    if (Justifies(needed_bytes, held_bytes)) entry.needed_at = Clock::now();

    const MutexLock lock(mutex_);
    if (held_bytes > entry.bytes_when_lent) LearnFromGrowth(entry, needed_bytes);
    idle_.splice(idle_.begin(), returned);
    if (IdleBytes() <= limits_.stale_bytes) return;
    // Under a stream of small passes, the trimmer might never find this workspace idle.
    Trim();
    if (!stopping_ && !std::exchange(trimming_, true)) WakeTrimmer();
  }

  void LearnFromGrowth(const Entry& entry, size_t needed_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (released_.bytes == 0 || entry.lent_at < released_.at) return;
    if (!Justifies(needed_bytes, released_.bytes)) return;
    const Clock::duration wanted = 2 * (entry.lent_at - released_.needed_at);
    keep_ = wanted <= limits_.max_keep ? wanted : limits_.min_keep;
    released_ = {};
  }

  size_t IdleBytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    size_t bytes = 0;
    for (const Entry& entry : idle_) bytes += entry.workspace->held_bytes();
    return bytes;
  }

  // Lets go of the mutex while it frees memory.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Clock::time_point now = Clock::now();
    size_t room_bytes = limits_.stale_bytes;
    Entries surplus;
    for (auto next = idle_.begin(); next != idle_.end();) {
      const auto entry = next++;
      if (now - entry->needed_at < keep_) continue;
      if (const size_t bytes = entry->workspace->held_bytes(); bytes <= room_bytes) {
        room_bytes -= bytes;
      } else {
        released_ = {bytes, now, entry->needed_at};
        surplus.splice(surplus.end(), idle_, entry);
      }
    }
    if (surplus.empty()) return;
    mutex_.Unlock();
    for (const Entry& entry : surplus) entry.workspace->ReleaseMemory();
    mutex_.Lock();
    idle_.splice(idle_.end(), surplus);
  }

  // A model whose workspaces stay small never starts the thread.
  void WakeTrimmer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    try {
      if (!trimmer_.joinable()) trimmer_ = std::thread([this] { RunTrimmer(); });
      wake_.NotifyOne();
    } catch (const std::exception&) {
      trimming_ = false;  // The next pass tries again.
    }
  }

  void RunTrimmer() {
    pthread_setname_np(pthread_self(), "reckv-trim");
    const MutexLock lock(mutex_);
    while (!stopping_) {
      trimming_ = IdleBytes() > limits_.stale_bytes;
      if (trimming_) {
        wake_.WaitUntil(mutex_, Clock::now() + Clock::duration(limits_.min_keep) / 4);
        Trim();
      } else {
        wake_.Wait(mutex_);
      }
    }
  }

  struct Release {
    size_t bytes = 0;
    Clock::time_point at;
    Clock::time_point needed_at;
  };

  const WorkspaceLimits limits_;
  Mutex mutex_;
  CondVar wake_;
  Entries idle_ ABSL_GUARDED_BY(mutex_);  // The most recently used first.
  Clock::duration keep_ ABSL_GUARDED_BY(mutex_);
  Release released_ ABSL_GUARDED_BY(mutex_);       // The latest, until its size is needed again.
  bool trimming_ ABSL_GUARDED_BY(mutex_) = false;  // The trimmer needs no waking.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread trimmer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv
