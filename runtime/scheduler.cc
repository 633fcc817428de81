#include "runtime/scheduler.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/bad_alloc.h"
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

  Status Start(Round round, const Threads& threads) override {
    const std::span<const int> nodes = threads.device_nodes;
    const bool on_one_node = std::ranges::count(nodes, nodes.front()) == std::ssize(nodes);
    const int shared_node = on_one_node ? nodes.front() : kAnyNode;
    const auto start = [&](const char* name, int node, std::function<void()> body) {
      threads_.emplace_back([&topology = threads.topology, name, node, body = std::move(body)] {
        pthread_setname_np(pthread_self(), name);
        topology.BindThread(node);
        PrepareThreadForBadAlloc();
        body();
      });
    };
    devices_.resize(nodes.size() > 1 ? nodes.size() : 0);
    try {
      for (int i = 0; i < threads.workers; ++i)
        start("reckv-worker", shared_node, [this] { Work(workers_); });
      for (size_t i = 0; i < devices_.size(); ++i)
        start("reckv-device", nodes[i], [this, i] { Work(devices_[i]); });
      start("reckv-control", shared_node, [this, round = std::move(round)] { Control(round); });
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
    workers_.has_work.NotifyAll();
    for (Crew& device : devices_) device.has_work.NotifyAll();
    doorbell_->Ring();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
    MutexLock lock(mutex_);
    posted_.clear();
    workers_.waiting = {};
    devices_.clear();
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
  // Threads that share their jobs.
  struct Crew {
    void Wake() {
      for (; to_wake > 0; --to_wake) has_work.NotifyOne();
    }

    size_t to_wake = 0;  // Only the control thread uses this count. `mutex_` guards the rest.
    CondVar has_work;
    std::array<std::list<Job>, kJobKinds> waiting;
    size_t idle = 0;
  };

  // Null for the control thread.
  Crew* CrewFor(const Job& job) {
    if (job.kind == Job::Kind::kDevice) return devices_.empty() ? nullptr : &devices_[job.device];
    return job.kind == Job::Kind::kInline ? nullptr : &workers_;
  }

  void Control(const Round& round) {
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
    {
      MutexLock lock(mutex_);
      while (!posted_.empty()) {
        Crew* const crew = CrewFor(posted_.front());
        std::list<Job>& queue =
            crew == nullptr ? own : crew->waiting[static_cast<size_t>(posted_.front().kind)];
        queue.splice(queue.end(), posted_, posted_.begin());
        if (crew != nullptr) crew->to_wake = std::min(crew->to_wake + 1, crew->idle);
      }
    }
    workers_.Wake();
    for (Crew& device : devices_) device.Wake();

    for (Job& job : own) RunJob(job);
    own.remove_if([](const Job& job) { return !job.done && !job.out_of_memory; });
    if (own.empty()) return false;
    MutexLock lock(mutex_);
    finished_.splice(finished_.end(), own);
    return true;
  }

  void Work(Crew& crew) {
    for (std::list<Job> taken; Take(crew, taken);) {
      RunJob(taken.front());
      bool ring = false;
      {
        MutexLock lock(mutex_);
        // While more of its kind are waiting, a few results wait to share a round.
        const Job::Kind kind = taken.front().kind;
        finished_.splice(finished_.end(), taken);
        const bool can_wait = kind == Job::Kind::kVerify && finished_.size() < kResultsPerRound &&
                              !crew.waiting[static_cast<size_t>(kind)].empty();
        ring = !can_wait && !std::exchange(rung_, true);
      }
      if (ring) doorbell_->Ring();
    }
  }

  // Sleeps until there is a job, and moves the most urgent one to `taken`. False at Stop.
  bool Take(Crew& crew, std::list<Job>& taken) {
    MutexLock lock(mutex_);
    while (!stopping_) {
      for (std::list<Job>& queue : crew.waiting) {
        if (queue.empty()) continue;
        taken.splice(taken.end(), queue, queue.begin());
        return true;
      }
      ++crew.idle;
      crew.has_work.Wait(mutex_);
      --crew.idle;
    }
    return false;
  }

  const std::shared_ptr<Doorbell> doorbell_;
  std::vector<std::thread> threads_;
  std::list<Job> posted_;  // Only the control thread uses this list.
  std::atomic<bool> stopping_ = false;

  Mutex mutex_;
  Crew workers_;
  std::deque<Crew> devices_;  // One thread for each device, if there are several.
  std::list<Job> finished_ ABSL_GUARDED_BY(mutex_);
  bool rung_ ABSL_GUARDED_BY(mutex_) = false;  // The doorbell has rung for `finished_`.
};

}  // namespace

Result<std::shared_ptr<Scheduler>> NewThreadScheduler() {
  RECKV_ASSIGN_OR_RETURN(std::shared_ptr<Doorbell> doorbell, Doorbell::Create());
  return {std::make_shared<ThreadScheduler>(std::move(doorbell))};
}

}  // namespace reckv
