#include "serving/server/grpc_call.h"

#include <deque>
#include <optional>

#include "serving/server/grpc_methods.h"

namespace reckv::serving {
namespace {

// A stream is read ahead of its answers by so many messages.
constexpr size_t kOpenOnAStream = 256;

grpc::StatusCode CodeOf(Fault fault) {
  switch (fault) {
    case Fault::kBadRequest:
      return grpc::INVALID_ARGUMENT;
    case Fault::kNotFound:
      return grpc::NOT_FOUND;
    case Fault::kWrongMethod:
      return grpc::UNIMPLEMENTED;
    case Fault::kTimedOut:
      return grpc::DEADLINE_EXCEEDED;
    case Fault::kTooLarge:
    case Fault::kShed:
      return grpc::RESOURCE_EXHAUSTED;
    case Fault::kCancelled:
      return grpc::CANCELLED;
    case Fault::kUnavailable:
      break;
  }
  return grpc::UNAVAILABLE;
}

}  // namespace

// Reads one message, or those of a stream, and writes their answers in the same order. gRPC deletes
// it some time after Finish, so that comes only when no read, write or answer is outstanding.
class GrpcCall final : public grpc::ServerGenericBidiReactor {
 public:
  GrpcCall(GrpcCalls& calls, grpc::GenericCallbackServerContext& context)
      : calls_(calls), context_(context), streams_(IsGrpcStream(context.method())) {
    Update([&] {
      if (IsGrpcMethod(context.method())) return;
      End({Fault::kWrongMethod,
           "the server lacks this method; docs/serve.md lists those that it has"});
    });
  }

  // For whoever has taken it from the readers.
  void GiveUpReading(const Error& error) {
    Update([&] {
      End(error);
      mutex_.AssumeHeld();
      reading_ = false;
    });
  }

  void TryCancel() { context_.TryCancel(); }

 private:
  struct Exchange {
    Cancel cancel;
    std::optional<std::string> answer;
  };

  // Makes a change under the lock, and then starts whatever can start.
  void Update(absl::FunctionRef<void()> change) {
    grpc::Status status;
    bool with_answer = false;
    {
      const MutexLock lock(mutex_);
      change();
      const Time until = std::chrono::steady_clock::now() + calls_.client_timeout_;
      while (!writing_ && !open_.empty() && open_.front().answer) {
        const grpc::Slice slice(open_.front().answer.value());
        open_.pop_front();
        if (broken_) continue;
        response_ = grpc::ByteBuffer(&slice, 1);
        calls_.writers_.Add(this, until);
        writing_ = streams_;
        if (streams_) StartWrite(&response_);
      }
      if (!reading_ && !status_ && open_.size() < kOpenOnAStream) {
        reading_ = true;
        calls_.readers_.Add(this, streams_ ? Time::max() : until);
        StartRead(&request_);
      }
      if (reading_ || writing_ || !open_.empty() || std::exchange(finished_, true)) return;
      status = status_.value();
      with_answer = !streams_ && response_.Valid();
    }
    with_answer ? StartWriteAndFinish(&response_, {}, status) : Finish(status);
  }

  // Within an Update.
  void End(const Error& error) {
    mutex_.AssumeHeld();
    calls_.service_.metrics().CountError("grpc", error.fault);
    status_.emplace(CodeOf(error.fault), error.message);
  }

  void OnReadDone(bool ok) override {
    if (!calls_.readers_.Take(this)) return;
    if (!ok && !streams_)
      return GiveUpReading(
          {Fault::kBadRequest, "no message arrived; send one, within --max-body-mb"});
    Cancel cancel;
    if (ok) cancel = Serve();
    Update([&] {
      mutex_.AssumeHeld();
      // It is the last one, unless it has already been answered and written.
      if (cancel && !open_.empty()) open_.back().cancel = cancel;
      if (cancel && broken_) cancel();
      if (!status_ && !(ok && streams_)) status_ = grpc::Status::OK;
      reading_ = false;
    });
  }

  Cancel Serve() {
    std::vector<grpc::Slice> slices;
    request_.Dump(&slices);
    std::string message;
    for (const grpc::Slice& slice : slices)
      message.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
    request_.Clear();

    const std::chrono::duration<double> left =
        context_.deadline() - std::chrono::system_clock::now();
    const Deadline deadline = context_.deadline() == std::chrono::system_clock::time_point::max()
                                  ? kNoDeadline
                                  : std::chrono::steady_clock::now() + FromSeconds(left.count());
    Exchange* exchange = nullptr;
    {
      const MutexLock lock(mutex_);
      exchange = &open_.emplace_back();
    }
    return CallGrpcMethod(calls_.service_, context_.method(), message, deadline,
                          [this, exchange](std::variant<std::string, Error> outcome) {
                            Update([&] { Answer(*exchange, std::move(outcome)); });
                          });
  }

  // Within an Update. A stream's errors are in its messages, so an Error ends a lone exchange.
  void Answer(Exchange& exchange, std::variant<std::string, Error> outcome) {
    mutex_.AssumeHeld();
    if (const Error* const error = std::get_if<Error>(&outcome)) {
      End(*error);
      open_.pop_front();
    } else {
      exchange.answer = std::get<std::string>(std::move(outcome));
    }
  }

  // Within an Update.
  void Abandon() {
    mutex_.AssumeHeld();
    broken_ = true;
    status_ = grpc::Status::CANCELLED;
    for (const Exchange& exchange : open_) {
      if (exchange.cancel) exchange.cancel();
    }
  }

  void OnWriteDone(bool ok) override {
    calls_.writers_.Take(this);
    Update([&] {
      if (!ok) Abandon();
      mutex_.AssumeHeld();
      writing_ = false;
    });
  }
  void OnCancel() override {
    Update([&] { Abandon(); });
  }
  void OnDone() override {
    calls_.writers_.Take(this);
    delete this;
  }

  GrpcCalls& calls_;
  grpc::GenericCallbackServerContext& context_;
  const bool streams_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;

  Mutex mutex_;
  std::deque<Exchange> open_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> status_ ABSL_GUARDED_BY(mutex_);  // Nothing more is read once set.
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

grpc::ServerGenericBidiReactor* GrpcCalls::CreateReactor(
    grpc::GenericCallbackServerContext* context) {
  return new GrpcCall(*this, *context);
}

void GrpcCalls::EndOverdueReads(Time now, const Error& error) {
  // A call takes the list's lock while it holds its own, so it gives up outside the list's lock.
  std::vector<GrpcCall*> overdue;
  readers_.TakeOverdue(now, [&](GrpcCall* call) { overdue.push_back(call); });
  for (GrpcCall* const call : overdue) call->GiveUpReading(error);
}

void GrpcCalls::CancelOverdueWrites(Time now) {
  // The list's lock keeps a call from being deleted meanwhile.
  writers_.TakeOverdue(now, [&](GrpcCall* call) {
    service_.metrics().CountError("grpc", Fault::kTimedOut);
    call->TryCancel();
  });
}

}  // namespace reckv::serving
