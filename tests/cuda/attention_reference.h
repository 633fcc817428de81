// An AttentionCase in float64, and a kernel's distance from that.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/float16.h"
#include "device/cuda/api.h"
#include "hstu/backend/cuda/attention/check.h"
#include "tests/support/status.h"

namespace reckv::cuda {

inline Dimensions Heads(DType dtype, int heads, int head_dim) {
  return {dtype, 0, heads, head_dim, heads * head_dim};
}

inline double ReferenceBias(const AttentionCase& c, int head, int row, int position, int key) {
  if (c.key_times.empty()) return 0;
  const auto at = [&](const std::vector<float>& table, size_t column) {
    const size_t columns = table.size() / c.dims.heads;
    return table[head * columns + std::min(column, columns - 1)];
  };
  const int64_t gap = std::abs(c.sources[row].query_time - c.key_times[key]);
  return at(c.by_distance, position - key) +
         at(c.by_bucket, std::ranges::upper_bound(c.bucket_bounds, gap) - c.bucket_bounds.begin());
}

inline std::vector<double> ReferenceAttention(const AttentionCase& c) {
  const size_t width = c.dims.width;
  const auto slot = [&](const std::vector<std::byte>& slots, size_t index) {
    std::vector<double> values(width);
    for (size_t i = 0; i < width; ++i) {
      values[i] = LoadElement(c.dims.dtype, slots.data(), index * width + i);
    }
    return values;
  };
  const int history = c.runs.back().first_position;
  std::vector<std::vector<double>> keys;
  std::vector<std::vector<double>> values;
  for (int position = 0; position < history; ++position) {
    const size_t page = c.page_table[position / c.page_size];
    keys.push_back(slot(c.pages, 2 * page * c.page_size + position % c.page_size));
    values.push_back(slot(c.pages, (2 * page + 1) * c.page_size + position % c.page_size));
  }
  std::vector<double> sums(c.rows * width);
  for (int row = 0; row < c.rows; ++row) {
    const std::vector<double> q = slot(c.uvqk, row * kParts + kPartQ);
    const int position = std::min(c.runs[0].first_position + row, history);
    const int first_key = c.window > 0 ? std::max(position - c.window, 0) : 0;
    for (int key = first_key; key <= std::min(position, history - 1); ++key) {
      for (int head = 0; head < c.dims.heads; ++head) {
        const int begin = head * c.dims.head_dim;
        const int end = begin + c.dims.head_dim;
        double score = 0;
        for (int i = begin; i < end; ++i) score += q[i] * keys[key][i];
        score = score / std::sqrt(c.dims.head_dim) + ReferenceBias(c, head, row, position, key);
        const double weight = c.sources[row].attention_factor * score / (1 + std::exp(-score));
        for (int i = begin; i < end; ++i) sums[row * width + i] += weight * values[key][i];
      }
    }
  }
  return sums;
}

inline std::vector<float> KernelAttention(const AttentionCase& c, bool fused, int blocks) {
  const OwnedStream stream = Must(MakeStream(0));
  const AttentionKernel kernel = fused ? FusedAttention(c.dims).value() : SimpleAttention(c.dims);
  int occupancy = 0;
  Must(Check(PrepareAttention(kernel, !c.key_times.empty(), &occupancy), "preparing"));
  return Must(c.Run(kernel, blocks, 0, stream.get()));
}

inline testing::AssertionResult MatchesFloat64(const AttentionCase& c, bool fused, int blocks) {
  const std::vector<float> sums = KernelAttention(c, fused, blocks);
  const std::vector<double> expected = ReferenceAttention(c);
  // Tensor cores take each weight, which is under 1, rounded, and those errors add like a random
  // walk. Each partial sum may be rounded too, which such a walk also bounds.
  const double rounding = c.dims.dtype == DType::kBf16 ? 0x1p-8 : 0x1p-11;
  const bool rounds = fused && c.dims.dtype != DType::kFp32;
  const double tolerance = rounds ? rounding * std::sqrt(c.runs.back().first_position) : 5e-5;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (std::abs(sums[i] - expected[i]) <= tolerance) continue;
    return testing::AssertionFailure()
           << (fused ? "fused" : "simple") << " kernel: row " << i / c.dims.width << ", column "
           << i % c.dims.width << " is " << sums[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

// Puts `poison` in the last column of the K or V of `key`. Where float64 is then not finite, the
// kernel must not be. Each head of each row that float64 leaves finite must keep all its bits.
inline testing::AssertionResult SpoilsOnlyDependents(AttentionCase c, bool fused, int blocks,
                                                     int key, Part part, float poison) {
  const std::vector<float> clean = KernelAttention(c, fused, blocks);
  const size_t slot =
      KeySlot(c.page_table.data(), c.page_size, key) + (part == kPartV ? c.page_size : 0);
  StoreElement(c.dims.dtype, poison, c.pages.data(), (slot + 1) * c.dims.width - 1);
  const std::vector<float> sums = KernelAttention(c, fused, blocks);
  const std::vector<double> expected = ReferenceAttention(c);
  for (size_t i = 0; i < sums.size(); ++i) {
    const size_t last_of_head = (i / c.dims.head_dim + 1) * c.dims.head_dim - 1;
    if (std::isfinite(expected[last_of_head])
            ? sums[i] == clean[i]
            : std::isfinite(expected[i]) || !std::isfinite(sums[i]))
      continue;
    return testing::AssertionFailure()
           << (fused ? "fused" : "simple") << " kernel: row " << i / c.dims.width << ", column "
           << i % c.dims.width << " is " << sums[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

// Enlarges K, and Q by row, so that ordinary weights lie beside those of a million and of a
// billion. Each row's attention_factor brings its sums back to where they were.
inline AttentionCase WithHugeWeights(AttentionCase c) {
  constexpr float kKeyGain = 60'000;
  constexpr float kQueryGains[] = {1 / kKeyGain, 50, kKeyGain};
  const auto multiply = [&](std::vector<std::byte>& slots, size_t slot, float gain) {
    for (size_t i = slot * c.dims.width; i < (slot + 1) * c.dims.width; ++i)
      StoreElement(c.dims.dtype, gain * LoadElement(c.dims.dtype, slots.data(), i), slots.data(),
                   i);
  };
  for (int key = 0; key < c.runs.back().first_position; ++key)
    multiply(c.pages, KeySlot(c.page_table.data(), c.page_size, key), kKeyGain);
  for (int row = 0; row < c.rows; ++row) {
    multiply(c.uvqk, row * kParts + kPartQ, kQueryGains[row % 3]);
    c.sources[row].attention_factor /= kKeyGain * kQueryGains[row % 3];
  }
  return c;
}

}  // namespace reckv::cuda
