#pragma once

#include <algorithm>
#include <list>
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

  // From Begin until End, every request of these users counts as forgotten. Several Forgets may be
  // under way at once. Begin gives the log's copy, which End takes.
  const Owners& Begin(Owners users) {
    for (; users_ > capacity_; ended_.pop_front()) {
      users_ -= ended_.front().users.size();
      ForgetEveryoneUntil(ended_.front().ended);
    }
    return running_.emplace_back(Forget{std::move(users)}).users;
  }
  void End(const Owners& users, Time now) {
    const auto forget =
        std::ranges::find(running_, &users, [](const Forget& one) { return &one.users; });
    forget->ended = now;
    users_ += users.size();
    ended_.splice(ended_.end(), running_, forget);
  }
  void ForgetEveryoneUntil(Time time) { horizon_ = std::max(horizon_, time); }

  bool InProgress(UserId user) const {
    return std::ranges::any_of(running_,
                               [&](const Forget& forget) { return forget.users.Contains(user); });
  }

  // Few Forgets end during one request, so this looks at few.
  bool ForgottenSince(UserId user, Time arrived) const {
    for (auto forget = ended_.rbegin(); forget != ended_.rend() && forget->ended >= arrived;
         ++forget) {
      if (forget->users.Contains(user)) return true;
    }
    return arrived <= horizon_ || InProgress(user);
  }

 private:
  struct Forget {
    Owners users;
    Time ended = Time::max();
  };

  size_t capacity_;
  std::list<Forget> running_;
  std::list<Forget> ended_;     // The oldest Forget comes first.
  size_t users_ = 0;            // The number of users in all of `ended_`.
  Time horizon_ = Time::min();  // Any request that arrived by then counts as forgotten.
};

}  // namespace reckv
