// Disk work that a caller waits for, in all folders at once. It runs on the caller's thread, which
// lets go of the lock while it waits.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "runtime/tiers/ssd/ssd_folder.h"

namespace reckv {

// The requests that one task has in flight on its folder.
class TaskRequests {
 public:
  explicit TaskRequests(SsdFolder& folder) : folder_(folder) {}

  size_t size() const { return in_flight_->tickets.size(); }

  // Gives the callback of a request that is about to start. It calls `then`, and may outlive a task
  // that has failed.
  IoCallback Start(IoOp op, IoCallback then) RECKV_NEEDS_LOCK {
    std::list<Watchdog::Ticket>& tickets = in_flight_->tickets;
    const auto ticket = tickets.insert(tickets.end(), folder_.link.watchdog.Started());
    folder_.context.lock.WakeControl();
    return [&folder = folder_, in_flight = in_flight_, op, ticket,
            then = std::move(then)](int error) RECKV_NEEDS_LOCK {
      folder.link.watchdog.Ended(*ticket);
      in_flight->tickets.erase(ticket);
      if (error != kEndOfFile) folder.NoteIo(op, error);
      if (error != 0 && op == IoOp::kWrite) in_flight->write_error = error;
      then(error);
    };
  }

  // Why the task cannot go on, if it cannot. It is `blocked` if it waits for others' requests.
  std::optional<Status> Failure(bool blocked) RECKV_NEEDS_LOCK {
    const auto fail = [&](const std::string& cause) {
      return Unavailable("%s %s; check its disk, then try again",
                         FolderName(folder_.store.files().folder()), cause);
    };
    if (!folder_.link.in_service) return fail("is out of service");
    if (in_flight_->write_error != 0)
      return fail("failed a write (" + ErrnoText(in_flight_->write_error) + ")");
    const Context& context = folder_.context;
    const Duration timeout = BackgroundTimeout(context.options);
    Watchdog& watchdog = folder_.link.watchdog;
    const bool hung = size() > 0
                          ? watchdog.Overdue(in_flight_->tickets.front(), timeout)
                          : blocked && (watchdog.AnyOverdue(timeout) ||
                                        context.awake.elapsed() - context.progressed_at >= timeout);
    if (!hung) return std::nullopt;
    folder_.NoteIo(IoOp::kWrite, ETIMEDOUT);
    return fail("does not answer");
  }

 private:
  struct InFlight {
    std::list<Watchdog::Ticket> tickets;
    int write_error = 0;
  };

  SsdFolder& folder_;
  const std::shared_ptr<InFlight> in_flight_ = std::make_shared<InFlight>();
};

// Gives the first failure, once every task has ended. Task::Advance starts what can be started, and
// gives the task's outcome once there is one.
template <typename Task>
Status RunTasks(Context& context, std::deque<Task>& tasks) RECKV_MAY_YIELD {
  while (true) {
    Status first_failure;
    bool running = false;
    for (Task& task : tasks) {
      const std::optional<Status>& outcome = task.Advance();
      running |= !outcome;
      if (outcome && first_failure.ok()) first_failure = *outcome;
    }
    if (!running) return first_failure;
    const Time next_check = context.Now() + context.awake.tick();
    context.lock.AwaitChange(next_check);
    // Timeouts run on the control thread's clock, so that thread must not sleep through them.
    if (context.Now() >= next_check) context.lock.WakeControl();
  }
}

}  // namespace reckv
