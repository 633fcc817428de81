// The one lock over a cache's indexes, and the two marks by which Clang checks its use.
//
// RECKV_NEEDS_LOCK: the caller holds the lock, and the function keeps it from start to end.
// RECKV_MAY_YIELD: the caller holds the lock, and the function may let other threads have it.
// Afterwards the caller must look up again whatever it has not leased.
//
// Only a function that may yield, or that took the lock itself, can call one that may yield. A
// lambda carries its own mark. Clang follows no mark into a constructor, a std::function or a
// standard algorithm, so nothing that may yield belongs in one of those.
#pragma once

#include <cstdint>
#include <exception>
#include <new>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "runtime/scheduler.h"

#define RECKV_NEEDS_LOCK ABSL_EXCLUSIVE_LOCKS_REQUIRED(::reckv::cache_lock)
#define RECKV_MAY_YIELD ABSL_EXCLUSIVE_LOCKS_REQUIRED(::reckv::cache_lock, ::reckv::leave_to_yield)

namespace reckv {

// These exist only for the analysis, and have no definition. One `cache_lock` stands for the lock
// of every cache, since no thread holds two.
struct ABSL_LOCKABLE Capability {};
extern Capability cache_lock, leave_to_yield;

// No byte of a block moves under this lock, and a long loop calls Checkpoint, so nobody waits for
// it long.
//
// An exception under the lock, which only a failed allocation throws, may leave a change half made.
// Nobody then touches the state again: taking the lock, or getting it back, throws std::bad_alloc,
// which KvCache and Step turn into a Status.
class CacheLock {
 public:
  class ABSL_SCOPED_LOCKABLE Hold {
   public:
    // With `even_if_failed` it never throws, and the holder may touch no index or queue.
    explicit Hold(CacheLock& lock, bool even_if_failed = false)
        ABSL_EXCLUSIVE_LOCK_FUNCTION(cache_lock, leave_to_yield)
        : lock_(lock) {
      lock.mutex_.lock();
      lock.blocks_ = 0;
      if (even_if_failed || !lock.out_of_memory_) return;
      lock.mutex_.unlock();
      throw std::bad_alloc();
    }
    ~Hold() ABSL_UNLOCK_FUNCTION() {
      if (std::uncaught_exceptions() > exceptions_) {
        lock_.out_of_memory_ = true;
        lock_.NotifyChanged();
      }
      const bool wakes = lock_.TakeWakeUp();
      lock_.mutex_.unlock();
      if (wakes) lock_.scheduler_.doorbell()->Ring();
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;

   private:
    CacheLock& lock_;
    const int exceptions_ = std::uncaught_exceptions();
  };

  explicit CacheLock(Scheduler& scheduler)
      : scheduler_(scheduler), blocks_per_yield_(scheduler.blocks_per_yield()) {}

  // The holder has left the control thread something to do. It is woken once the lock is free.
  void WakeControl() RECKV_NEEDS_LOCK { wake_up_ = true; }
  bool TakeWakeUp() RECKV_NEEDS_LOCK { return std::exchange(wake_up_, false); }

  // Sleeps until `signal` is notified or `deadline` comes. May return early.
  void Await(Signal& signal, Time deadline) RECKV_MAY_YIELD {
    RingIfWanted();
    scheduler_.Wait(mutex_, signal, deadline);
    CheckState();
  }
  // Sleeps until the control thread ends a round. Steps wait on signals of their own instead.
  void AwaitChange(Time deadline) RECKV_MAY_YIELD { Await(changed_, deadline); }
  void NotifyChanged() { changed_.notify_all(); }

  // A long loop calls this for each block. Now and then it yields, and says whether it did.
  bool Checkpoint() RECKV_MAY_YIELD { return ++blocks_ >= blocks_per_yield_ && Yield(); }
  bool Yield() RECKV_MAY_YIELD {
    blocks_ = 0;
    RingIfWanted();
    if (!scheduler_.Yield(mutex_)) return false;
    CheckState();
    return true;
  }
  bool IsLong(size_t blocks) const { return blocks >= 4 * size_t{blocks_per_yield_}; }

  template <typename Work>
  void WhileUnlocked(const Work& work) RECKV_MAY_YIELD {
    struct Relock {
      ~Relock() { mutex.lock(); }
      FairMutex& mutex;
    };
    RingIfWanted();
    mutex_.unlock();
    {
      const Relock relock = {mutex_};
      work();
    }
    CheckState();
  }

 private:
  void RingIfWanted() RECKV_NEEDS_LOCK {
    if (TakeWakeUp()) scheduler_.doorbell()->Ring();
  }
  void CheckState() const {
    if (out_of_memory_) throw std::bad_alloc();
  }

  Scheduler& scheduler_;
  const uint32_t blocks_per_yield_;
  FairMutex mutex_;
  Signal changed_;
  uint32_t blocks_ = 0;
  bool wake_up_ = false;
  bool out_of_memory_ = false;
};

}  // namespace reckv
