#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "reckv/kv_cache.h"
#include "runtime/index/block_keys.h"
#include "runtime/plan/batch_plan.h"
#include "runtime/tiers/former_blocks.h"
#include "runtime/transfer/upload.h"

namespace reckv {

// The point that a step's work on one of its streams had reached.
struct StreamMark {
  Stream stream;
  FencePtr fence;
};

// A batch's blocks and pages, from Begin until the device has finished with them.
struct Reservation {
  struct Page {
    Lease lease;
    Source source = Source::kCompute;
    UploadPtr upload;
    Lease inputs;  // The slot for a computed block's inputs, if they are stored and there is room.
  };

  // Hashes the batch; touches no cache.
  static std::unique_ptr<Reservation> Describe(std::span<const History> batch,
                                               const BlockKeys& keys, const Options& options);
  Plan ToPlan(const PoolShape& shape, const PagePool& pool) const;

  std::vector<Sequence> sequences;
  std::vector<BlockInfo> blocks;
  FormerBlocks former;
  std::vector<Page> pages;
  VersionTag version = 0;
  bool spare = false;
  Time arrived;
  std::optional<size_t> named_gpu;  // The device that the caller has asked for.
  size_t gpu = 0;
  bool adds_blocks = false;  // Its commit may publish blocks that the pool lacks.
  bool overtakes = false;    // The batch got its pages while others were waiting for theirs.
  bool asked = false;        // The shared tiers have just said which missing blocks they have.
  Duration ask_time{};       // How long the batch waited for the shared tiers' answers.
  double planned_stall_seconds = 0;
  double load_seconds = 0;
  ReadSchedules schedules;
  std::unique_ptr<LoadProgress> loads;  // A batch that loads nothing has no progress to track.

  // The remaining fields are set when the step ends.
  std::optional<uint64_t> commit;  // The step's number among the commits, if it committed.
  std::vector<StreamMark> marks;   // The marks that the device has not been seen to reach.
  bool device_failed = false;
  std::unique_ptr<Reservation> next_abandoned;
};

}  // namespace reckv
