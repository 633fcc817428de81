// The waiting side of a step: for room in the pool, for layers, and for fresh pages after a replan.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "runtime/cache_core.h"
#include "runtime/claims.h"

namespace reckv {

class StepState {
 public:
  static Result<std::unique_ptr<StepState>> Begin(std::shared_ptr<CacheCore> core,
                                                  std::span<const History> batch,
                                                  const BeginOptions& options);

  StepState(std::shared_ptr<CacheCore> core, const BeginOptions& options);
  ~StepState();
  StepState(const StepState&) = delete;
  StepState& operator=(const StepState&) = delete;

  const Plan& plan() const { return plan_; }
  const PagePool& pool() const { return device_->pool(); }
  Result<LayerPages> WaitLayer(int layer, Stream stream);
  Status Commit(Stream stream);

 private:
  enum class Arrival : uint8_t { kReady, kFailed, kLate, kTimedOut };

  Status Grant(Claim claim);
  bool AskRemote(const Claim& claim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_->mutex_);
  Time RoomDeadline() const;
  Arrival AwaitLayer(int layer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_->mutex_);
  Time LateAt(int layer, Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_->mutex_);
  Status Replan(Arrival reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_->mutex_);
  void RefreshPlan();
  void UseStream(Stream stream);
  Result<std::vector<FencePtr>> MarkStreams();
  Status End(bool commit);

  const std::shared_ptr<CacheCore> core_;
  const BeginOptions options_;
  const Time began_;
  Device* device_ = nullptr;
  std::optional<Claims::Handle> claim_;  // Until the step ends.
  Plan plan_;
  absl::InlinedVector<Stream, 2> streams_;
  Status broken_;  // Why the step can only be dropped.
  int layers_waited_ = 0;
  int replans_ = 0;
  Duration asked_{};  // How long Begin waited for the remote tier.
  Duration stalled_{};
};

}  // namespace reckv
