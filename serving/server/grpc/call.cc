#include "serving/server/grpc/call.h"

#include <deque>
#include <optional>
#include <thread>

#include "serving/server/grpc/methods.h"
#include "serving/server/grpc/queries.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

// A stream is read ahead of its answers by so many messages.
constexpr size_t kOpenOnAStream = 256;

grpc::StatusCode CodeOf(Fault fault) {
  switch (fault) {
    case Fault::kBadRequest:
    case Fault::kTooLarge:  // Clients retry RESOURCE_EXHAUSTED.
      return grpc::INVALID_ARGUMENT;
    case Fault::kNotFound:
      return grpc::NOT_FOUND;
    case Fault::kWrongMethod:
      return grpc::UNIMPLEMENTED;
    case Fault::kTimedOut:
      return grpc::DEADLINE_EXCEEDED;
    case Fault::kShed:
      return grpc::RESOURCE_EXHAUSTED;
    case Fault::kCancelled:
      return grpc::CANCELLED;
    case Fault::kUnavailable:
      break;
  }
  return grpc::UNAVAILABLE;
}

// Moves the bytes out of `buffer`.
GrpcMessage TakeMessage(grpc::ByteBuffer& buffer) {
  const auto held = std::make_shared<grpc::ByteBuffer>();
  held->Swap(&buffer);
  return {held->Length(), [held] {
            std::vector<grpc::Slice> slices;
            held->Dump(&slices);
            std::string bytes;
            bytes.reserve(held->Length());
            held->Clear();
            for (const grpc::Slice& slice : slices)
              bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
            return bytes;
          }};
}

// It makes no copy, which gRPC would abort for if it had no memory.
grpc::Slice SliceOf(std::string bytes) {
  auto held = std::make_unique<std::string>(std::move(bytes));
  grpc::Slice slice(
      held->data(), held->size(), [](void* text) { delete static_cast<std::string*>(text); },
      held.get());
  std::ignore = held.release();
  return slice;
}

}  // namespace

// Reads one message, or those of a stream, and writes their answers in the same order. gRPC deletes
// it some time after Finish, so that comes only when no read, write or answer is outstanding.
class GrpcCall final : public grpc::ServerGenericBidiReactor {
 public:
  GrpcCall(GrpcCalls& calls, grpc::GenericCallbackServerContext& context)
      : calls_(calls), context_(context), streams_(IsGrpcStream(context.method())) {
    Update([&] {
      if (!IsGrpcMethod(context.method())) {
        End(Fault::kWrongMethod,
            "the server lacks this method; docs/serve.md lists those that it has");
      } else if (calls.spare_ && !IsGrpcProbe(context.method())) {
        End(Fault::kUnavailable, kTooManyConnections);
      }
    });
  }

  // For whoever has taken it from the readers.
  void GiveUpReading(Fault fault, const char* message) {
    Update([&] {
      End(fault, message);
      mutex_.AssumeHeld();
      reading_ = false;
    });
  }

  void TryCancel() { context_.TryCancel(); }

 private:
  // A message that has been read, and whose answer has not been written.
  struct Pending {
    CallHandle call;
    bool ended = false;
    std::optional<grpc::Slice> answer;  // Without one, no later answer is written either.
    Reservation memory;
  };

  // Makes a change under the lock, and then starts whatever can start.
  void Update(absl::FunctionRef<void()> change) {
    grpc::Status status;
    bool with_answer = false;
    {
      const MutexLock lock(mutex_);
      change();
      const Time until = std::chrono::steady_clock::now() + calls_.client_timeout_;
      while (!writing_ && !open_.empty() && open_.front().ended) {
        Pending next = std::move(open_.front());
        open_.pop_front();
        broken_ |= !next.answer;
        if (broken_) continue;
        grpc::ByteBuffer(&*next.answer, 1).Swap(&response_);
        response_memory_ = std::move(next.memory);
        calls_.writers_.Add(write_wait_, until);
        writing_ = streams_;
        if (streams_) StartWrite(&response_);
      }
      // A stream stays on the list between two writes, or a stop might find no writer to wait for.
      if (streams_ && !writing_) calls_.writers_.Take(write_wait_);
      if (!reading_ && !status_ && open_.size() < kOpenOnAStream) {
        reading_ = true;
        calls_.readers_.Add(read_wait_, streams_ ? Time::max() : until);
        StartRead(&request_);
      }
      if (reading_ || writing_ || !open_.empty() || std::exchange(finished_, true)) return;
      status = std::move(*status_);
      with_answer = !streams_ && response_.Valid();
    }
    with_answer ? StartWriteAndFinish(&response_, {}, std::move(status))
                : Finish(std::move(status));
  }

