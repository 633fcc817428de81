#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <optional>
#include <utility>

#include "base/fair_mutex.h"

namespace reckv {

// The steps that wait for room in a pool. Only the first in line may take any. A step that names a
// device is in line only with the steps that name the same one, or none.
class RoomQueue {
 public:
  // A place in the line, for its lifetime.
  class Waiter {
   public:
    Waiter(RoomQueue& queue, std::optional<size_t> gpu, size_t pages, bool goes_first)
        : queue_(queue),
          gpu_(gpu),
          pages_(pages),
          place_(queue.waiters_.insert(goes_first ? queue.waiters_.begin() : queue.waiters_.end(),
                                       this)) {}
    ~Waiter() {
      queue_.waiters_.erase(place_);
      queue_.WakeFirst();
    }
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;

    bool is_first() const {
      return std::none_of(queue_.waiters_.begin(), place_,
                          [&](const Waiter* earlier) { return earlier->Competes(gpu_); });
    }
    Signal& turn() { return turn_; }
    // Whether `turn` has been notified since the last call.
    bool TakeNotification() { return std::exchange(notified_, false); }

   private:
    friend class RoomQueue;
    bool Competes(std::optional<size_t> gpu) const { return !gpu || !gpu_ || gpu == gpu_; }

    RoomQueue& queue_;
    const std::optional<size_t> gpu_;
    const size_t pages_;
    const std::list<Waiter*>::iterator place_;
    Signal turn_;
    bool notified_ = false;
  };

  struct Rivals {
    size_t count = 0;
    size_t total_pages = 0;
    size_t most_pages = 0;
  };

  bool empty() const { return waiters_.empty(); }
  // The waiters that a newcomer for `gpu` would be in line with.
  Rivals RivalsOf(std::optional<size_t> gpu) const {
    Rivals rivals;
    for (const Waiter* waiter : waiters_) {
      if (!waiter->Competes(gpu)) continue;
      ++rivals.count;
      rivals.total_pages += waiter->pages_;
      rivals.most_pages = std::max(rivals.most_pages, waiter->pages_);
    }
    return rivals;
  }
  void WakeFirst() {
    for (Waiter* waiter : waiters_) {
      if (!waiter->is_first()) continue;
      waiter->notified_ = true;
      waiter->turn_.notify_one();
    }
  }

 private:
  std::list<Waiter*> waiters_;
};

}  // namespace reckv
