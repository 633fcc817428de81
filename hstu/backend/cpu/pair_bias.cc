#include "hstu/backend/cpu/pair_bias.h"

#include <algorithm>
#include <cstdlib>

namespace reckv::cpu {

PairBias::PairBias(const ModelConfig& config, const LayerWeights& layer)
    : by_distance_(layer.position_bias),
      by_bucket_(layer.time_bias),
      bounds_(config.form.time_buckets) {
  std::vector<float>& values = by_distance_.values;
  for (auto row = values.begin(); row != values.end(); row += by_distance_.columns)
    std::reverse(row, row + by_distance_.columns);
}

float PairBias::Own(int head, const RowInput& row) const {
  return (by_distance_.values.empty() ? 0 : by_distance_.Of(head).back()) +
         (by_bucket_.values.empty() ? 0 : by_bucket_.Of(head)[row.own_bucket]);
}

void PairBias::Fill(const AttentionTask& task, int head, int first_key, int keys,
                    Matrix scores) const {
  const std::span<const float> distances = by_distance_.Of(head);
  for (int row = 0; row < task.rows; ++row) {
    float* const line = scores.row(row);
    const int farthest = task.PositionOf(row) - first_key;
    const int seen = std::clamp(farthest + 1, 0, keys);
    std::fill(line + (distances.empty() ? 0 : seen), line + RoundUp(keys, kMaxPanelColumns), 0.0F);
    if (!distances.empty() && seen > 0) {
      const int64_t start = std::ssize(distances) - 1 - farthest;
      const auto beyond = std::clamp<int64_t>(-start, 0, seen);
      std::fill_n(line, beyond, distances.front());
      std::copy_n(distances.data() + std::max<int64_t>(start, 0), seen - beyond, line + beyond);
    }
    if (by_bucket_.values.empty()) continue;
    AddTimes(by_bucket_.Of(head), task.inputs[row].query_time,
             {task.key_times + first_key, static_cast<size_t>(seen)}, line);
  }
}

// Neighbouring keys mostly share a bucket, so it is looked up only when a key leaves it.
void PairBias::AddTimes(std::span<const float> table, int64_t query_time,
                        std::span<const int64_t> key_times, float* scores) const {
  const auto gap = [&](size_t key) { return std::abs(query_time - key_times[key]); };
  for (size_t key = 0; key < key_times.size();) {
    const size_t bucket = BucketOf(bounds_, gap(key));
    const int64_t least = bucket > 0 ? bounds_[bucket - 1] : 0;
    const int64_t end = bucket < bounds_.size() ? bounds_[bucket] : INT64_MAX;
    const float bias = table[bucket];
    do {
      scores[key++] += bias;
    } while (key < key_times.size() && gap(key) >= least && gap(key) < end);
  }
}

}  // namespace reckv::cpu
