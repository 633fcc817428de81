#include "benchmarks/report/summary.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace reckv::bench {

Summary Summarize(std::vector<double> samples_ms) {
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

}  // namespace reckv::bench
