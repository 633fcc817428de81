// Spare work makes a history ready in pieces. Each is a step over a longer prefix than the one
// before, so whatever stops the work, a request finds the finished pieces in the cache.
#pragma once

#include <functional>
#include <optional>

#include "absl/functional/function_ref.h"
#include "serving/job/job.h"
#include "serving/spare/spare_queue.h"

namespace reckv::serving {

// One thread uses it.
class SparePiece {
 public:
  // Gets the time that is left of the piece, and returns once it may go on, or fails.
  using AwaitTurn = absl::FunctionRef<Status(double left_seconds)>;

  explicit SparePiece(SpareQueue::Task task) : task_(std::move(task)) {}

  // Takes the pages of the task's next piece, and starts its loads.
  Status Begin(JobWorker& worker, std::function<void()> on_loaded);
  // Computes and commits the piece, and moves its task on. It awaits its turn before each layer,
  // and on the CPU also whenever it `must_yield`, which any thread may ask.
  Status Run(JobWorker& worker, AwaitTurn await_turn, absl::FunctionRef<bool()> must_yield);

  SpareTask& task() const { return *task_; }
  bool loading() const { return step_ && step_->plan().loading; }
  int64_t pages() const { return step_ ? std::ssize(step_->plan().kv_indices) : 0; }
  // What a request saves if it finds this piece done.
  double compute_seconds() const { return compute_seconds_; }
  uint64_t computed_tokens() const { return step_ ? step_->plan().tokens.front().computed : 0; }

 private:
  const SpareQueue::Task task_;
  std::optional<Step> step_;
  int32_t end_token_ = 0;
  double compute_seconds_ = 0;
};

}  // namespace reckv::serving
