#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "hstu/backend/preemption.h"
#include "reckv/status.h"

namespace reckv::cpu {

// Parallel loops. Any number of threads may run one at once: each works on its own loop, and the
// pool's threads help where they can, so a loop never waits for a helper to arrive.
class ThreadPool {
 public:
  // `thread_index` is below threads(), and no two threads of one loop have the same one.
  using Body = absl::FunctionRef<void(int64_t task, int thread_index)>;

  // While it lives, the loops of this thread pause between tasks for `preemption`, if there is one.
  class Preemptible {
   public:
    explicit Preemptible(Preemption* preemption);
    ~Preemptible();
    Preemptible(const Preemptible&) = delete;
    Preemptible& operator=(const Preemptible&) = delete;
  };

  // `threads` counts the caller.
  static Result<std::unique_ptr<ThreadPool>> Start(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls `body`, which must not throw, for each task in [0, tasks). A thread takes neighbouring
  // tasks in order while it can. `cost` is the whole loop's, in multiply-adds; a cheap loop stays
  // on the caller.
  void For(int64_t tasks, double cost, Body body);
  // The threads that a loop of this `cost` takes, if it has enough tasks.
  int ThreadsFor(double cost) const;

 private:
  struct Loop;

  ThreadPool() = default;
  // Returns once no thread works on the loop: it is done, or its preemption is due.
  void RunTogether(Loop& loop);
  void Help();
  Loop* FindLoopToHelp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  CondVar loop_opened_;
  CondVar helper_left_;
  std::vector<Loop*> open_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<uint64_t> loops_opened_ = 0;  // Changes under the mutex.
  std::vector<std::thread> helpers_;
};

}  // namespace reckv::cpu
