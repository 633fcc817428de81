// A cache that moves no bytes, with one device and one SSD folder, serving one request at a time
// and finishing its write-backs in between.
//
// The indexes, the eviction policy, the admission and the planner are the runtime's own. The order
// in which they are called is restated here from Lookup, Claims, Uploader and Downloader, and a
// test holds its token counts equal to those of a real cache.
#pragma once

#include <optional>
#include <vector>

#include "benchmarks/workload/traffic.h"
#include "runtime/restore_planner.h"
#include "runtime/tier_index.h"
#include "runtime/tiers.h"
#include "runtime/write_admission.h"

namespace reckv::bench {

class DryCache {
 public:
  struct Setup {
    BlockCounts capacity;
    // No index is made larger than this, which must be more than the traffic can fill.
    uint64_t slots_needed = 0;
    uint64_t ssd_block_bytes = 0;
    int attention_width = 0;
    RestoreCosts links;
  };
  struct Outcome {
    TokenCounts tokens;
    double seconds = 0;
    double compute_seconds = 0;  // On the history.
    double stall_seconds = 0;
    uint64_t ssd_blocks_written = 0;
  };

  // Borrows `options`.
  DryCache(const Options& options, const Setup& setup);

  Outcome Serve(const KeyedHistory& history, const ComputeCost& cost, Time now);

 private:
  struct Block {
    BlockInfo info;
    Source source = Source::kCompute;
    SlotId slot{};  // In the source.
    Lease from;     // Holds that slot during a load.
    Lease page;
  };

  TierIndex& IndexOf(Source source);
  // True if the user finds blocks of their own.
  bool Match(const KeyedHistory& history);
  Outcome Plan(const KeyedHistory& history, const ComputeCost& cost);
  void Load();
  void Publish(bool returning);
  void WriteThrough(Time now);
  void WriteToSsd(const Lease& source, Time now);

  const Options& options_;
  const RestoreCosts links_;
  const bool host_adds_room_;
  TierIndex gpu_;
  TierIndex host_;
  TierIndex ssd_;
  std::vector<PageOrigin> origins_;  // By gpu page.
  WriteAdmission admission_;

  // Of the request being served.
  std::vector<Block> blocks_;
  std::vector<RestoreItem> items_;
  uint64_t ssd_blocks_written_ = 0;
};

}  // namespace reckv::bench
