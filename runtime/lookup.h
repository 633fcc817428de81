// Chooses a device for a batch and a source for each of its blocks. Leases nothing.
#pragma once

#include <span>
#include <vector>

#include "runtime/claim.h"
#include "runtime/remote_reader.h"
#include "runtime/ssd_reader.h"
#include "runtime/tiers.h"
#include "runtime/uploader.h"

namespace reckv {

struct Found {
  bool resident = false;  // On the chosen device, at origin.slot.
  Origin origin;

  bool cached() const { return origin.source != Source::kCompute; }
};

struct Matches {
  std::vector<Found> blocks;  // One for each block of the claim.
  uint64_t recomputed_by_choice = 0;
};

class Lookup {
 public:
  Lookup(const Options& options, const Tiers& tiers, const Uploader& uploader,
         const SsdReader& reader, const RemoteReader& remote)
      : options_(options), tiers_(tiers), uploader_(uploader), reader_(reader), remote_(remote) {}

  // The device that holds most of the batch, unless that one is overloaded or full.
  size_t ChooseGpu(const Claim& claim, std::span<const int> open_steps) const;

  // The blocks of the claim that are nowhere on this machine, as seen from one device.
  std::vector<BlockInfo> Missing(const Claim& claim, size_t gpu) const;

  // Finds the blocks, applies the reuse floor, and lets the planner give some up.
  Matches Match(Claim& claim, const BeginOptions& begin) const;

 private:
  void MatchLine(const Claim& claim, Claim::Line& line, bool prefix_only,
                 std::span<Found> found) const;
  void SplitRestore(Claim& claim, const ComputeCost& cost, bool prefix_only,
                    Matches& matches) const;

  const Options& options_;
  const Tiers& tiers_;
  const Uploader& uploader_;
  const SsdReader& reader_;
  const RemoteReader& remote_;
};

}  // namespace reckv
