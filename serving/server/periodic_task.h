#pragma once

#include <functional>
#include <future>
#include <new>
#include <thread>
#include <utility>

#include "base/time.h"

namespace reckv::serving {

// Runs `work` after every pause on a thread of its own, until it is destroyed.
class PeriodicTask {
 public:
  PeriodicTask(Duration pause, std::function<void()> work)
      : thread_([pause, work = std::move(work), stopped = stop_.get_future()] {
          while (stopped.wait_for(pause) == std::future_status::timeout) {
            try {
              work();
            } catch (const std::bad_alloc&) {  // The next round may find memory.
            }
          }
        }) {}
  ~PeriodicTask() {
    stop_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace reckv::serving
