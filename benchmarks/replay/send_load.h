// Sends requests to an engine or a server, as clients would.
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
  bool even = false;  // The arrivals come at an even pace instead.
  size_t burst = 1;   // At a `rate`, so many arrive together.
  // Each request is announced so long before it is due, or as soon after that as its engine's term
  // begins. Without a `rate`, its client waits meanwhile. 0 is never.
  double prefetch_lead_ms = 0;
  size_t clients = 1;
  uint64_t seed = 0;
  std::optional<double> deadline_ms = {};  // From when a request is due.
  // It stops sending once so many have taken longer than `slow_ms`, and cancels the rest.
  double slow_ms = 0;
  size_t most_slow = SIZE_MAX;
  // If set, a failure is no error, and it stops sending once all requests have failed for so long.
  std::optional<double> patience_s = {};
  // Sees each answer, one at a time.
  std::function<void(size_t index, Answer& answer)> inspect = {};
  // Chooses another engine for a request, once that is due.
  std::function<Engine&(const Request&)> route = {};
};

struct LoadResult {
  // For each request that was sent, from when it was due. Nothing if it got no answer.
  std::vector<std::optional<double>> latencies_ms;
  double seconds = 0;       // Until the last had ended.
  double most_late_ms = 0;  // At a rate, the longest that a request was sent after it was due.
  bool stopped = false;
  bool gave_up = false;  // It stopped because its patience had run out.

  std::vector<double> Answered() const;
};

// What answers the requests. One thread calls it.
class Target {
 public:
  virtual ~Target() = default;

  // Gets ready for the requests from `index` on, and gives the index at which to call it again.
  virtual Result<size_t> Enter(size_t /*index*/) { return SIZE_MAX; }
  // These two are as an Engine's.
  virtual Status Prefetch(Request request) = 0;
  virtual void Submit(Request request, Deadline deadline, Engine::Done done) = 0;
  // May end the open requests sooner, but not within this call.
  virtual void CancelAll() {}
};

// The engine that serves the requests before index `end`.
struct EngineTerm {
  Engine* engine = nullptr;
  size_t end = 0;
};

// All three fail if a request does, other than by being shed, unless the load has patience.
Result<LoadResult> SendLoad(Target& target, const OfferedLoad& load);
Result<LoadResult> SendLoad(Engine& engine, const OfferedLoad& load);
// It asks for a term at index 0 and at the end of each, while the arrivals' clock runs on.
Result<LoadResult> SendLoad(absl::FunctionRef<Result<EngineTerm>(size_t index)> term_from,
                            const OfferedLoad& load);

}  // namespace reckv::bench
