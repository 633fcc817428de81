#pragma once

#include <cstdint>

#include "benchmarks/workload/data_spec.h"
#include "benchmarks/workload/workload.h"

namespace reckv::bench {

struct SyntheticOptions {
  uint64_t seed = 0;
  int candidates = 0;  // Unless the spec gives output_tokens.
  uint64_t max_requests = UINT64_MAX;
  uint64_t salt = 0;  // It changes the ids, but not who asks when, nor the lengths.
};

// The same arguments always give the same requests.
Workload MakeSynthetic(const DataSpec& spec, const Vocabulary& vocabulary,
                       const SyntheticOptions& options);

}  // namespace reckv::bench
