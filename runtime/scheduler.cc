#include "runtime/scheduler.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <atomic>
#include <system_error>
#include <thread>
#include <utility>

#include "base/status.h"

namespace reckv {
namespace {

class ThreadScheduler final : public Scheduler {
 public:
  explicit ThreadScheduler(std::shared_ptr<Doorbell> doorbell) : doorbell_(std::move(doorbell)) {}

  Time Now() override { return std::chrono::steady_clock::now(); }

  Status Start(Pump pump) override {
    try {
      thread_ = std::thread([this, pump = std::move(pump)] { Run(pump); });
    } catch (const std::system_error& error) {
      return Unavailable("cannot start the transfer thread: %s; raise the limit on processes",
                         error.what());
    }
    return {};
  }

  void Stop() override {
    stopping_ = true;
    doorbell_->Ring();
    if (thread_.joinable()) thread_.join();
  }

  const std::shared_ptr<Doorbell>& doorbell() override { return doorbell_; }

  void Wait(Mutex& mutex, CondVar& changed, Time deadline) override
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    changed.WaitUntil(mutex, deadline);
  }

 private:
  void Run(const Pump& pump) {
    pthread_setname_np(pthread_self(), "reckv-transfer");
    prctl(PR_SET_TIMERSLACK, 1000);  // The default 50 µs would double a poll of the GPU.
    while (!stopping_) {
      if (const Duration rest = pump(); rest > Duration::zero()) doorbell_->Wait(rest);
    }
  }

  const std::shared_ptr<Doorbell> doorbell_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace

Result<std::shared_ptr<Scheduler>> NewThreadScheduler() {
  RECKV_ASSIGN_OR_RETURN(std::shared_ptr<Doorbell> doorbell, Doorbell::Create());
  return {std::make_shared<ThreadScheduler>(std::move(doorbell))};
}

}  // namespace reckv
