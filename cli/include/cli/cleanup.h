#pragma once

#include <functional>
#include <memory>
#include <mutex>

namespace reckv::cli {

// Runs a function once: when this object goes, or on another thread if a signal ends the program.
class Cleanup {
 public:
  explicit Cleanup(std::function<void()> function);
  Cleanup(Cleanup&&) noexcept = default;
  Cleanup& operator=(Cleanup&&) = delete;
  ~Cleanup();

  // A signal waits while this lock is held. Hold it from making a thing until it has its Cleanup.
  static std::unique_lock<std::recursive_mutex> DeferSignals();

  // For a process about to die: any other thread that then makes or drops a Cleanup waits forever.
  static void RunAllForExit();

 private:
  std::shared_ptr<std::function<void()>> function_;  // Null once moved from.
};

}  // namespace reckv::cli
