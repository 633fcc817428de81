// The messages of Triton's statistics extension. The fields have Triton's names.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "serving/server/monitoring/call_record.h"

namespace reckv::serving {

struct StatisticDuration {
  uint64_t count = 0;
  uint64_t ns = 0;
};

// These count calls. The four after `fail` divide the time of `success`, and have its count.
struct InferStatistics {
  StatisticDuration success;
  StatisticDuration fail;  // Failed, shed or cancelled.
  // These three are the queue, the loads and the computing of each call's slowest user.
  StatisticDuration queue;
  StatisticDuration compute_input;
  StatisticDuration compute_infer;
  StatisticDuration compute_output;  // Encoding the reply.
  // These two are about Triton's cache of whole responses, so they stay zero.
  StatisticDuration cache_hit;
  StatisticDuration cache_miss;
};

// These count the engine's batches of one size.
struct InferBatchStatistics {
  uint64_t batch_size = 0;
  StatisticDuration compute_input;
  StatisticDuration compute_infer;
  StatisticDuration compute_output;
};

struct ModelStatistics {
  std::string name;
  std::string version;
  uint64_t last_inference = 0;   // When the last call ended, in Unix milliseconds.
  uint64_t inference_count = 0;  // The users of the calls that succeeded.
  uint64_t execution_count = 0;  // The batches that those were in.
  InferStatistics inference_stats = {};
  std::vector<InferBatchStatistics> batch_stats = {};  // The smallest size first.
};

// Adds up the calls to one version of a model, or to an alias.
class StatisticsTally {
 public:
  // Takes the users of one of the call's models, or else all.
  void Add(const CallRecord& call, std::optional<size_t> model);
  ModelStatistics Read(std::string name, std::string version) const;

 private:
  // The sums over the users who were in batches of one size.
  struct BatchedUsers {
    StatisticDuration loads;
    StatisticDuration compute;
  };

  uint64_t last_call_unix_ms_ = 0;
  InferStatistics calls_;
  std::map<uint64_t, BatchedUsers> by_batch_size_;
};

}  // namespace reckv::serving
