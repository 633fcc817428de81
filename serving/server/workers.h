// Threads for the work that would hold up a transport's or an engine's own.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <new>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"
#include "base/units.h"

namespace reckv::serving {

// Work is measured in the bytes of JSON that take as long to parse. Each range of sizes has its own
// threads, so a task never waits for one that is many times larger.
class Workers {
 public:
  // The largest task of each range but the last. Tasks of the first run on the calling thread.
  static constexpr std::array kLimits = {32 * kKiB, 512 * kKiB, 8 * kMiB};

  Workers();
  // Finishes the tasks that are queued.
  ~Workers() { Stop(); }

  // Runs `task`, which must not throw, once. The tasks of the call that arrived first go first.
  template <typename Task>
  void Run(uint64_t work_bytes, Time arrived, const Task& task) noexcept {
    try {
      if (work_bytes > kLimits.front()) return Enqueue(work_bytes, arrived, task);
    } catch (const std::bad_alloc&) {  // It still has to run, if only to end its call.
    }
    task();
  }

 private:
  struct Queue {
    Mutex mutex;
    CondVar changed;
    std::multimap<Time, std::function<void()>> tasks ABSL_GUARDED_BY(mutex);
    bool stopping ABSL_GUARDED_BY(mutex) = false;
  };

  void Enqueue(uint64_t work_bytes, Time arrived, std::function<void()> task);
  static void Work(Queue& queue);
  void Stop();

  std::array<Queue, kLimits.size()> queues_;
  std::vector<std::thread> threads_;
};

}  // namespace reckv::serving
