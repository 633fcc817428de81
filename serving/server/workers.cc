#include "serving/server/workers.h"

#include <pthread.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/machine.h"

namespace reckv::serving {

Workers::Workers() {
  absl::Cleanup stop = [this] { Stop(); };
  for (int left = std::clamp(UsableCores() / 4, 1, 8); left > 0; --left) {
    for (Queue& queue : queues_) threads_.emplace_back(Work, std::ref(queue));
  }
  std::move(stop).Cancel();
}

void Workers::Stop() {
  for (Queue& queue : queues_) {
    const MutexLock lock(queue.mutex);
    queue.stopping = true;
    queue.changed.NotifyAll();
  }
  for (std::thread& thread : threads_) thread.join();
}

void Workers::Enqueue(uint64_t work_bytes, Time arrived, std::function<void()> task) {
  Queue& queue = queues_[std::ranges::lower_bound(kLimits, work_bytes) - kLimits.begin() - 1];
  const MutexLock lock(queue.mutex);
  queue.tasks.emplace(arrived, std::move(task));
  queue.changed.NotifyOne();
}

void Workers::Work(Queue& queue) {
  pthread_setname_np(pthread_self(), "reckv-worker");
  const MutexLock lock(queue.mutex);
  while (!queue.stopping || !queue.tasks.empty()) {
    if (queue.tasks.empty()) {
      queue.changed.Wait(queue.mutex);
      continue;
    }
    auto task = queue.tasks.extract(queue.tasks.begin());
    const MutexUnlock unlock(queue.mutex);
    std::exchange(task, {}).mapped()();
  }
}

}  // namespace reckv::serving
