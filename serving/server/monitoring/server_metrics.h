// What the server has answered, for /metrics and for Triton's statistics call.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <span>
#include <string>

#include "base/mutex.h"
#include "base/time.h"
#include "serving/server/memory_budget.h"
#include "serving/server/monitoring/statistics.h"
#include "serving/server/repository/lineup.h"

namespace reckv::serving {

// Any thread may use it. A count is lost if there is no memory for it.
class ServerMetrics {
 public:
  // Counts it under each of its models, with that model's own users.
  void CountCall(const CallRecord& call) noexcept;
  // Also those that reached no model.
  void CountError(const char* protocol, Fault fault) noexcept;

  std::string PrometheusText(std::span<const ModelLease> served, uint64_t load_failures,
                             const MemoryBudget& budget);
  ModelStatistics Statistics(const std::string& model, const std::string& version) const;
  // An alias has one count for all versions, so `version` only names the result.
  ModelStatistics AliasStatistics(const std::string& alias, const std::string& version) const;

 private:
  struct Calls {
    std::string labels;
    std::array<uint64_t, 4> by_outcome = {};
    LatencyHistogram latency = {};
    LatencyHistogram queue = {};
    LatencyHistogram loads = {};
    LatencyHistogram compute = {};
    TokenCounts tokens = {};
    StatisticsTally statistics = {};
  };

  Calls& CallsOf(const std::string& labels) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  // A retired version stays for some time, so that a scrape sees its last counts.
  std::deque<Calls> calls_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, StatisticsTally> aliases_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, Fault>, uint64_t> errors_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
