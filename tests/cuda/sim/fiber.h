#pragma once

namespace reckv::sim {

// A stack to which a thread can switch. A simulated mma takes 32 switches, so swapcontext, which
// makes a system call for each, is too slow; this takes a few nanoseconds.
class Fiber {
 public:
  // Stands for the stack that the caller is already on.
  Fiber() = default;
  // Has its own stack, never freed, and calls `entry`, which must not return, when first entered.
  explicit Fiber(void (*entry)()) : entry_(entry) {}

  // Call on the running fiber. Returns when some fiber switches back to it.
  void SwitchTo(Fiber& next);

 private:
  [[noreturn]] void Enter();
  [[noreturn]] void Start();

  void (*entry_)() = nullptr;  // Null once started.
  void* resume_[5] = {};
};

}  // namespace reckv::sim
