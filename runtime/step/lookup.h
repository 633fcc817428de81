// Chooses a device for a batch and a route for each of its blocks.
#pragma once

#include <span>
#include <vector>

#include "runtime/step/reservation.h"
#include "runtime/transfer/uploader.h"

namespace reckv {

struct Matches {
  std::vector<Route> routes;  // The route of each block of the batch.
  size_t unread = 0;          // The blocks before every window, whose routes say kCompute.
  size_t shared_uploads = 0;  // Loads that are under way already, and so need no page.
  uint64_t recomputed_by_choice = 0;
};

class Lookup {
 public:
  Lookup(Context& context, Tiers& tiers, const Reader& reader, const Uploader& uploader)
      : context_(context), tiers_(tiers), reader_(reader), uploader_(uploader) {}

  // Says where each block of one history is. `found` starts blank.
  void Peek(std::span<const BlockInfo> blocks, const FormerBlocks& former,
            std::span<BlockPresence> found) const RECKV_MAY_YIELD;

  // The device that the caller has named. Otherwise the one that holds most of the batch, unless it
  // is full, or the steps that are open there would take longer than moving the blocks.
  size_t ChooseGpu(const Reservation& batch, const BeginOptions& begin,
                   std::span<const int> open_steps) const RECKV_MAY_YIELD;

  // The places of the batch's blocks that are nowhere on this machine, as seen from its device.
  std::vector<size_t> Missing(const Reservation& batch) const RECKV_MAY_YIELD;

  // Finds the blocks, applies the reuse floor, and lets the planner give some up. Leases the
  // resident pages that it keeps, so that no member of the batch evicts another's.
  Matches Match(Reservation& batch, const BeginOptions& begin) const RECKV_MAY_YIELD;

 private:
  // Gives up the loads that are slower than computing, and sizes the reads of the others.
  void PlanLoads(Reservation& batch, const BeginOptions& begin,
                 Matches& matches) const RECKV_MAY_YIELD;
  // Whether a device is worth searching for the blocks of a history of `user`.
  bool MayHold(size_t gpu, UserId user) const RECKV_NEEDS_LOCK;
  size_t BlocksHeld(size_t gpu, const Reservation& batch) const RECKV_MAY_YIELD;

  Context& context_;
  Tiers& tiers_;
  const Reader& reader_;
  const Uploader& uploader_;
};

}  // namespace reckv
