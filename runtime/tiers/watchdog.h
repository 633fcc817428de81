#pragma once

#include <algorithm>
#include <cstdint>
#include <list>

#include "runtime/timeout.h"

namespace reckv {

// Tells a request that a disk or a server has left unanswered from one that is waiting in line
// there. A request's time starts again whenever one that was sent before it ends. And until a later
// one has overtaken it, any sign of life will do, since one request may be several operations.
class Watchdog {
  struct Request {
    uint64_t serial;
    Duration heard_at;  // When the request started, or when its predecessor ended.
  };

 public:
  using Ticket = std::list<Request>::iterator;

  explicit Watchdog(const AwakeClock& clock) : clock_(clock) {}

  // Each call of Started is matched by one of Ended.
  Ticket Started() { return open_.insert(open_.end(), {++last_started_, clock_.elapsed()}); }
  void Ended(Ticket ticket) {
    last_ended_ = std::max(last_ended_, ticket->serial);
    if (const auto next = open_.erase(ticket); next != open_.end())
      next->heard_at = clock_.elapsed();
  }
  void NoteSignOfLife() { heard_at_ = clock_.elapsed(); }

  bool Overdue(Ticket ticket, Duration timeout) {
    const auto long_ago = [&](Duration time) { return clock_.elapsed() - time >= timeout; };
    return long_ago(ticket->heard_at) && (ticket->serial < last_ended_ || long_ago(heard_at_)) &&
           std::ranges::all_of(open_.begin(), ticket, long_ago, &Request::heard_at);
  }
  bool AnyOverdue(Duration timeout) { return !open_.empty() && Overdue(open_.begin(), timeout); }

 private:
  const AwakeClock& clock_;
  std::list<Request> open_;  // The open requests, in the order sent.
  uint64_t last_started_ = 0;
  uint64_t last_ended_ = 0;
  Duration heard_at_{};
};

}  // namespace reckv
