#include "serving/server/grpc/health_watches.h"

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "serving/server/grpc/queries.h"

namespace reckv::serving {
namespace {

// A watch keeps its request. No model's name is longer than that of a folder.
constexpr size_t kMaxWatchBytes = 512;

grpc::Status WatchClosed() {
  return {grpc::UNAVAILABLE, "the server is shutting down; try another one"};
}

// Nothing if the request is malformed.
std::optional<std::string> AskHealth(Service& service, const std::string& request) {
  std::variant<std::string, Error> answer =
      GrpcQuery::Find(kHealthWatch)->Ask(service, {request.size(), [&] { return request; }});
  if (std::holds_alternative<Error>(answer)) return std::nullopt;
  return std::get<std::string>(std::move(answer));
}

}  // namespace

// gRPC never runs a reaction within the call that starts an operation, so those hold the lock.
class HealthWatches::Watch final : public grpc::ServerGenericBidiReactor {
 public:
  explicit Watch(HealthWatches& owner) : owner_(owner) { StartRead(&received_); }

  // Nothing until it has arrived.
  const std::optional<std::string>& request() const { return request_; }

  void Tell(const std::optional<std::string>& answer) {
    if (!answer) return End({grpc::INVALID_ARGUMENT, "send one HealthCheckRequest, with a name"});
    if (!status_) latest_ = *answer;
    Advance();
  }

  void End(grpc::Status status) {
    if (!status_) status_ = std::move(status);
    Advance();
  }

 private:
  void Advance() {
    if (writing_ || finished_) return;
    if (latest_ != sent_) {
      sent_ = latest_;
      const grpc::Slice slice(sent_);
      grpc::ByteBuffer(&slice, 1).Swap(&response_);
      writing_ = true;
      StartWrite(&response_);
    } else if (status_) {
      finished_ = true;
      Finish(*std::move(status_));
    }
  }

  void OnReadDone(bool ok) override {
    const MutexLock lock(owner_.mutex_);
    try {
      grpc::Slice bytes;
      if (ok && received_.Length() <= kMaxWatchBytes && received_.DumpToSingleSlice(&bytes).ok())
        request_.emplace(bytes.begin(), bytes.end());
      received_.Clear();
      Tell(request_ ? AskHealth(owner_.service_, *request_) : std::nullopt);
    } catch (const std::bad_alloc&) {
      End({grpc::RESOURCE_EXHAUSTED, "out of memory"});
    }
  }
  void OnWriteDone(bool ok) override {
    const MutexLock lock(owner_.mutex_);
    writing_ = false;
    ok ? Advance() : End(grpc::Status::CANCELLED);
  }
  void OnCancel() override {
    const MutexLock lock(owner_.mutex_);
    End(grpc::Status::CANCELLED);
  }
  void OnDone() override {
    const std::unique_ptr<Watch> self(this);
    const MutexLock lock(owner_.mutex_);
    owner_.open_.erase(this);
  }

  HealthWatches& owner_;
  grpc::ByteBuffer received_;
  grpc::ByteBuffer response_;
  std::optional<std::string> request_;
  std::string latest_;
  std::string sent_;
  std::optional<grpc::Status> status_;  // The call ends with this once `latest_` is sent.
  bool writing_ = false;
  bool finished_ = false;
};

grpc::ServerGenericBidiReactor* HealthWatches::Start() {
  auto watch = std::make_unique<Watch>(*this);
  const MutexLock lock(mutex_);
  open_.insert(watch.get());
  if (closed_) watch->End(WatchClosed());
  return watch.release();
}

void HealthWatches::SendChanges() {
  const MutexLock lock(mutex_);
  // A thousand clients watch the same few names.
  std::map<std::string, std::optional<std::string>> answers;
  for (Watch* const watch : open_) {
    if (!watch->request()) continue;
    const auto [answer, is_new] = answers.try_emplace(*watch->request());
    if (is_new) answer->second = AskHealth(service_, answer->first);
    watch->Tell(answer->second);
  }
}

void HealthWatches::Close() {
  SendChanges();
  const MutexLock lock(mutex_);
  closed_ = true;
  for (Watch* const watch : open_) watch->End(WatchClosed());
}

}  // namespace reckv::serving
