#include "serving/spare/device_use.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <utility>

namespace reckv::serving {

DeviceUse& DeviceUse::Of(int cuda_ordinal) {
  struct Devices {
    Mutex mutex;
    // A forked child has none of the threads that its parent counts.
    std::map<std::pair<pid_t, int>, DeviceUse> by_ordinal ABSL_GUARDED_BY(mutex);
  };
  static auto& devices = *new Devices;  // Engines may still run while the process exits.
  const MutexLock lock(devices.mutex);
  return devices.by_ordinal[{getpid(), cuda_ordinal}];
}

void DeviceUse::SetWanted(bool wanted) {
  if ((wanted_ += wanted ? 1 : -1) == 0) Wake();
}

bool DeviceUse::TakeTurn(Time until, absl::FunctionRef<bool()> gives_up) {
  const MutexLock lock(mutex_);
  waiting_.push_back(&lock);
  bool taken = false;
  while (!gives_up()) {
    taken = !wanted() && !in_turn_ && waiting_.front() == &lock;
    if (taken || std::chrono::steady_clock::now() >= until) break;
    changed_.WaitUntil(mutex_, until);
  }
  std::erase(waiting_, &lock);
  in_turn_ |= taken;
  if (!taken) changed_.NotifyAll();
  return taken;
}

void DeviceUse::EndTurn() {
  const MutexLock lock(mutex_);
  in_turn_ = false;
  changed_.NotifyAll();
}

void DeviceUse::Wake() {
  const MutexLock lock(mutex_);
  changed_.NotifyAll();
}

void DeviceUse::AddPageHolder(const std::function<void()>& make_room) {
  const MutexLock lock(holders_mutex_);
  holders_.push_back(&make_room);
}

void DeviceUse::RemovePageHolder(const std::function<void()>& make_room) {
  const MutexLock lock(holders_mutex_);
  std::erase(holders_, &make_room);
}

void DeviceUse::MakeRoom() {
  const MutexLock lock(holders_mutex_);
  for (const std::function<void()>* const make_room : holders_) (*make_room)();
}

void DeviceUse::AddDemand(double uncached_seconds, Time now) {
  // The slow device sheds what is beyond this, so that a busy hour is soon forgotten.
  const Time latest = now + FromSeconds(std::max(2.0, 8 * uncached_seconds));
  for (Time free_at = slow_device_free_at_; free_at < latest;) {
    const Time later = std::max(free_at, now) + FromSeconds(2 * uncached_seconds);
    if (slow_device_free_at_.compare_exchange_weak(free_at, later)) break;
  }
}

}  // namespace reckv::serving
