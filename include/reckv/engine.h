// Serves a model's requests from a queue. Loads start when a request arrives, and the device
// computes batches of the requests whose blocks are ready while the others load.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "reckv/hstu.h"
#include "reckv/kv_cache.h"
#include "reckv/options.h"
#include "reckv/status.h"

namespace reckv {

using Deadline = std::chrono::steady_clock::time_point;
inline constexpr Deadline kNoDeadline = Deadline::max();

// Each prefetch that was accepted is in one of these.
struct PrefetchStats {
  uint64_t pending = 0;
  uint64_t ready = 0;  // It is done, and its request has yet to come.
  uint64_t used = 0;
  uint64_t late = 0;     // Its request came first, and took over what had been done.
  uint64_t wasted = 0;   // No request came within a minute, or its blocks had gone by then.
  uint64_t dropped = 0;  // There was no room or time for it, or its user was forgotten.

  bool operator==(const PrefetchStats&) const = default;
};

struct EngineStats {
  uint64_t queued = 0;  // Accepted, and in no batch yet.
  uint64_t running = 0;
  // Every other request that was submitted is in one of these four.
  uint64_t answered = 0;
  uint64_t shed = 0;
  uint64_t cancelled = 0;
  uint64_t failed = 0;
  uint64_t late = 0;        // Of the answered: after their deadline.
  uint64_t non_finite = 0;  // Of the answered: with a score that is NaN or infinite.
  // Entry i counts the batches of more than 2^(i-1) requests and at most 2^i; the last, all larger.
  std::array<uint64_t, 10> batches = {};
  uint64_t batched_requests = 0;
  // By how much a running batch has exceeded its expected time. Minutes mean a hung device.
  double overrun_seconds = 0;
  PrefetchStats prefetches;
  uint64_t spare_tokens = 0;  // History tokens that prefetches and warming have computed.
};

class EngineCore;

// Names a submitted request. It may be copied, and may outlive the engine.
class Ticket {
 public:
  // The request ends soon with kUnavailable, unless it has ended, or its batch is short and has
  // started.
  void Cancel() const;

 private:
  friend class EngineCore;
  std::weak_ptr<EngineCore> core_;
  uint64_t id_ = 0;
};

// Any number of threads may share an engine.
class Engine {
 public:
  // Gets the answer, or kInvalidArgument for a bad request, kResourceExhausted for one that was
  // shed, or kUnavailable. It runs once: within Submit if that refuses the request, and otherwise
  // on one of the engine's threads. It may submit, but must not throw, wait or close the engine.
  using Done = std::function<void(Result<Answer>)>;

  struct Submission {
    std::future<Result<Answer>> answer;
    Ticket ticket;
  };

  // `options` are those of the model and the cache. Without a `cache`, every history is computed.
  // The engine keeps both open for as long as it lives.
  static Result<Engine> Start(const Model& model, const KvCache* cache, const Options& options);

  Engine(Engine&&) noexcept = default;
  Engine& operator=(Engine&&) = delete;
  ~Engine() { Close(); }

  // Both return at once. A request that is not expected to be answered by `deadline` is shed before
  // anything is computed for it. One that has started is answered even if a little late, but long
  // work is shed once its deadline has passed.
  //
  // A caller that has kept the request waiting says when it `arrived`. Nothing is stored for a user
  // who has been forgotten since then, and the wait counts as time in the queue. `timings`, if
  // given, is set just before `done` runs, also for a request that gets no answer.
  Ticket Submit(Request request, Deadline deadline, Done done,
                std::optional<std::chrono::steady_clock::time_point> arrived = std::nullopt,
                Timings* timings = nullptr);
  Submission Submit(Request request, Deadline deadline = kNoDeadline);

  // Announces a request, and returns at once. While no engine of the process has a request for the
  // device, this one loads what is stored of the history and computes the rest. Candidates and
  // ranking options are ignored. It fails only for a bad history, a closed engine or weights that
  // were overwritten: what there is no room or time for is dropped, and counted.
  Status Prefetch(Request request,
                  std::optional<std::chrono::steady_clock::time_point> arrived = std::nullopt);

  EngineStats Stats() const;

  // Drops the prefetches, refuses further requests, and waits until those that were accepted have
  // ended.
  void Close();

 private:
  friend class EngineCore;
  explicit Engine(std::shared_ptr<EngineCore> core) : core_(std::move(core)) {}
  std::shared_ptr<EngineCore> core_;
};

}  // namespace reckv
