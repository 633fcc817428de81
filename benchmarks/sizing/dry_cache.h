// A cache that moves no bytes, with one device, one SSD folder and a remote store of its own. It
// serves one request at a time, and finishes its write-backs in between.
//
// Every decision is made by runtime/plan and runtime/index, as in a real cache. What is here only
// carries them out, at once and in order. tests/programs/dry_cache_test.cc compares the two.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "benchmarks/settings/workload_flags.h"
#include "benchmarks/workload/traffic.h"
#include "runtime/index/pool_index.h"
#include "runtime/plan/batch_plan.h"
#include "runtime/plan/placement.h"
#include "runtime/plan/write_admission.h"

namespace reckv::bench {

class DryCache {
 public:
  static constexpr Route kFromSsd = RouteFromTier(0);
  static constexpr Route kFromRemote = RouteFromTier(1);
  static constexpr std::array kRoutes = {Route::kResident, Route::kBus, kFromSsd,
                                         kFromRemote};  // By Source.

  struct Config {
    // Where a real cache measures its links, this one takes their speeds from `costs`.
    static Config Of(const Options& options, const KvLayout& layout, const Costs& costs,
                     uint64_t slots_needed);

    BlockCounts capacity;
    uint64_t remote_blocks = 0;
    // So many more pages serve a request, and are emptied after it. A pool that is shrunk to suit a
    // sample of the users needs them.
    uint64_t working_pages = 0;
    // No index is made larger than this, which must be more than the traffic can use.
    uint64_t slots_needed = 0;
    uint64_t ssd_block_bytes = 0;
    EvictionPolicy eviction;
    RestoreCosts links;
    OffloadCodec codec = OffloadCodec::kNone;
  };
  struct Outcome {
    TokenCounts tokens;
    double seconds = 0;
    double compute_seconds = 0;  // On the history.
    double stall_seconds = 0;
    uint64_t blocks_recomputed_by_choice = 0;
    uint64_t ssd_blocks_written = 0;
  };

  // Borrows `options`.
  DryCache(const Options& options, const Config& config);

  Outcome Serve(const KeyedHistory& history, const ComputeCost& cost, Time now);
  // What the request would take if its first `blocks` came by `route`. It changes no tier.
  Outcome Project(const KeyedHistory& history, const ComputeCost& cost, Route route, size_t blocks);

  BlockCounts blocks() const { return {gpu_.blocks(), host_.blocks(), ssd_.blocks()}; }
  BlockCounts evicted_blocks() const {
    return {gpu_.evictions(), host_.evictions(), ssd_.evictions()};
  }

 private:
  struct Block {
    BlockInfo info;
    SlotId slot{};  // Where its route starts.
    Lease from;     // Holds that slot during a load.
    Lease page;
  };

  TierIndex& SourceOf(Route route) {
    if (route == kFromRemote) return remote_;
    return route == Route::kResident ? gpu_ : route == Route::kBus ? host_ : ssd_;
  }
  Sequence Start(const KeyedHistory& history);
  void Match(Sequence& sequence);
  Outcome ChooseLoads(Sequence& sequence, const ComputeCost& cost);
  // Gives every block its page, and returns the pages that hold no block.
  std::vector<Lease> Reserve(const Sequence& sequence);
  void Load();
  void Commit(const Sequence& sequence);
  void WriteBack(Time now);
  void WriteBelow(const Lease& source, Time now);
  void EmptyWorkingPages();

  const BatchPolicy policy_;
  const RestoreCosts links_;
  const OffloadCodec codec_;
  const Placement placement_;
  const uint32_t kept_pages_;
  PoolIndex gpu_;
  TierIndex host_;
  TierIndex ssd_;
  TierIndex remote_;
  WriteAdmission admission_;

  // Of the request being served.
  std::vector<Block> blocks_;
  std::vector<Route> routes_;  // By block.
  uint64_t ssd_blocks_written_ = 0;
};

}  // namespace reckv::bench
