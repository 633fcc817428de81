#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"

namespace reckv::serving {

// Threads that wait for a task each. The one that came last is taken first, since its caches are
// warm, and no thread is woken but to work or to keep the time. Its owner's mutex guards it.
template <typename Task>
class IdleThreads {
 public:
  struct Thread {
    std::optional<Task> task;
    Time sleeps_until = Time::max();
    CondVar wake;
  };

  explicit IdleThreads(size_t most) { idle_.reserve(most); }

  bool empty() const { return idle_.empty(); }
  void Add(Thread& thread) {
    thread.sleeps_until = Time::max();
    idle_.push_back(&thread);
  }
  void Remove(Thread& thread) { std::erase(idle_, &thread); }

  void Give(Task task) {
    Thread& thread = *idle_.back();
    idle_.pop_back();
    thread.task = std::move(task);
    thread.wake.NotifyOne();
  }

  // Sees to it that a thread returns from Sleep by then.
  void WakeBy(Time time) {
    if (std::ranges::any_of(idle_, [&](const Thread* one) { return one->sleeps_until <= time; }))
      return;
    idle_.back()->sleeps_until = time;
    idle_.back()->wake.NotifyOne();
  }
  void WakeAll() {
    for (Thread* const thread : idle_) thread->wake.NotifyOne();
  }

  // It may return early.
  static void Sleep(Thread& thread, Mutex& mutex) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    thread.sleeps_until == Time::max() ? thread.wake.Wait(mutex)
                                       : thread.wake.WaitUntil(mutex, thread.sleeps_until);
  }

 private:
  std::vector<Thread*> idle_;
};

}  // namespace reckv::serving
