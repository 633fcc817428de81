#include "runtime/scheduler.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/status.h"

namespace reckv {
namespace {

constexpr size_t kJobKinds = static_cast<size_t>(Job::Kind::kWriteBack) + 1;
constexpr size_t kResultsPerRound = 4;

void RunJob(Job& job) {
  try {
    job.run();
  } catch (const std::bad_alloc&) {
    job.out_of_memory = true;
  }
}

// Jobs move between lists by splicing, so a worker neither allocates nor destroys one.
class ThreadScheduler final : public Scheduler {
 public:
  explicit ThreadScheduler(std::shared_ptr<Doorbell> doorbell) : doorbell_(std::move(doorbell)) {}

  Time Now() override { return std::chrono::steady_clock::now(); }

  Status Start(Round round, int workers) override {
    try {
      threads_.reserve(workers + 1);
      for (int i = 0; i < workers; ++i) threads_.emplace_back([this] { Work(); });
      threads_.emplace_back([this, round = std::move(round)] { Control(round); });
    } catch (const std::system_error& error) {
      Stop();
      return Unavailable(
          "cannot start a transfer thread: %s; raise the limit on processes, or lower "
          "transfer_threads",
          error.what());
    }
    return {};
  }

  void Stop() override {
    {
      MutexLock lock(mutex_);
      stopping_ = true;
    }
    has_work_.NotifyAll();
    doorbell_->Ring();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
    MutexLock lock(mutex_);
    posted_.clear();
    waiting_ = {};
    finished_.clear();
  }

  const std::shared_ptr<Doorbell>& doorbell() override { return doorbell_; }

  void Post(Job job) override { posted_.push_back(std::move(job)); }

  std::list<Job> TakeFinished() override {
    MutexLock lock(mutex_);
    rung_ = false;
    return std::exchange(finished_, {});
  }

  void Wait(FairMutex& mutex, Signal& signal, Time deadline) override {
    signal.wait_until(mutex, deadline);
  }
  bool Yield(FairMutex& mutex) override { return mutex.Yield(); }
  // Some tens of microseconds.
  uint32_t blocks_per_yield() const override { return 256; }

 private:
  void Control(const Round& round) {
    pthread_setname_np(pthread_self(), "reckv-control");
    prctl(PR_SET_TIMERSLACK, 1000);  // The default 50 µs would double a poll of the GPU.
    while (!stopping_) {
      const Duration sleep = round();
      if (!Dispatch() && sleep > Duration::zero()) doorbell_->Wait(sleep);
    }
  }

  // Starts the round's jobs. True if one has already left the next round something to do.
  bool Dispatch() {
    if (posted_.empty()) return false;
    std::list<Job> own;
    size_t wanted = 0;
    {
      MutexLock lock(mutex_);
      while (!posted_.empty()) {
        const bool here = posted_.front().kind == Job::Kind::kInline;
        std::list<Job>& queue = here ? own : waiting_[static_cast<size_t>(posted_.front().kind)];
        queue.splice(queue.end(), posted_, posted_.begin());
        wanted += here ? 0 : 1;
      }
      wanted = std::min(wanted, idle_workers_);
    }
    for (; wanted > 0; --wanted) has_work_.NotifyOne();

    for (Job& job : own) RunJob(job);
    own.remove_if([](const Job& job) { return !job.done && !job.out_of_memory; });
    if (own.empty()) return false;
    MutexLock lock(mutex_);
    finished_.splice(finished_.end(), own);
    return true;
  }

  void Work() {
    pthread_setname_np(pthread_self(), "reckv-worker");
    // A thread's first exception allocates, which it cannot do once memory has run out.
    [[maybe_unused]] const volatile int exceptions = std::uncaught_exceptions();
    for (std::list<Job> taken; Take(taken);) {
      RunJob(taken.front());
      bool ring = false;
      {
        MutexLock lock(mutex_);
        // While more of its kind are waiting, a few results wait to share a round.
        const Job::Kind kind = taken.front().kind;
        finished_.splice(finished_.end(), taken);
        const bool can_wait = kind == Job::Kind::kVerify && finished_.size() < kResultsPerRound &&
                              !waiting_[static_cast<size_t>(kind)].empty();
        ring = !can_wait && !std::exchange(rung_, true);
      }
      if (ring) doorbell_->Ring();
    }
  }

  // Sleeps until there is a job, and moves the most urgent one to `taken`. False at Stop.
  bool Take(std::list<Job>& taken) {
    MutexLock lock(mutex_);
    while (!stopping_) {
      for (std::list<Job>& queue : waiting_) {
        if (queue.empty()) continue;
        taken.splice(taken.end(), queue, queue.begin());
        return true;
      }
      ++idle_workers_;
      has_work_.Wait(mutex_);
      --idle_workers_;
    }
    return false;
  }

  const std::shared_ptr<Doorbell> doorbell_;
  std::vector<std::thread> threads_;
  std::list<Job> posted_;  // Only the control thread uses this list.
  std::atomic<bool> stopping_ = false;

  Mutex mutex_;
  CondVar has_work_;
  std::array<std::list<Job>, kJobKinds> waiting_ ABSL_GUARDED_BY(mutex_);
  std::list<Job> finished_ ABSL_GUARDED_BY(mutex_);
  bool rung_ ABSL_GUARDED_BY(mutex_) = false;  // The doorbell has rung for `finished_`.
  size_t idle_workers_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

Result<std::shared_ptr<Scheduler>> NewThreadScheduler() {
  RECKV_ASSIGN_OR_RETURN(std::shared_ptr<Doorbell> doorbell, Doorbell::Create());
  return {std::make_shared<ThreadScheduler>(std::move(doorbell))};
}

}  // namespace reckv
