// What --data describes. docs/workloads.md explains the keys.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reckv/status.h"

namespace reckv::bench {

// A length as guidellm draws it: normal with a deviation, else uniform between the bounds.
struct Spread {
  std::optional<double> mean;
  std::optional<double> stdev;
  std::optional<double> min;
  std::optional<double> max;
};

struct PrefixBucket {
  double tokens = 0;
  double count = 1;
  double weight = 100;
};

// All numbers are in range, and those that count things are whole.
struct DataSpec {
  std::vector<PrefixBucket> buckets;  // Never empty; the weights' sum is above 0.
  Spread prompt_tokens;               // Has a mean.
  Spread output_tokens;
  double samples = 1000;
  // Each sample is a new user who sends so many requests, each with a further prompt.
  double turns = 1;
  Spread first_prompt_tokens;  // With a mean, they replace those two in a user's first request.
  Spread first_output_tokens;

  double population = 0;  // 0: every sample is a new user.
  double zipf = 1;
  double one_time_share = 0;
  Spread new_events;
};

// `argument` is a file's path, or the text itself: YAML, JSON or key=value pairs.
Result<DataSpec> ReadDataSpec(const std::string& argument);

}  // namespace reckv::bench
