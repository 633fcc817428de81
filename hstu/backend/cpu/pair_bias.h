#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "hstu/backend/cpu/kernels.h"
#include "hstu/weights/weights.h"

namespace reckv::cpu {

// What one layer adds to the score of a query and a key, by their distance and the time between.
class PairBias {
 public:
  // Borrows `config`.
  PairBias(const ModelConfig& config, const LayerWeights& layer);

  bool empty() const { return by_distance_.values.empty() && by_bucket_.values.empty(); }
  // Of a row with itself.
  float Own(int head, const RowInput& row) const;
  // scores[i][j] = that of the task's row i and the key at first_key + j, for j below `keys`.
  // The rest of the last panel is zeroed.
  void Fill(const AttentionTask& task, int head, int first_key, int keys, Matrix scores) const;

 private:
  struct Table {
    // Takes an absent tensor too.
    explicit Table(const Tensor& tensor) : values(tensor.Floats()), columns(tensor.columns) {}
    std::span<const float> Of(int head) const {
      return std::span(values).subspan(values.size() == columns ? 0 : head * columns, columns);
    }
    std::vector<float> values;
    size_t columns;
  };

  void AddTimes(std::span<const float> table, int64_t query_time,
                std::span<const int64_t> key_times, float* scores) const;

  Table by_distance_;  // Farthest first, as a row's keys are.
  Table by_bucket_;
  std::span<const int64_t> bounds_;
};

}  // namespace reckv::cpu
