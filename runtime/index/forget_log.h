#pragma once

#include <deque>
#include <utility>

#include "base/time.h"
#include "runtime/index/owners.h"

namespace reckv {

// Who has been forgotten, and when, so that a request from before then stores nothing. Such a
// request may be anywhere: waiting for room, in a caller's queue, or half-way through a batch.
class ForgetLog {
 public:
  // Beyond so many users, besides those of the newest Forget, the oldest go. Requests older than
  // those count as forgotten.
  explicit ForgetLog(size_t capacity = size_t{1} << 16) : capacity_(capacity) {}

  // From Begin until End, every request of these users counts as forgotten. Gives the log's copy.
  const Owners& Begin(Owners users) {
    for (; users_ > capacity_; forgets_.pop_front()) {
      users_ -= forgets_.front().users.size();
      horizon_ = forgets_.front().ended;
    }
    users_ += users.size();
    return forgets_.emplace_back(Forget{std::move(users)}).users;
  }
  void End(Time now) { forgets_.back().ended = now; }
  bool InProgress(UserId user) const {
    return !forgets_.empty() && forgets_.back().ended == Time::max() &&
           forgets_.back().users.Contains(user);
  }

  // Few Forgets end during one request, so this looks at few.
  bool ForgottenSince(UserId user, Time arrived) const {
    for (auto forget = forgets_.rbegin(); forget != forgets_.rend(); ++forget) {
      if (forget->ended < arrived) return false;
      if (forget->users.Contains(user)) return true;
    }
    return arrived <= horizon_;
  }

 private:
  struct Forget {
    Owners users;
    Time ended = Time::max();
  };

  size_t capacity_;
  std::deque<Forget> forgets_;  // The oldest Forget comes first.
  size_t users_ = 0;            // The number of users in all of `forgets_`.
  Time horizon_ = Time::min();  // When the newest Forget that has left the log ended.
};

}  // namespace reckv
