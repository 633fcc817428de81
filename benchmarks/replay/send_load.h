// Sends requests to an engine, as clients would.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "reckv/engine.h"

namespace reckv::bench {

struct OfferedLoad {
  size_t requests = 0;
  std::function<Request(size_t index)> make;
  // Poisson arrivals, so many a second. With 0, `clients` requests are kept unanswered.
  double rate = 0;
  size_t burst = 1;  // At a `rate`, so many arrive together.
  // At a `rate`, each request is announced so long before it is due, or as soon after that as its
  // engine's term begins. 0 is never.
  double prefetch_lead_ms = 0;
  size_t clients = 1;
  uint64_t seed = 0;
  std::optional<double> deadline_ms = {};  // From when a request is due.
  // It stops sending once so many have taken longer than `slow_ms`, and cancels the rest.
  double slow_ms = 0;
  size_t most_slow = SIZE_MAX;
  // Sees each answer, one at a time.
  std::function<void(size_t index, Answer& answer)> inspect = {};
  // Chooses another engine for a request, once that is due.
  std::function<Engine&(const Request&)> route = {};
};

struct LoadResult {
  // For each request that was sent, from when it was due. Nothing if it got no answer.
  std::vector<std::optional<double>> latencies_ms;
  double seconds = 0;  // Until the last had ended.
  bool stopped = false;

  std::vector<double> Answered() const;
};

// The engine that serves the requests before index `end`.
struct EngineTerm {
  Engine* engine = nullptr;
  size_t end = 0;
};

// Both fail if a request does, other than by being shed.
Result<LoadResult> SendLoad(Engine& engine, const OfferedLoad& load);
// It asks for a term at index 0 and at the end of each, while the arrivals' clock runs on.
Result<LoadResult> SendLoad(absl::FunctionRef<Result<EngineTerm>(size_t index)> term_from,
                            const OfferedLoad& load);

}  // namespace reckv::bench
