// A step from its caller's side: the order of its layers, its waits for them, and its replans.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "runtime/cache_core.h"
#include "runtime/step/reservation.h"

namespace reckv {

class StepState {
 public:
  static Result<std::unique_ptr<StepState>> Begin(std::shared_ptr<CacheCore> core,
                                                  const BlockKeys& keys,
                                                  std::span<const History> histories,
                                                  const BeginOptions& options);

  StepState(std::shared_ptr<CacheCore> core, const BeginOptions& options);
  ~StepState();
  StepState(const StepState&) = delete;
  StepState& operator=(const StepState&) = delete;

  const Plan& plan() {
    plan_was_read_ = true;
    return plan_;
  }
  const PagePool& pool() const { return device_->pool(); }
  Result<LayerPages> WaitLayer(int layer, Stream stream);
  void Interrupt();
  Status Commit(Stream stream);

 private:
  enum class WaitOutcome : uint8_t { kReady, kFailed, kLate, kTimedOut, kInterrupted };
  // When to give up on a layer, which depends on what is holding it up.
  struct Lateness {
    Time of_link = Time::max();
    Time of_thread = Time::max();
  };

  int stored_layers() const { return core_->shape_.stored_layers(); }
  int layers() const { return core_->shape_.layout.num_layers; }
  Status CheckOrder(int layer) const;
  WaitOutcome AwaitLayer(CacheState& cache, int layer) RECKV_MAY_YIELD;
  Lateness LateAt(Context& context, int layer, Time now) const RECKV_MAY_YIELD;
  bool ThreadsAreBehind(CacheState& cache, Time since) const RECKV_NEEDS_LOCK;
  Status Replan(CacheState& cache, WaitOutcome reason) RECKV_MAY_YIELD;
  void NoteReroutes() RECKV_NEEDS_LOCK;
  void UseStream(Stream stream);
  // Leaves out the streams that have finished their work. Call it without the lock.
  Result<std::vector<StreamMark>> MarkStreams();
  void NotePassTime(Context& context) const RECKV_NEEDS_LOCK;
  Status End(bool commit);

  const std::shared_ptr<CacheCore> core_;
  BeginOptions options_;
  const Time began_;
  Device* device_ = nullptr;
  std::unique_ptr<Reservation> batch_;  // The step holds this from its grant until it ends.
  Plan plan_;
  uint64_t requests_ = 0;
  uint64_t repeated_tokens_ = 0;
  absl::InlinedVector<Stream, 2> streams_;
  Status broken_;  // Why the step can only be dropped.
  int layers_waited_ = 0;
  int replans_ = 0;
  bool plan_was_read_ = true;  // The caller has called plan() since the last replan.
  // The caller restarted without calling plan(). It may hold a reference and have written the new
  // pages, or it may merely have waited again; so it is no error, but nothing is published.
  bool restarted_blindly_ = false;
  std::optional<Time> first_waited_at_;
  Duration stalled_{};
  Duration control_delay_at_begin_{};
  bool interrupted_ ABSL_GUARDED_BY(cache_lock) = false;
};

}  // namespace reckv
