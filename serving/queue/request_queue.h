// The engine's policy: which requests to admit, on which device, and which to shed. It has no
// clock, thread or I/O, so tests run it in simulated time. docs/engine.md gives its rules.
//
//   waiting ─Stage─► staging ─Staged─► loading ─Loaded─► ready ─Run─► in a pass ─Finished─► ended
//
// A request that finishes apart is then ready again, for a batch on the host. No call walks the
// queue, and only Admit allocates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <unordered_map>
#include <variant>

#include "serving/queue/batch_schedule.h"
#include "serving/queue/queued_request.h"
#include "serving/queue/staging_order.h"

namespace reckv::serving {

struct QueueLimits {
  size_t devices = 1;
  bool on_gpus = false;  // The devices work beside the host's cores, and not on them.
  size_t requests = 0;
  Duration max_wait = {};  // Zero is no limit.
  int64_t pool_pages = 0;  // Of each device.
  size_t stagers = 1;      // So many requests may be staging at once on each device.
};

// The devices on which a request would be quickest.
struct Affinity {
  uint64_t devices = 0;  // A bit for each. With none set, all are alike.
  double saved_seconds = 0;
};

class RequestQueue {
 public:
  enum class Reason : uint8_t { kFull, kWait, kDeadline, kCancelled };

  struct Arrival {
    RequestId id = 0;  // Above every earlier one.
    Time deadline = Time::max();
    RequestCost cost = {};
    Affinity affinity = {};
    // For a new history that will be cached: a hash of it, and the cost once it is.
    std::optional<uint64_t> history = {};
    Work pass_if_cached = {};
    bool follows_spare_work = false;  // It waits for StopFollowing.
    // These two are for spare work, and not for the queue.
    int32_t cached_tokens = 0;
    double uncached_seconds = 0;
  };

  // What to do next. The queue takes it as begun.
  struct Idle {
    Time until = Time::max();
  };
  struct Drop {
    RequestId id;
    Reason reason;
  };
  // Begin a step for the request, in place of any that it has. Answer with Staged or NoRoom.
  struct Stage {
    RequestId id;
    size_t device;
    double queued_seconds;
    IfFull if_full;
    bool replans;
  };
  // Run a pass, or on the host finish its requests. Answer with Finished.
  struct Run {
    size_t processor;
    size_t index;  // It is below BatchSchedule::kMaxBatches.
  };
  using Action = std::variant<Idle, Drop, Stage, Run>;

  explicit RequestQueue(const QueueLimits& limits);

  // The processors are the devices, and then the host.
  size_t host() const { return limits_.devices; }

  // Gives the request's device, or why it is refused. If it throws, nothing has been admitted.
  std::variant<size_t, Reason> Admit(const Arrival& arrival, Time now);
  // Gives the request's processor, unless it has ended.
  std::optional<size_t> Cancel(RequestId id);
  // What the request follows has ended. Gives its device, unless it had stopped waiting.
  std::optional<size_t> StopFollowing(RequestId id);
  // Whether the request is in a batch that has been stopped.
  bool IsStopped(RequestId id);

  // Call these two for a processor whenever something has happened to it. Resume goes first, and
  // gives the index of a paused batch that may go on.
  std::optional<size_t> Resume(size_t processor, Time now);
  Action Next(size_t processor, Time now);
  // Gives what Next would, if that is to stage the request `id`.
  std::optional<Stage> StageAtOnce(RequestId id, Time now);

  // Without `has_pages`, the request runs uncached.
  void Staged(RequestId id, bool has_pages, const RequestCost& cost, Time now);
  void NoRoom(RequestId id, Time now);
  // Answers the Stage that had this `replans`. It may come before Staged.
  void Loaded(RequestId id, bool replans);

  ScheduledBatch& batch(const Run& run) { return schedule(run).batch(run.index); }
  void AwaitLoad(const Run& run, Time now) { schedule(run).AwaitLoad(batch(run), now); }
  void AwaitTurn(const Run& run, Time now) { schedule(run).AwaitTurn(batch(run), now); }
  // If a pass has `succeeded`, those of its requests that finish apart go to the host. The other
  // requests have ended.
  void Finished(const Run& run, bool succeeded, Time now);

  // Whether the processor has a request that waits for neither a load nor a leader.
  bool HasWork(size_t processor) const {
    return processors_[processor].schedule.HasWork() || processors_[processor].staging.HasWork();
  }
  // Whether it is other loads, and not the device, that a load which has not started waits for.
  bool IsHeldUpByLoads(size_t processor) const;
  // Whether a request that waits for a batch still waits for its blocks. Any other gives nothing.
  std::optional<bool> IsLoading(RequestId id);
  size_t size() const { return requests_.size(); }
  // The number of requests whose pass has not started.
  size_t queued() const { return queued_; }
  double OverrunSeconds(Time now) const;

 private:
  struct Processor {
    Processor(bool overlaps, const QueueLimits& limits)
        : schedule(overlaps), staging(schedule, limits.pool_pages, limits.stagers) {}

    BatchSchedule schedule;
    StagingOrder staging;  // The host's stays empty.
    Expiries expiries;     // It has each of the processor's requests.
  };

  BatchSchedule& schedule(const Run& run) { return processors_[run.processor].schedule; }
  QueuedRequest* Find(RequestId id);

  double BacklogSeconds(size_t processor, size_t size_class, bool with_loads, Time now) const;
  // The time before `work` that is added now would have had `own_seconds` of the processor.
  double WaitSeconds(size_t processor, const Work& work, double own_seconds, bool loads,
                     Time now) const;
  size_t ChooseDevice(const Arrival& arrival, Time now);
  // The time that the request must have before its deadline, if it starts at once.
  double NeededSeconds(const QueuedRequest& request) const;
  std::optional<Reason> WhyRefuse(const QueuedRequest& request, Time now) const;
  Time ExpiryOf(const QueuedRequest& request) const;

  // Puts a request that is in no list where its state says.
  void Place(RequestList::Map::node_type node);
  void Move(QueuedRequest& request, QueuedRequest::State state);
  void SetExpiry(QueuedRequest& request, size_t from_processor);
  std::optional<Drop> NextToDrop(Processor& processor, Time now);
  Stage StartStaging(QueuedRequest& request, double queued_seconds);
  Stage StartStaging(QueuedRequest& request, Time now);
  Run Started(size_t processor, ScheduledBatch& batch);
  void LeaveDevice(QueuedRequest& request);
  void Erase(QueuedRequest& request);

  const QueueLimits limits_;
  std::deque<Processor> processors_;
  // Unlike Abseil's, these maps are still whole after an allocation has failed.
  std::unordered_map<RequestId, QueuedRequest*> requests_;
  std::unordered_map<uint64_t, RequestId> leaders_;  // The request that computes each new history.
  size_t queued_ = 0;
  // The work that the devices' requests will bring to the host.
  BySize<double> coming_to_host_ = {};
  size_t next_device_ = 0;  // Of equally good devices, the first from here on is chosen.
  // Refusals by an idle device, since a request was last admitted.
  int idle_refusals_ = 0;
  Time first_idle_refusal_ = {};
};

}  // namespace reckv::serving
