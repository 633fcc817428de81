// The engine's policy: which requests to admit, to start loading, to batch and to shed. It has no
// clock, thread or I/O, so tests run it in simulated time. docs/engine.md gives its rules.
//
//   waiting ──Stage──► staging ──Staged──► staged (loading, then loaded) ──Run──► in a batch
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "base/time.h"

namespace reckv::serving {

// What a request is expected to take: first from a look at the cache, and then from its step.
struct RequestCost {
  double fixed_seconds = 0;    // The time of a batch, however many requests share it.
  double seconds = 0;          // The time that this request adds to a batch.
  double history_seconds = 0;  // The part of `seconds` that a hit would spare.
  int64_t tokens = 0;          // The rows that this request adds to a batch.
  int64_t new_tokens = 0;      // The history tokens that are in no tier.
  int64_t load_pages = 0;
  double load_seconds = 0;
  // The time to compute the blocks that it loads, where that is allowed.
  double recompute_seconds = std::numeric_limits<double>::infinity();
};

struct QueueLimits {
  size_t devices = 1;
  size_t requests = 0;
  int64_t batch_tokens = 0;
  Duration max_wait = {};      // Zero is no limit.
  int64_t pool_pages = 0;      // Of all devices.
  size_t stagers = 1;          // So many requests may be staging at once.
  bool batches_yield = false;  // A long batch can let a short one go between its layers.
};

class RequestQueue {
 public:
  using Id = uint64_t;
  // Besides the one that computes, one may wait for a layer and one may have yielded.
  static constexpr size_t kMaxBatchesPerDevice = 3;

  enum class Reason : uint8_t { kFull, kWait, kDeadline, kCancelled };

  struct Arrival {
    Id id = 0;  // Above every earlier one.
    Time deadline = Time::max();
    RequestCost cost = {};
    bool uses_cache = true;
    uint64_t history = 0;  // A hash of its tokens.
  };

  // What to do next. The queue takes it as begun.
  struct Idle {
    Time until;
  };
  struct Drop {
    Id id;
    Reason reason;
  };
  // Begin a step for the request, in place of any that it has. Answer with Staged or NoRoom.
  struct Stage {
    Id id;
    double queued_seconds;
    bool may_wait;  // No other request holds pages, so there is no NoRoom: wait, or go uncached.
  };
  // Run a batch, which has the id of its first request. Answer with Finished.
  struct Run {
    std::vector<Id> ids;
    size_t device;
    bool may_pause;  // Call Pause between its layers.
  };
  using Action = std::variant<Idle, Drop, Stage, Run>;

  explicit RequestQueue(const QueueLimits& limits) : limits_(limits) {}

  // Nothing if the request is admitted.
  std::optional<Reason> Admit(const Arrival& arrival, Time now);
  // True if it has a batch to itself that still waits for its blocks. The caller should end that.
  bool Cancel(Id id);
  Action Next(Time now);

  // Without a `device`, the request runs uncached on any.
  void Staged(Id id, std::optional<size_t> device, const RequestCost& cost, Time now);
  void NoRoom(Id id, Time now);
  // May come before Staged.
  void Loaded(Id id);

  // True if the batch gives up its device. It may then go on only once Resume says so.
  bool Pause(Id batch, Time now);
  bool Resume(Id batch, Time now);
  void Finished(Id batch, Time now);

  size_t size() const { return entries_.size(); }
  size_t running() const { return running_; }
  double OverrunSeconds(Time now) const;

 private:
  enum class State : uint8_t { kWaiting, kStaging, kStaged, kRunning };

  struct Entry {
    Time deadline;
    Time start_by;
    RequestCost cost;
    uint64_t history = 0;
    State state = State::kWaiting;
    std::optional<size_t> device = {};
    std::optional<Id> leader = {};  // It computes the same history, and this one waits for that.
    Time retry_at = Time::min();    // After the pool had no room.
    Time loaded_by = {};
    bool loaded = false;
    bool restaged = false;
    bool cancelled = false;
    bool probe = false;  // It is run whatever the estimates say.

    bool loading() const { return cost.load_pages > 0 && !loaded; }
  };
  struct Batch {
    std::vector<Id> ids = {};
    size_t device = 0;
    double seconds = 0;  // As estimated, before any correction.
    int64_t tokens = 0;
    Time deadline = Time::max();
    double spent_seconds = 0;
    Time resumed_at = {};
    double lent_seconds = 0;  // The time of the batches that it has yielded to.
    bool may_yield = false;
    bool paused = false;
    bool yielding = false;
    bool wants_device = false;
    bool abandoned = false;
  };

  double Expected(double seconds) const { return seconds * slowness_; }
  double AtMost(double seconds) const;
  double SpentSeconds(const Batch& batch, Time now) const;
  double RemainingSeconds(const Batch& batch, Time now) const;
  bool IsLong(int64_t tokens) const {
    return limits_.batches_yield && tokens > limits_.batch_tokens;
  }
  bool IsLoading(const Batch& batch) const;
  // For each device, on average. With `newcomer`, only the work that it could not overtake.
  double BacklogSeconds(Time now, const RequestCost* newcomer) const;
  std::optional<Reason> WhyRefuse(const Entry& entry, Time now) const;
  Time ExpiryOf(const Entry& entry) const;

  std::optional<Action> NextOnDevice(size_t device, Time now);
  // The loaded requests that go together, in at most `most_seconds`.
  Batch FormBatch(size_t device, double most_seconds, Time now) const;
  Batch FormPreemptingBatch(const Batch& yielding, Time now) const;
  Run Start(Batch batch, Time now);
  std::optional<Stage> NextToStage(Time now);
  Stage StartStaging(Id id, double queued_seconds);

  const QueueLimits limits_;
  std::map<Id, Entry> entries_;  // Oldest first.
  std::map<Id, Batch> batches_;
  size_t running_ = 0;
  size_t staging_ = 0;
  // How long batches take over their estimates, and the mean error in that.
  double slowness_ = 1;
  double jitter_ = 0.05;
  // Refusals by an idle queue, since it last admitted a request.
  int idle_refusals_ = 0;
  Time first_idle_refusal_ = {};
};

}  // namespace reckv::serving
