#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace reckv::bench {

struct Summary {
  double mean_ms = 0;
  double min_ms = 0;
  double p50_ms = 0;
  double p90_ms = 0;
  double p95_ms = 0;
  double p99_ms = 0;
  double max_ms = 0;
};

// Percentiles interpolate between the nearest samples, of which there must be at least one.
inline Summary Summarize(std::vector<double> samples_ms) {
  std::sort(samples_ms.begin(), samples_ms.end());
  const auto percentile = [&](double share) {
    const double rank = share * (samples_ms.size() - 1);
    return std::lerp(samples_ms[std::floor(rank)], samples_ms[std::ceil(rank)],
                     rank - std::floor(rank));
  };
  return {.mean_ms = std::accumulate(samples_ms.begin(), samples_ms.end(), 0.0) / samples_ms.size(),
          .min_ms = samples_ms.front(),
          .p50_ms = percentile(0.5),
          .p90_ms = percentile(0.9),
          .p95_ms = percentile(0.95),
          .p99_ms = percentile(0.99),
          .max_ms = samples_ms.back()};
}

inline double Median(std::vector<double> samples) { return Summarize(std::move(samples)).p50_ms; }

}  // namespace reckv::bench
