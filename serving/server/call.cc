#include "serving/server/call.h"

#include <algorithm>
#include <utility>

#include "serving/server/inflate.h"

namespace reckv::serving {
namespace {

// Assigning an empty string would keep the buffer.
void Free(std::string& text) { std::string().swap(text); }

}  // namespace

Call::Call(CallContext& context, std::unique_ptr<Exchange> exchange, Reservation memory)
    : context_(context), memory_(std::move(memory)), exchange_(std::move(exchange)) {
  context_.open.Add();
}

void Call::Read(Decoded decoded) {
  constexpr size_t kCopiesPerParse = 8;
  decoded_ = std::move(decoded);
  Then(exchange_->body_bytes() / kCopiesPerParse, [this] { return Join(); });
}

void Call::Peek() {
  if (exchange_->body_bytes() <= Workers::kLimits.front())
    static_cast<void>(exchange_->Decode(exchange_->TakeBody()));
}

Status Call::Join() {
  const size_t bytes = exchange_->body_bytes();
  if (memory_.bytes() < bytes) RECKV_RETURN_IF_ERROR(memory_.ResizeForUpload(bytes, bytes));
  RECKV_RETURN_IF_ERROR(Grow(bytes));
  body_ = exchange_->TakeBody();
  memory_.ShrinkTo(bytes);
  Then(bytes, [this] { return exchange_->IsCompressed(body_) ? Unpack(0) : Decode(); });
  return {};
}

Status Call::Unpack(size_t limit_index) {
  const auto room_of = [most = context_.max_body_bytes](size_t index) {
    return index < Workers::kLimits.size() ? std::min(Workers::kLimits[index], most) : most;
  };
  const size_t room = room_of(limit_index);
  RECKV_RETURN_IF_ERROR(memory_.Resize(body_.size() + room));
  RECKV_ASSIGN_OR_RETURN(std::optional<std::string> plain, Inflate(body_, room));
  if (plain) {
    body_ = *std::exchange(plain, std::nullopt);
    return Decode();
  }
  if (room == context_.max_body_bytes)
    return InvalidArgument("the body unpacks to over %d bytes (--max-body-mb); split it", room);
  memory_.ShrinkTo(body_.size());
  Then(room_of(limit_index + 1), [this, limit_index] { return Unpack(limit_index + 1); });
  return {};
}

Status Call::Decode() {
  RECKV_RETURN_IF_ERROR(memory_.Resize(body_.size() + exchange_->DecodingBytes(body_)));
  const Status status = exchange_->Decode(body_);
  Free(body_);
  if (status.ok()) RECKV_RETURN_IF_ERROR(memory_.Resize(BaseBytes() + request().HeldBytes()));
  return decoded_(*this, status);
}

uint64_t Call::BaseBytes() const {
  // The id is in the request, the response and the reply.
  return 4 * kKiB + 3 * exchange_->request.id.size() +
         record_.users.size() * sizeof(CallRecord::User);
}

void Call::SetModels(std::span<const ModelLease> served) {
  record_.models.clear();
  for (const ModelLease& one : served)
    record_.models.push_back({one->info.name, one->info.version});
}

std::span<CallRecord::User> Call::BeginUsers(std::span<const ModelLease> models) {
  record_.users.reserve(models.size());
  for (const ModelLease& one : models) {
    const auto found = std::ranges::find_if(record_.models, [&](const CallRecord::Version& known) {
      return known.model == one->info.name && known.version == one->info.version;
    });
    record_.users.push_back({static_cast<size_t>(found - record_.models.begin())});
  }
  return record_.users;
}

Status Call::DropInputs(uint64_t kept_bytes) {
  request().inputs.clear();
  request().parameters.clear();
  return memory_.Resize(BaseBytes() + kept_bytes);
}

Status Call::Finish(std::vector<Tensor> outputs) {
  response_.model = request().model;
  if (record_.models.size() == 1) response_.version = record_.models.front().version;
  response_.id = request().id;
  response_.outputs = std::move(outputs);
  uint64_t output_bytes = 0;
  for (const Tensor& output : response_.outputs) output_bytes += output.bytes.size();
  const uint64_t reply_bytes = exchange_->EncodingBytes(response_);
  RECKV_RETURN_IF_ERROR(DropInputs(output_bytes + reply_bytes));
  Then(reply_bytes, [this]() -> Status {
    RECKV_RETURN_IF_ERROR(exchange_->Encode(std::move(response_)));
    End(std::nullopt);
    return {};
  });
  return {};
}

void Call::Fail(const Status& status) noexcept { Fail(Error::Of(status, memory_.too_large())); }

void Call::Fail(Error error) noexcept {
  if (!exchange_) return;
  if (cancelled_) error.fault = Fault::kCancelled;
  Free(body_);
  request().inputs.clear();
  response_.outputs.clear();
  End(std::move(error));
}

void Call::End(std::optional<Error> error) noexcept {
  record_.outcome = !error ? (partly_failed_ ? Outcome::kFailed : Outcome::kAnswered)
                    : error->fault == Fault::kCancelled ? Outcome::kCancelled
                    : error->fault == Fault::kShed      ? Outcome::kShed
                                                        : Outcome::kFailed;
  const Time now = std::chrono::steady_clock::now();
  record_.total = now - arrived_;
  record_.waited = waited_;
  record_.encoding = now - users_ended_.value_or(now);
  context_.metrics.CountCall(record_);
  context_.slow_log.Add(request(), record_, error);
  std::exchange(exchange_, nullptr)->End(std::move(error), std::move(memory_));
  context_.open.Remove();
}

void Call::Cancel() {
  std::function<void()> stop;
  {
    const MutexLock lock(mutex_);
    cancelled_ = true;
    stop.swap(stop_);
  }
  if (stop) stop();
}

bool Call::OnCancel(std::function<void()> stop) {
  const MutexLock lock(mutex_);
  stop_ = std::move(stop);
  return !cancelled_;
}

}  // namespace reckv::serving
