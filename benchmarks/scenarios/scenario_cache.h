// A cache, and the untimed work that puts a history where a scenario wants it.
//
// The cache shares prefixes, so a block belongs to the user who wrote it, but any user finds it.
// The history is written by one user and timed as another, and evicting the second takes away just
// the appended events. Every sample can then be the same request, checked against one reference.
#pragma once

#include <vector>

#include "benchmarks/common/model_folder.h"
#include "benchmarks/common/progress.h"
#include "benchmarks/scratch/scratch_cache.h"
#include "benchmarks/settings/settings.h"

namespace reckv::bench {

class ScenarioCache {
 public:
  // The user of a timed request.
  static constexpr UserId kVisitor = 1;

  // Borrows `settings` and `model`.
  static Result<ScenarioCache> Open(const Settings& settings, const BenchModel& model,
                                    Options options);

  KvCache& kv_cache() { return scratch_.cache(); }
  // As given to Open, but with the temporary folders named.
  const Options& options() const { return options_; }
  Status Close() { return scratch_.Close(); }

  // Replaces the history. Like Reset, it leaves it in every tier, with no write-back under way.
  Status Prime(std::vector<Request> histories);
  // Takes the history out of the tiers above `tier`.
  Status Sink(Source tier, Progress& progress);
  // Undoes Sink and the timed request.
  Status Reset();

 private:
  static constexpr UserId kResident = 2;
  static constexpr UserId kCrowd = 3;

  ScenarioCache(const Settings& settings, const BenchModel& model, Options options,
                ScratchCache scratch)
      : settings_(settings),
        model_(model),
        options_(std::move(options)),
        scratch_(std::move(scratch)) {}

  Status StoreHistories();
  Status EvictAbove(Source tier, UserId user);
  Status EvictEverywhere(UserId user);
  Status ApplyPressure(Progress& progress);

  const Settings& settings_;
  const BenchModel& model_;
  Options options_;
  ScratchCache scratch_;
  std::vector<Request> histories_;
  bool crowd_is_stored_ = false;
};

}  // namespace reckv::bench
