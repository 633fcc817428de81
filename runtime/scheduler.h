// All of the runtime's time and concurrency. A test that supplies its own runs the real cache on
// one thread with an invented clock, so that a seed replays a failure.
#pragma once

#include <functional>
#include <memory>

#include "base/mutex.h"
#include "reckv/status.h"
#include "runtime/time.h"
#include "storage/doorbell.h"

namespace reckv {

class Scheduler {
 public:
  // Moves the transfers along, and says how soon it wants another turn even if nothing wakes it.
  using Pump = std::function<Duration()>;

  virtual ~Scheduler() = default;

  virtual Time Now() = 0;
  // Calls `pump` from one thread until Stop returns.
  virtual Status Start(Pump pump) = 0;
  virtual void Stop() = 0;
  // Ringing it gives the pump a turn.
  virtual const std::shared_ptr<Doorbell>& doorbell() = 0;
  // Lets the pump run until `changed` is notified or `deadline` comes. May return early.
  virtual void Wait(Mutex& mutex, CondVar& changed, Time deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) = 0;
};

// The real clock, and one background thread.
Result<std::shared_ptr<Scheduler>> NewThreadScheduler();

}  // namespace reckv
