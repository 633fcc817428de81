// A log as a workload: a user's consecutive events are the candidates of one request, and that
// user's earlier events are its history.
#pragma once

#include <cstdint>
#include <string>

#include "benchmarks/logs/reader.h"
#include "benchmarks/workload/workload.h"

namespace reckv::bench {

struct TraceOptions {
  LogOptions log;
  // A request ends at a longer pause than this, or when it has so many events.
  double session_gap_s = 1800;
  int request_events = 64;
  // Maps every id and action into the model's tables. Otherwise one that they lack is an error.
  bool fold_ids = false;
  bool any_items = false;  // The items go unchecked, since the model's are unknown.
  // Above 0, every request has so many candidates: the user's next events, and then arbitrary
  // items.
  int candidates = 0;
};

Result<Workload> ReadTrace(const std::string& path, const TraceOptions& options,
                           const Vocabulary& vocabulary, uint64_t max_requests);

}  // namespace reckv::bench
