// What this model's passes take on this device, as the restore planner and the engine need to know
// it.
#pragma once

#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "hstu/weights/model_config.h"
#include "reckv/kv_cache.h"

namespace reckv {

// A narrow model does these two kinds of arithmetic at very different rates.
struct Flops {
  double total() const { return rows + pairs; }
  Flops& operator+=(const Flops& other) {
    rows += other.rows;
    pairs += other.pairs;
    return *this;
  }

  double rows = 0;   // The linear layers and the head.
  double pairs = 0;  // Attention.
};

struct PassSample {
  Flops flops;
  double seconds = 0;
};

// The time of a pass. Everything is 0 until a calibration has succeeded.
struct PassCosts {
  bool known() const { return history.seconds_per_token > 0; }
  double CandidateSeconds(int32_t history_tokens) const {
    return candidate.Seconds({history_tokens, history_tokens + 1});
  }

  double fixed_seconds = 0;
  ComputeCost history;    // Its `other_seconds` is 0.
  ComputeCost candidate;  // A candidate's position is the length of its history.
};

// The model's shape gives a pass's arithmetic. Its time is taken to be a fixed part, for launches
// and for reading the weights, plus that arithmetic at two rates; all follow the passes measured.
// Any thread may use it.
class ComputeMeter {
 public:
  // It times an uncached pass over so many events and candidates, if it can.
  using TimePass = absl::FunctionRef<std::optional<PassSample>(int events, int candidates)>;

  explicit ComputeMeter(const ModelConfig& config);

  // These two count operations, where a ComputeCost would have seconds.
  const ComputeCost& history_flops() const { return history_flops_; }
  const ComputeCost& candidate_flops() const { return candidate_flops_; }
  // Counts the operations of a range of a history, and of so many candidates after all of it.
  Flops Count(TokenRange compute, int32_t history_tokens = 0, size_t candidates = 0) const;

  // Sets the first estimates.
  void Calibrate(TimePass run);
  void Record(const PassSample& sample);
  PassCosts costs() const;

 private:
  ComputeCost history_flops_;
  ComputeCost candidate_flops_;

  mutable Mutex mutex_;
  double fixed_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  double seconds_per_row_flop_ ABSL_GUARDED_BY(mutex_) = 0;
  double seconds_per_pair_flop_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reckv
