#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <utility>

#include "base/fair_mutex.h"

namespace reckv {

// The steps that wait for room in the pool. Only the first in line may take any.
class RoomQueue {
 public:
  // A place in the line, for its lifetime.
  class Waiter {
   public:
    Waiter(RoomQueue& queue, size_t pages, bool goes_first)
        : queue_(queue),
          pages_(pages),
          place_(queue.waiters_.insert(goes_first ? queue.waiters_.begin() : queue.waiters_.end(),
                                       this)) {}
    ~Waiter() {
      queue_.waiters_.erase(place_);
      queue_.WakeFirst();
    }
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;

    bool is_first() const { return place_ == queue_.waiters_.begin(); }
    Signal& turn() { return turn_; }
    // Whether `turn` has been notified since the last call.
    bool TakeNotification() { return std::exchange(notified_, false); }

   private:
    friend class RoomQueue;
    RoomQueue& queue_;
    const size_t pages_;
    const std::list<Waiter*>::iterator place_;
    Signal turn_;
    bool notified_ = false;
  };

  bool empty() const { return waiters_.empty(); }
  size_t size() const { return waiters_.size(); }
  size_t TotalPages() const {
    size_t pages = 0;
    for (const Waiter* waiter : waiters_) pages += waiter->pages_;
    return pages;
  }
  size_t MostPages() const {
    size_t pages = 0;
    for (const Waiter* waiter : waiters_) pages = std::max(pages, waiter->pages_);
    return pages;
  }
  void WakeFirst() {
    if (waiters_.empty()) return;
    waiters_.front()->notified_ = true;
    waiters_.front()->turn_.notify_one();
  }

 private:
  std::list<Waiter*> waiters_;
};

}  // namespace reckv
