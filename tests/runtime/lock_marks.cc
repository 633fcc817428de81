// Misuses of the cache's lock that Clang must reject. Its -verify option fails if a warning that a
// comment expects is missing, or if there is any other.
#include "runtime/step/reservations.h"

#ifndef __clang_analyzer__  // clang-tidy would report the same misuses.
namespace reckv {

void YieldsWithoutSayingSo(Context& context) RECKV_NEEDS_LOCK {
  context.lock.Checkpoint();  // expected-warning {{leave_to_yield}}
}

void YieldsThroughOthers(Reservations& reservations, LowerTier& tier) RECKV_NEEDS_LOCK {
  reservations.AnnounceRoom();
  reservations.ReapCompleted();  // expected-warning {{leave_to_yield}}
  tier.Close();                  // expected-warning {{leave_to_yield}}
}

void YieldsInACallback(Context& context, Job& job) RECKV_MAY_YIELD {
  job.done = [&]() RECKV_NEEDS_LOCK {
    context.lock.Yield();  // expected-warning {{leave_to_yield}}
  };
}

void TouchesStateWhileUnlocked(Context& context, Reader& reader) RECKV_MAY_YIELD {
  context.lock.WhileUnlocked([&] {
    ++context.stats.replans;  // expected-warning {{cache_lock}}
    reader.Abandon();         // expected-warning {{cache_lock}}
  });
}

void OutlivesItsHold(Context& context, Reservations& reservations) {
  {
    const CacheLock::Hold hold(context.lock);
    reservations.ReapCompleted();
  }
  reservations.AnnounceRoom();  // expected-warning {{cache_lock}}
}

}  // namespace reckv
#endif