  // Within an Update. It reads no more, and ends once the open messages have.
  void End(Fault fault, const char* message) {
    mutex_.AssumeHeld();
    calls_.service_.metrics().CountError("grpc", fault);
    if (calls_.readers_.Take(read_wait_)) reading_ = false;
    try {
      status_.emplace(CodeOf(fault), message);
    } catch (const std::bad_alloc&) {
      status_.emplace(CodeOf(fault), "");
    }
  }

  void OnReadDone(bool ok) override {
    if (!calls_.readers_.Take(read_wait_)) return;
    if (!ok && !streams_)
      return GiveUpReading(Fault::kBadRequest,
                           "no message arrived; send one, within --max-body-mb");
    Pending* pending = nullptr;
    CallHandle call;
    try {
      if (ok) {
        pending = AddPending();
        call = Serve(*pending);
      }
    } catch (const std::bad_alloc&) {
      if (pending == nullptr) return GiveUpReading(Fault::kShed, "out of memory");
      Answer(*pending, Error::Of(OutOfMemory()), {});
    }
    Update([&] {
      mutex_.AssumeHeld();
      // It is the last one, unless it has already been answered and written.
      if (ok && !open_.empty()) open_.back().call = call;
      if (broken_) call.Cancel();
      if (!status_ && !(ok && streams_)) status_ = grpc::Status::OK;
      reading_ = false;
    });
  }

  Pending* AddPending() {
    const MutexLock lock(mutex_);
    return &open_.emplace_back();
  }

  CallHandle Serve(Pending& pending) {
    const std::chrono::duration<double> left =
        context_.deadline() - std::chrono::system_clock::now();
    const Deadline deadline = context_.deadline() == std::chrono::system_clock::time_point::max()
                                  ? kNoDeadline
                                  : std::chrono::steady_clock::now() + FromSeconds(left.count());
    return CallGrpcMethod(
        calls_.service_, context_.method(), TakeMessage(request_), deadline,
        [this, &pending](std::variant<std::string, Error> outcome, Reservation memory) {
          Answer(pending, std::move(outcome), std::move(memory));
        });
  }

  // A stream's errors are in its messages. It gets an Error only if there is no memory for one.
  void Answer(Pending& pending, std::variant<std::string, Error> outcome,
              Reservation memory) noexcept {
    Update([&] {
      pending.ended = true;
      if (const Error* const error = std::get_if<Error>(&outcome))
        return End(error->fault, error->message.c_str());
      try {
        pending.answer = SliceOf(std::get<std::string>(std::move(outcome)));
        pending.memory = std::move(memory);
      } catch (const std::bad_alloc&) {
        End(Fault::kShed, "out of memory");
      }
    });
  }

  // Within an Update.
  void Abandon() {
    mutex_.AssumeHeld();
    broken_ = true;
    status_ = grpc::Status::CANCELLED;
    for (const Pending& pending : open_) pending.call.Cancel();
  }

  void OnWriteDone(bool ok) override {
    Update([&] {
      if (!ok) Abandon();
      mutex_.AssumeHeld();
      response_.Clear();
      response_memory_.ShrinkTo(0);
      writing_ = false;
    });
  }
  void OnCancel() override {
    Update([&] { Abandon(); });
  }
  void OnDone() override {
    calls_.writers_.Take(write_wait_);
    delete this;
  }

  GrpcCalls& calls_;
  grpc::GenericCallbackServerContext& context_;
  const bool streams_;
  grpc::ByteBuffer request_;
  Reservation response_memory_;
  grpc::ByteBuffer response_;
  WaitingCalls::Entry read_wait_{this};
  WaitingCalls::Entry write_wait_{this};

  Mutex mutex_;
  std::deque<Pending> open_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> status_ ABSL_GUARDED_BY(mutex_);  // Nothing more is read once set.
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

grpc::ServerGenericBidiReactor* GrpcCalls::CreateReactor(
    grpc::GenericCallbackServerContext* context) {
  if (!spare_ && context->method() == kHealthWatch) return watches_.Start();
  return new GrpcCall(*this, *context);
}

void GrpcCalls::EndOverdueReads(Time now, Fault fault, const char* message) {
  // A call takes the list's lock while it holds its own, so it gives up outside the list's lock.
  GrpcCall* overdue = nullptr;
  while (readers_.TakeOneOverdue(now, [&](GrpcCall* call) { overdue = call; }))
    overdue->GiveUpReading(fault, message);
}

void GrpcCalls::CancelOverdueWrites(Time now) {
  // The list's lock keeps a call from being deleted meanwhile.
  while (writers_.TakeOneOverdue(now, [](GrpcCall* call) { call->TryCancel(); }))
    service_.metrics().CountError("grpc", Fault::kTimedOut);
}

void GrpcCalls::AwaitWrites() {
  const Time until = std::chrono::steady_clock::now() + client_timeout_;
  while (!writers_.empty() && std::chrono::steady_clock::now() < until)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

}  // namespace reckv::serving
