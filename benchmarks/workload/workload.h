// A stream of requests, synthetic or from a log. It holds a few words for each, and makes a
// request's ids only when asked.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "hstu/input/history_cap.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"

namespace reckv::bench {

struct Visit {
  uint32_t user = 0;    // An index of the workload's own.
  uint32_t events = 0;  // In the history, before any cap.
  uint32_t candidates = 0;
  uint32_t release = 0;  // Numbers the weights that serve it. It never falls from visit to visit.
  double seconds = 0;    // Since the first visit, if the workload has times.
};

// What --dry-run reports.
struct WorkloadFacts {
  uint64_t events = 0;
  uint64_t users = 0;
  uint64_t requests = 0;
  uint64_t digest = 0;  // Of the ids, the actions and the requests' boundaries.
  uint64_t skipped_rows = 0;
  int calls_per_visit = 1;
  double release_hours = 0;  // 0 if the weights are frozen.
  uint64_t releases = 0;     // Between the first request and the last.

  std::string DigestText() const { return absl::StrFormat("%016x", digest); }
};

struct Workload {
  // Replaces `request` with the visit's, less the events that `cap` drops.
  void Fill(const Visit& visit, const HistoryCap& cap, Request& request) const {
    request.context.clear();
    request.items.clear();
    request.actions.clear();
    request.candidates.clear();
    request.timestamps.clear();
    append(visit, static_cast<uint32_t>(cap.DroppedEvents(visit.events)), request);
  }

  WorkloadFacts facts;
  std::vector<Visit> visits;  // In order of arrival, and never empty.
  bool has_times = false;
  bool has_prefixes = false;  // Whether it gives users a common start on purpose.
  // Sets the user, and appends the ids from that event on. Any number of threads may call it.
  std::function<void(const Visit&, uint32_t first_event, Request&)> append;
};

// The id tables of a model, by their use. Borrows the weights, which need hold no tensors.
class Vocabulary {
 public:
  explicit Vocabulary(const Weights& weights) : weights_(&weights) {}

  const ModelConfig& config() const { return weights_->config; }
  size_t context_tables() const { return config().context_tables.size(); }
  const IdTable& context(size_t index) const { return weights_->id_tables[index]; }
  const IdTable& items() const { return weights_->id_tables[context_tables()]; }
  // Null if the model has no action table.
  const IdTable* actions() const {
    return config().action_table ? &weights_->id_tables.back() : nullptr;
  }
  // A retrieval model has nothing to score candidates against before a user's first event.
  uint32_t CandidatesOf(const Visit& visit) const {
    return config().kind == ModelKind::kRetrieval && visit.events == 0 ? 0 : visit.candidates;
  }

 private:
  const Weights* weights_;
};

// SplitMix64's step: a bijection whose outputs look independent, also for neighbouring inputs.
constexpr uint64_t Mix(uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}
constexpr uint64_t Mix(uint64_t state, uint64_t value) { return Mix(Mix(state) ^ value); }

}  // namespace reckv::bench
