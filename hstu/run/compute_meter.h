// What this model's passes take on this device, as the restore planner needs to know it.
#pragma once

#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "hstu/weights/model_config.h"
#include "reckv/kv_cache.h"

namespace reckv {

struct PassSample {
  double flops = 0;
  double seconds = 0;
};

// The model's shape gives a pass's arithmetic. Its time is taken to be a fixed part, for launches
// and for reading the weights, plus that arithmetic at some rate; both follow the passes measured.
// Any thread may use it.
class ComputeMeter {
 public:
  explicit ComputeMeter(const ModelConfig& config);

  // These two count operations, where a ComputeCost would have seconds.
  const ComputeCost& history_flops() const { return history_flops_; }
  const ComputeCost& candidate_flops() const { return candidate_flops_; }
  // Counts the operations that project one token's K and V in every layer.
  double restore_flops() const { return history_flops_.restore_seconds_per_token; }
  // Counts the operations of these ranges of a history, and of so many candidates after all of it.
  double Flops(std::span<const TokenRange> compute, int32_t history_tokens = 0,
               size_t candidates = 0) const;

  // Sets the first estimates. `run` times an uncached pass over so many events, if it can.
  void Calibrate(absl::FunctionRef<std::optional<PassSample>(int events)> run);
  void Record(const PassSample& sample);

  // Gives the cost of a pass whose candidates take so many operations, or nothing before a
  // calibration has succeeded.
  std::optional<ComputeCost> Cost(double candidate_flops) const;

 private:
  ComputeCost history_flops_;
  ComputeCost candidate_flops_;

  mutable Mutex mutex_;
  double fixed_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  double seconds_per_flop_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reckv
