#include "hstu/backend/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/status.h"
#include "hstu/backend/cpu/kernels.h"

namespace reckv::cpu {
namespace {

// About 10 µs of work. Less does not pay for calling a helper.
constexpr double kCostPerThread = 1 << 20;

thread_local Preemption* callers_preemption = nullptr;

// A request cannot preempt anything before the thread that brings it has had a core, and the kernel
// may let that wait for milliseconds.
bool MustPause(const Preemption* preemption) {
  if (preemption == nullptr) return false;
  thread_local std::chrono::steady_clock::time_point next_yield;
  if (const auto now = std::chrono::steady_clock::now(); now >= next_yield) {
    next_yield = now + std::chrono::microseconds(50);
    std::this_thread::yield();
  }
  return preemption->IsDue();
}

// The stages of a pass follow each other within microseconds, which is sooner than a sleeping
// thread wakes. Yielding keeps the wait from delaying a transfer thread that wants the core.
template <typename Condition>
bool SpinUntil(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

struct ThreadPool::Loop {
  struct alignas(kCacheLineBytes) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Loop(int64_t tasks, int thread_count, Body task_body) : body(task_body), shares(thread_count) {
    for (int thread_index = 0; thread_index < thread_count; ++thread_index) {
      shares[thread_index].next = tasks * thread_index / thread_count;
      shares[thread_index].end = tasks * (thread_index + 1) / thread_count;
    }
  }

  // Finishes the thread's own share, then the others'.
  void Work(int thread_index) {
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(thread_index + i) % shares.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        if (MustPause(preemption)) return;
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) body(task, thread_index);
      }
    }
  }

  bool IsDone() const {
    return std::ranges::all_of(shares, [](const Share& share) { return share.next >= share.end; });
  }

  Body body;
  Preemption* const preemption = callers_preemption;
  std::vector<Share> shares;  // One for each thread.
  // These change under the pool's mutex. Once `helping` is 0, a closed loop may be destroyed.
  int threads_joined = 1;
  std::atomic<int> helping = 0;
};

ThreadPool::Preemptible::Preemptible(Preemption* preemption) { callers_preemption = preemption; }
ThreadPool::Preemptible::~Preemptible() { callers_preemption = nullptr; }

Result<std::unique_ptr<ThreadPool>> ThreadPool::Start(int threads) {
  std::unique_ptr<ThreadPool> pool(new ThreadPool);
  try {
    while (pool->threads() < threads) pool->helpers_.emplace_back(&ThreadPool::Help, pool.get());
  } catch (const std::system_error& error) {
    return ResourceExhausted("could start only %d of %d compute threads (%s); lower `threads`",
                             pool->threads(), threads, error.what());
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  loop_opened_.NotifyAll();
  for (std::thread& helper : helpers_) helper.join();
}

int ThreadPool::ThreadsFor(double cost) const {
  return static_cast<int>(std::clamp<double>(cost / kCostPerThread, 1, threads()));
}

void ThreadPool::For(int64_t tasks, double cost, Body body) {
  const auto thread_count = static_cast<int>(std::min<int64_t>(ThreadsFor(cost), tasks));
  if (thread_count <= 1) {
    Preemption* const preemption = callers_preemption;
    for (int64_t task = 0; task < tasks; ++task) {
      if (MustPause(preemption)) preemption->Pause();
      body(task, 0);
    }
    return;
  }

  Loop loop(tasks, thread_count, body);
  for (RunTogether(loop); loop.preemption != nullptr && !loop.IsDone(); RunTogether(loop))
    loop.preemption->Pause();
}

void ThreadPool::RunTogether(Loop& loop) {
  {
    const MutexLock lock(mutex_);
    loop.threads_joined = 1;
    open_.push_back(&loop);
    ++loops_opened_;
  }
  for (size_t helper = 1; helper < loop.shares.size(); ++helper) loop_opened_.NotifyOne();
  loop.Work(0);
  {
    const MutexLock lock(mutex_);
    std::erase(open_, &loop);
  }
  if (SpinUntil([&] { return loop.helping == 0; })) return;
  const MutexLock lock(mutex_);
  while (loop.helping != 0) helper_left_.Wait(mutex_);
}

ThreadPool::Loop* ThreadPool::FindLoopToHelp() {
  const auto found = std::ranges::find_if(
      open_, [](const Loop* loop) { return loop->threads_joined < std::ssize(loop->shares); });
  return found == open_.end() ? nullptr : *found;
}

void ThreadPool::Help() {
  pthread_setname_np(pthread_self(), "reckv-compute");
  mutex_.Lock();
  while (!stopping_) {
    if (Loop* const loop = FindLoopToHelp()) {
      const int thread_index = loop->threads_joined++;
      ++loop->helping;
      mutex_.Unlock();
      loop->Work(thread_index);
      mutex_.Lock();
      std::erase(open_, loop);
      if (--loop->helping == 0) helper_left_.NotifyAll();
      continue;
    }
    const uint64_t seen = loops_opened_;
    mutex_.Unlock();
    SpinUntil([&] { return loops_opened_ != seen; });
    mutex_.Lock();
    while (loops_opened_ == seen && !stopping_) loop_opened_.Wait(mutex_);
  }
  mutex_.Unlock();
}

}  // namespace reckv::cpu
