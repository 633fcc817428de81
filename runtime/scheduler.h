// All of the runtime's time and threads. A test that supplies its own runs the real cache on one
// thread with an invented clock, so that a seed replays a failure.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>

#include "base/fair_mutex.h"
#include "base/time.h"
#include "device/topology.h"
#include "reckv/status.h"
#include "storage/io/doorbell.h"

namespace reckv {

// Work that is done without the cache's lock, on memory that its owner has set aside under leases.
struct Job {
  enum class Kind : uint8_t {
    // Quicker to do than to hand over, so the control thread runs it: queueing work with the
    // kernel, and the smallest loads.
    kInline,
    // Queues copies with the job's `device`. One thread runs all of a device's jobs, in order: the
    // control thread if there is only one device, and otherwise the device's own.
    kDevice,
    // The rest go to the workers, most urgent first.
    kSubmit,  // Hands a large batch of I/O to the kernel.
    kCopy,    // Loads from the host tier.
    kVerify,  // Checks, and may copy, what a lower tier has delivered.
    kWriteBack,
  };

  Kind kind = Kind::kInline;
  std::function<void()> run;
  std::function<void()> done;  // If set, `done` runs in a later round, under the lock.
  size_t device = 0;
  bool out_of_memory = false;  // `run` threw.
};

// How long the control thread sleeps if nothing needs a round.
inline constexpr Duration kIdle = std::chrono::hours(1);

class Scheduler {
 public:
  // Says how soon it wants to be called again, even if the doorbell does not ring.
  using Round = std::function<Duration()>;

  struct Threads {
    int workers;
    // The threads are bound to the nodes of the devices that they serve. Both must outlive them.
    const Topology& topology;
    std::span<const int> device_nodes;
  };

  virtual ~Scheduler() = default;

  virtual Time Now() = 0;
  // Calls `round` from the control thread until Stop returns. Stop drops the jobs not yet begun.
  virtual Status Start(Round round, const Threads& threads) = 0;
  virtual void Stop() = 0;

  // Ringing it starts a round. Finished jobs ring it too.
  virtual const std::shared_ptr<Doorbell>& doorbell() = 0;

  // Only during a round. Jobs start when it has ended, and end in any order.
  virtual void Post(Job job) = 0;
  virtual std::list<Job> TakeFinished() = 0;

  // With `mutex` held: sleeps until `signal` is notified or `deadline` comes. May return early.
  virtual void Wait(FairMutex& mutex, Signal& signal, Time deadline) = 0;
  // With `mutex` held: lets other threads have it, and says whether any did.
  virtual bool Yield(FairMutex& mutex) = 0;
  // How many blocks a thread may handle under the lock before it yields.
  virtual uint32_t blocks_per_yield() const = 0;
};

// The real clock and real threads.
Result<std::shared_ptr<Scheduler>> NewThreadScheduler();

}  // namespace reckv
