// A call's requests on their way through the engines.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "serving/server/call.h"

namespace reckv::serving {

// The work that a request takes to parse or to submit, besides that of its ids.
inline constexpr uint64_t kWorkBytesPerRequest = 256;

// Keeps only a window of the requests in the engine, so that a call of thousands neither fills the
// queue nor makes others wait for all of it. If one request is shed, so are the rest.
class Submission : public std::enable_shared_from_this<Submission> {
 public:
  enum class BadRequests : uint8_t { kFailTheCall, kFailAlone };

  struct Encoder {
    // Makes the outputs, once it has grown the call by their size. An answer is an error only if
    // it was a bad request, and those fail alone.
    std::function<Result<std::vector<Tensor>>(std::span<const Result<Answer>>)> encode;
    uint64_t held_bytes = 0;  // By `encode` itself.
    BadRequests bad_requests = BadRequests::kFailTheCall;
  };

  // Drops the call's inputs, reserves all that the requests will hold, and takes the call over
  // unless that fails. `models` has the version that answers each request.
  static Status Start(Call& call, std::vector<ModelLease> models, std::vector<Request> requests,
                      Encoder encoder);

 private:
  Submission(Call& call, std::vector<ModelLease> models, std::vector<Request> requests,
             std::span<CallRecord::User> records, Encoder encoder);

  // Fills the window once it is half empty, and passes the call on once it is empty for good. It
  // releases the lock.
  void Advance() noexcept ABSL_UNLOCK_FUNCTION(mutex_);
  // Submits the requests before `end`.
  void Submit(size_t end) noexcept;
  // `window_loads` is how long the window had waited for loads before this request got into it.
  void Deliver(size_t index, Duration window_loads, Result<Answer> answer) noexcept;
  // The first reason counts.
  void Stop(Status reason) noexcept;
  void Conclude() noexcept;
  Status Encode();

  const std::shared_ptr<Call> call_;
  const Deadline deadline_;
  const Duration decoding_;  // The engine counts it as time in the queue, which it is not.
  const size_t window_;
  Encoder encoder_;
  // Only the thread that submits uses these two.
  std::vector<ModelLease> models_;
  std::vector<Request> requests_;
  // Each element of these two is written by its own request's callback.
  std::vector<Result<Answer>> answers_;
  const std::span<CallRecord::User> records_;

  Mutex mutex_;
  size_t submitted_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t unanswered_ ABSL_GUARDED_BY(mutex_) = 0;
  Duration latest_loads_ ABSL_GUARDED_BY(mutex_) = {};  // Of the request that ended last.
  bool submitting_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Ticket> tickets_ ABSL_GUARDED_BY(mutex_);  // It has room for all.
  Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
