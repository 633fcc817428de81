// Forms the batches of one processor, and decides which of them computes.
//
// Within a size class, requests go in order of arrival. The classes that have work share the time
// equally, by start-time fair queueing, and a long batch bids again between its layers. So no
// request, however long, takes more than half of a processor that shorter ones want.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "serving/queue/pace.h"
#include "serving/queue/queued_request.h"

namespace reckv::serving {

struct ScheduledBatch {
  enum class State : uint8_t {
    kUnused,
    kComputing,
    kBehind,  // It computes too, but the device has yet to finish the batch before it.
    kAwaitingLoad,
    kAwaitingTurn,
  };

  bool computes() const { return state == State::kComputing || state == State::kBehind; }
  // Such a batch has one request, and calls AwaitLoad and AwaitTurn around each layer's wait.
  bool pauses() const { return streams || may_grow || size_class > 0; }
  bool loading() const { return streams && requests.oldest().loading(); }

  RequestList requests;
  State state = State::kUnused;
  size_t size_class = 0;
  bool streams = false;  // It started before its loads had arrived.
  bool may_grow = false;
  bool stopped = false;  // Nobody wants its answer any more.
  double seconds = 0;    // As estimated, before any correction.
  double spent_seconds = 0;
  Time resumed_at = {};
};

class BatchSchedule {
 public:
  // Two are kept for class 0.
  static constexpr size_t kMaxBatches = kSizeClasses + 2;

  // With `overlaps`, the host only queues a batch's work, and so can prepare the next meanwhile.
  explicit BatchSchedule(bool overlaps) : overlaps_(overlaps) {}

  // The staged requests that have their blocks, and those that wait for them.
  RequestList& ListFor(const QueuedRequest& request) {
    return (request.loading() ? loading_ : ready_)[request.work().size_class()];
  }
  const RequestList& ready(size_t size_class) const { return ready_[size_class]; }
  const Pace& pace(size_t size_class) const { return paces_[size_class]; }
  int64_t LoadingPages() const;
  bool HasWork() const;
  // The expected time of the staged and running work of a class.
  double BacklogSeconds(size_t size_class, bool with_loads, Time now) const;
  // How long a class last kept the processor without a break.
  double last_hold_seconds(size_t size_class) const { return last_hold_seconds_[size_class]; }
  double OverrunSeconds(Time now) const;

  // A request whose layers are still arriving, if it should start now: because the processor is
  // idle, or because they are long overdue, and only a batch can give up on them.
  QueuedRequest* NextToStream(Time now);
  ScheduledBatch& Stream(QueuedRequest& request, Time now);
  // Each gives the batch that has just got the processor, if any: a new one, or one that paused.
  ScheduledBatch* Start(Time now);
  ScheduledBatch* Resume(Time now);
  // When Start or Resume may next give one, unless something happens before.
  Time NextStart() const;

  // Gives up the processor if the batch's loads have not arrived.
  void AwaitLoad(ScheduledBatch& batch, Time now);
  // Bids for the processor. The batch goes on once it computes, or has been stopped.
  void AwaitTurn(ScheduledBatch& batch, Time now);
  // Call it before the batch's requests are taken out.
  void Finish(ScheduledBatch& batch, Time now);

  ScheduledBatch& BatchOf(const QueuedRequest& request);
  size_t IndexOf(const ScheduledBatch& batch) const { return &batch - batches_.data(); }
  ScheduledBatch& batch(size_t index) { return batches_[index]; }

 private:
  double SpentSeconds(const ScheduledBatch& batch, Time now) const;
  double RemainingSeconds(const ScheduledBatch& batch, Time now) const;
  // When the processor can take another batch.
  Time FreeAt() const;
  bool HasRoomForBatch(size_t size_class) const;
  std::optional<size_t> AwaitingTurn(size_t size_class) const;
  // The class that has had the least of the processor, among those that want it.
  std::optional<size_t> NextClass() const;
  ScheduledBatch& Open(QueuedRequest& first, Time now);
  void Grant(ScheduledBatch& batch, Time now);
  void Release(ScheduledBatch& batch, ScheduledBatch::State state, Time now);

  const bool overlaps_;
  BySize<RequestList> loading_;
  BySize<RequestList> ready_;
  std::array<ScheduledBatch, kMaxBatches> batches_;
  BySize<Pace> paces_;
  BySize<double> last_hold_seconds_ = {};
  // Fair queueing's virtual times. A class that was idle starts from that of the latest grant.
  BySize<double> served_seconds_ = {};
  double granted_at_seconds_ = 0;
};

}  // namespace reckv::serving
