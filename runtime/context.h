#pragma once

#include <bit>
#include <optional>

#include "base/log.h"
#include "device/device.h"
#include "reckv/stats.h"
#include "runtime/cache_lock.h"
#include "runtime/index/block_keys.h"
#include "runtime/index/erased_blocks.h"
#include "runtime/index/forget_log.h"
#include "runtime/index/owners.h"
#include "runtime/index/tier_index.h"
#include "runtime/timeout.h"
#include "storage/ssd/ssd_format.h"

namespace reckv {

// What every part of one cache shares.
struct Context {
  Time Now() const { return scheduler.Now(); }
  const ImageLayout& image() const { return geometry.image; }

  // ToStored turns a block as the indexes know it into the form that its image and record have.
  BlockInfo ToStored(const BlockInfo& block) const {
    return options.share_prefixes ? block : ToggleOwnerInKeys(block);
  }
  BlockInfo FromStored(const BlockInfo& stored) const { return ToStored(stored); }

  // Whether a copy of this block may be published. So no transfer brings back a block that has been
  // evicted by hand or forgotten, nor moves one into a tier that Forget has already searched.
  bool MayCopy(const Lease& source) const RECKV_NEEDS_LOCK {
    return source.listed() && !forgotten.InProgress(source.info().owner);
  }

  // Calls `visit` for each slot of `index`, and lets other threads work in between.
  template <typename Visit>
  void ForEachSlot(const TierIndex& index, Visit visit) RECKV_MAY_YIELD {
    constexpr uint32_t kSlotsPerBlock = 16;  // Most slots take only a glance.
    for (uint32_t slot = 0; slot < index.capacity(); ++slot) {
      visit(SlotId{slot});
      if (slot % kSlotsPerBlock == 0) lock.Checkpoint();
    }
  }
  void Drop(TierIndex& index, const Owners& owners,
            ErasedBlocks* erased = nullptr) RECKV_MAY_YIELD {
    // Slots are dropped from the end, so that the vacancies are filled from the front.
    ForEachSlot(index, [&](SlotId nth) RECKV_MAY_YIELD {
      const SlotId slot{index.capacity() - 1 - Index(nth)};
      if (!index.listed(slot) || !owners.Contains(index.info(slot).owner)) return;
      if (erased != nullptr) erased->Note(ToStored(index.info(slot)));
      index.Drop(slot);
      lock.Checkpoint();
    });
  }

  // Notes that a transfer has got on, or is only waiting for its share of a read limit.
  void NoteProgress() RECKV_NEEDS_LOCK { progressed_at = awake.elapsed(); }
  void NoteDeviceError(const Status& error) RECKV_NEEDS_LOCK {
    // A broken device fails every copy; log ever more rarely.
    if (std::has_single_bit(++stats.device_errors)) {
      LogWarning("device error %d: %s", stats.device_errors, error.message());
    }
  }

  const Options options;
  const PoolShape shape;
  const Geometry geometry;
  Scheduler& scheduler;
  CacheLock& lock;
  // The control thread advances this clock, and then collects what has completed.
  AwakeClock awake{kMinTimeout / 4, scheduler.Now()};
  // When a transfer last made progress, by `awake`.
  Duration progressed_at ABSL_GUARDED_BY(cache_lock) = {};
  // The control thread has collected whatever had completed by this time.
  Time collected_at ABSL_GUARDED_BY(cache_lock) = {};
  // When its next round is due, and the sum of the times by which it has been kept from rounds.
  Time round_due_at ABSL_GUARDED_BY(cache_lock) = Time::max();
  Duration control_delay ABSL_GUARDED_BY(cache_lock) = {};
  // The longest that steps without a stated cost have lately computed beside their loads. It is
  // for each page, so that the quick passes of short histories do not stand for a long one's.
  std::optional<double> unstated_seconds_per_page ABSL_GUARDED_BY(cache_lock) = {};
  int workers = 1;
  ForgetLog forgotten ABSL_GUARDED_BY(cache_lock) = ForgetLog();
  CacheStats stats ABSL_GUARDED_BY(cache_lock){};
};

}  // namespace reckv
