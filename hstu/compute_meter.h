// What this model's passes take on this device, as the restore planner needs to know it.
#pragma once

#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "hstu/weights.h"
#include "reckv/hstu.h"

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

  // Of computing these ranges of the request's history, and its candidates.
  double Flops(const Request& request, std::span<const TokenRange> compute) const;

  // Sets the first estimates. `run` times an uncached pass over so many events, if it can.
  void Calibrate(absl::FunctionRef<std::optional<PassSample>(int events)> run);
  // Sets them outright, for a device that is not there to be timed.
  void Assume(double fixed_seconds, double seconds_per_flop);
  void Record(const PassSample& sample);

  // Nothing before a calibration has succeeded.
  std::optional<ComputeCost> Cost(std::span<const Request> batch) const;

 private:
  // In operations, where a ComputeCost would have seconds.
  ComputeCost history_flops_;
  ComputeCost candidate_flops_;

  mutable Mutex mutex_;
  double fixed_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  double seconds_per_flop_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reckv
