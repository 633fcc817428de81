// One call to a model, from its arrival to its reply.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/bad_alloc.h"
#include "base/mutex.h"
#include "serving/server/exchange.h"
#include "serving/server/monitoring/server_metrics.h"
#include "serving/server/monitoring/slow_log.h"
#include "serving/server/open_calls.h"
#include "serving/server/workers.h"

namespace reckv::serving {

struct CallLimits {
  size_t max_body_bytes = 32 * kMiB;
  uint64_t memory_bytes = kGiB;        // Of all calls together.
  std::optional<double> slow_ms = {};  // A call that takes longer is logged.
};

// What all calls share. It outlives the end of each.
struct CallContext {
  const size_t max_body_bytes;
  MemoryBudget budget;
  SlowLog slow_log;
  ServerMetrics metrics = {};
  OpenCalls open = {};
  Workers workers = {};
};

// A call is a chain of steps, of which one runs at a time. The last thing that a step does is to
// pass the call on: to Then, Read or Finish, or to something that will call Then. If it returns an
// error or throws instead, the call fails. So the call ends exactly once.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // Gets the outcome of decoding the request.
  using Decoded = std::function<Status(Call&, const Status&)>;

  // `memory` may already cover the body.
  Call(CallContext& context, std::unique_ptr<Exchange> exchange, Reservation memory);

  // Runs `step`, which gives a Status, on a thread that suits its `work_bytes`.
  template <typename Step>
  void Then(uint64_t work_bytes, Step step) noexcept {
    Run(work_bytes, [self = shared_from_this(), step = std::move(step),
                     posted = std::chrono::steady_clock::now()] {
      self->waited_ += std::chrono::steady_clock::now() - posted;
      const Status status = self->cancelled_ ? Cancelled() : CatchingBadAlloc(step);
      if (!status.ok()) self->Fail(status);
    });
  }
  // As Workers::Run. The task is no step, and runs even if the call is cancelled.
  template <typename Task>
  void Run(uint64_t work_bytes, const Task& task) noexcept {
    context_.workers.Run(work_bytes, arrived_, task);
  }

  // Joins, unpacks and decodes the body.
  void Read(Decoded decoded);
  // Decodes the body here and now if it is small, so that a refusal can name the request.
  void Peek();
  Status Finish(std::vector<Tensor> outputs);
  // Does nothing if the call has ended.
  void Fail(Error error) noexcept;
  void Fail(const Status& status) noexcept;

  Time arrived() const { return arrived_; }
  InferRequest& request() { return exchange_->request; }
  // Names the version that answers, or one for each model that the call's requests go to. The call
  // is counted under each from now on.
  void SetModels(std::span<const ModelLease> served);
  // The call is counted under that alias too. The name must outlive the call.
  void SetAlias(std::string_view name) { record_.alias = name; }
  // Makes a record for each user's request, which the caller fills in until it calls EndUsers.
  // `models` has the version that answers each, which is one of those given to SetModels.
  std::span<CallRecord::User> BeginUsers(std::span<const ModelLease> models);
  void EndUsers() { users_ended_ = std::chrono::steady_clock::now(); }
  // The time since the call's arrival, less what its steps have waited for a thread.
  Duration WorkedTime() const { return std::chrono::steady_clock::now() - arrived_ - waited_; }
  // For an error that the outputs report.
  void CountAsFailed() { partly_failed_ = true; }

  // Reserves for what the step is about to allocate.
  Status Grow(uint64_t bytes) { return memory_.Resize(memory_.bytes() + bytes); }
  // Frees the request's tensors, and reserves only `kept_bytes` for what the steps have made.
  Status DropInputs(uint64_t kept_bytes);

  // Says that nobody waits for the reply any more. It still comes, but not from within this. Any
  // thread may call it at any time.
  void Cancel();
  // Gives false if the call is already cancelled.
  bool OnCancel(std::function<void()> stop);
  bool cancelled() const { return cancelled_; }
  // Its message is so short that it needs no allocation.
  static Status Cancelled() { return {StatusCode::kUnavailable, "cancelled"}; }

 private:
  Status Join();
  // Tries with room for one of the workers' limits, and passes a larger body on to the next.
  Status Unpack(size_t limit_index);
  Status Decode();
  // What the call holds until it ends.
  uint64_t BaseBytes() const;
  void End(std::optional<Error> error) noexcept;

  CallContext& context_;
  const Time arrived_ = std::chrono::steady_clock::now();
  Reservation memory_;
  std::unique_ptr<Exchange> exchange_;  // Null once the call has ended.
  std::string body_;
  Decoded decoded_;
  CallRecord record_;
  Duration waited_ = {};
  std::optional<Time> users_ended_;
  InferResponse response_;
  bool partly_failed_ = false;

  Mutex mutex_;
  std::atomic<bool> cancelled_ = false;
  std::function<void()> stop_ ABSL_GUARDED_BY(mutex_);
};

// What a transport keeps of a call, in order to cancel it. It may be empty, or outlive the call.
class CallHandle {
 public:
  CallHandle() = default;
  explicit CallHandle(std::weak_ptr<Call> call) : call_(std::move(call)) {}

  bool is_open() const { return !call_.expired(); }
  void Cancel() const {
    if (const std::shared_ptr<Call> call = call_.lock()) call->Cancel();
  }

 private:
  std::weak_ptr<Call> call_;
};

}  // namespace reckv::serving
