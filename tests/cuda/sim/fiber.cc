// Built without sanitizers, which would take each jump for an exception.
#include "tests/cuda/sim/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>

namespace reckv::sim {

void Fiber::SwitchTo(Fiber& next) {
  if (__builtin_setjmp(resume_) == 0) next.Enter();
}

// The compiler does not allow the jump in the function that set it up.
[[gnu::noinline]] void Fiber::Enter() {
  if (entry_ != nullptr) Start();
  __builtin_longjmp(resume_, 1);
}

[[gnu::noinline]] void Fiber::Start() {
  constexpr size_t kStackBytes = size_t{256} << 10;
  // Stacks that all began at the same offset in a page would fight over a few cache sets.
  static size_t stagger = 0;
  stagger = (stagger + 320) % 4096;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) std::abort();
  context.uc_stack.ss_size = kStackBytes - stagger;
  context.uc_link = nullptr;
  makecontext(&context, entry_, 0);
  entry_ = nullptr;
  setcontext(&context);
  std::abort();
}

}  // namespace reckv::sim
