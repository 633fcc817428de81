#include "serving/server/call.h"

#include <utility>

#include "base/bad_alloc.h"
#include "base/status.h"

namespace reckv::serving {

using Outcome = ServerMetrics::Outcome;

Call::Call(InferResponse response, std::string served, Deadline deadline, Reply reply,
           ServerMetrics& metrics)
    : response_(std::move(response)),
      served_(std::move(served)),
      deadline_(deadline),
      reply_(std::move(reply)),
      metrics_(metrics) {}

void Call::Rank(Engine& engine, std::vector<Request> requests, BadRequests bad_requests,
                Encode encode) {
  encode_ = std::move(encode);
  answers_.assign(requests.size(), Answer());
  open_ = requests.size() + 1;
  size_t submitted = 0;
  for (bool failed = false; submitted < requests.size() && !failed; ++submitted) {
    const Ticket ticket =
        engine.Submit(std::move(requests[submitted]), deadline_,
                      [self = shared_from_this(), submitted, bad_requests](Result<Answer> answer) {
                        self->Deliver(submitted, std::move(answer), bad_requests);
                      });
    const MutexLock lock(mutex_);
    tickets_.push_back(ticket);
    failed = !failure_.ok();
    if (failed) ticket.Cancel();
  }
  Release(requests.size() - submitted + 1);
}

void Call::Deliver(size_t index, Result<Answer> answer, BadRequests bad_requests) {
  if (answer.ok() || (answer.status().code() == StatusCode::kInvalidArgument &&
                      bad_requests == BadRequests::kFailAlone)) {
    answers_[index] = std::move(answer);
  } else {
    const Status failure = AtRequest(answer.status(), index, answers_.size());
    {
      const MutexLock lock(mutex_);
      if (failure_.ok()) failure_ = failure;
    }
    CancelTickets();
  }
  Release(1);
}

void Call::Release(size_t count) {
  if (open_.fetch_sub(count) != count) return;
  Status failure;
  {
    const MutexLock lock(mutex_);
    failure = failure_;
  }
  if (failure.code() == StatusCode::kResourceExhausted && answers_.size() > 1) {
    failure = ResourceExhausted("%s. A call's users also wait for each other, so split a large one",
                                failure.message());
  }
  if (!failure.ok()) return Fail(failure);
  Result<std::vector<Tensor>> outputs =
      CatchingBadAlloc([&]() -> Result<std::vector<Tensor>> { return encode_(answers_); });
  answers_ = {};
  outputs.ok() ? Finish(*std::move(outputs)) : Fail(outputs.status());
}

void Call::Finish(std::vector<Tensor> outputs) {
  metrics_.CountCall(served_, response_.version,
                     partly_failed_ ? Outcome::kFailed : Outcome::kAnswered,
                     std::chrono::steady_clock::now() - arrived_);
  response_.outputs = std::move(outputs);
  std::exchange(reply_, nullptr)(std::move(response_));
}

void Call::Fail(const Status& status) {
  const bool shed = status.code() == StatusCode::kResourceExhausted;
  metrics_.CountCall(served_, response_.version,
                     cancelled_ ? Outcome::kCancelled
                     : shed     ? Outcome::kShed
                                : Outcome::kFailed,
                     {});
  std::exchange(
      reply_, nullptr)(cancelled_ ? Error{Fault::kCancelled, status.message()} : Error::Of(status));
}

void Call::Cancel() {
  cancelled_ = true;
  CancelTickets();
}

void Call::CancelTickets() {
  const MutexLock lock(mutex_);
  for (const Ticket& ticket : std::exchange(tickets_, {})) ticket.Cancel();
}

}  // namespace reckv::serving
