// RemoteStore on Redis or Valkey. Each block is one string, and so is the mark.
#include <bit>
#include <future>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "storage/redis/redis_cluster.h"
#include "storage/redis/redis_sweep.h"
#include "storage/remote_store.h"

namespace reckv {
namespace {

// The version of the keys and of the values, which are block images. Machines that run different
// releases share a store, so another format needs another number, and sweeps must cover both.
constexpr int kFormatVersion = 1;

uint64_t NamespaceHash(const RemoteSetup& setup) {
  return Hash64(std::as_bytes(std::span(setup.cache_namespace)), 0);
}

class RedisStore final : public MarkedStore {
 public:
  RedisStore(const RemoteSetup& setup, const std::vector<Endpoint>& seeds, RedisAccess access)
      : prefix_(Formatted("reckv:%d:%016x:", kFormatVersion, NamespaceHash(setup))),
        mark_name_(Formatted("reckv:forget:%016x", NamespaceHash(setup))),
        expiry_(setup.expiry),
        doorbell_(setup.doorbell),
        cluster_(seeds, std::move(access), setup.timeout) {}

  Status Connect() { return cluster_.Connect(); }

  void Submit(std::span<const RemoteRequest> requests) override {
    std::vector<RedisCommand> commands;
    commands.reserve(requests.size());
    for (const RemoteRequest& request : requests) {
      const std::string name = NameOf(request.key);
      RedisCommand& command = commands.emplace_back(CommandFor(request, name));
      command.channel = static_cast<size_t>(request.queue);
      command.slot = RedisCluster::SlotOf(name);
    }
    cluster_.Send(std::move(commands));
  }

  void Reap(std::vector<RemoteCompletion>& completions) override {
    MutexLock lock(mutex_);
    completions.insert(completions.end(), completions_.begin(), completions_.end());
    completions_.clear();
  }

  bool Reaches(const BlockKey& key) const override {
    const RedisCluster::NodePtr node = NodeOf(key);
    return node && node->state() == RedisNode::State::kUp;
  }
  bool Accepts(const BlockKey& key) const override {
    const RedisCluster::NodePtr node = NodeOf(key);
    return node && node->state() == RedisNode::State::kUp && !node->full();
  }
  void ReportTimeout(const BlockKey& key) override {
    if (const RedisCluster::NodePtr node = NodeOf(key)) node->ReportTimeout();
  }
  size_t nodes_down() const override { return cluster_.nodes_down(); }
  uint64_t outages() const override { return cluster_.outages(); }

  Status EraseIf(size_t head_bytes, const HeadTest& matches) override {
    MutexLock one_at_a_time(sweep_mutex_);
    return SweepRedis(cluster_, {absl::StrCat("reckv:", kFormatVersion, ":"), head_bytes, matches});
  }

  Result<std::string> ReadMark() override {
    // A node that has been down for long would otherwise be tried only now and then.
    if (nodes_down() > 0) RECKV_RETURN_IF_ERROR(cluster_.RefreshTopology().status());
    const RedisAnswer answer = CallOnMark({"GETRANGE", mark_name_, "0", "255"});
    if (answer.Is(REDIS_REPLY_STRING)) return std::string(TextOf(*answer.reply));
    // Waiting would not mend either.
    if (absl::StartsWith(answer.error(), "NOPERM") || absl::StartsWith(answer.error(), "WRONGTYPE"))
      return std::string();
    return MarkFailure(answer);
  }

  Status WriteMark(const std::string& mark) override {
    const RedisAnswer answer =
        mark.empty() ? CallOnMark({"UNLINK", mark_name_}) : CallOnMark({"SET", mark_name_, mark});
    return answer.reply && !answer.Is(REDIS_REPLY_ERROR) ? Status() : MarkFailure(answer);
  }

 private:
  RedisAnswer CallOnMark(RedisCommand::Words words) {
    const auto promise = std::make_shared<std::promise<RedisAnswer>>();
    std::future<RedisAnswer> answered = promise->get_future();
    std::vector<RedisCommand> commands;
    RedisCommand& command = commands.emplace_back(
        words, [promise](RedisAnswer answer) { promise->set_value(std::move(answer)); });
    command.channel = static_cast<size_t>(RemoteRequest::Queue::kBackground);
    command.slot = RedisCluster::SlotOf(mark_name_);
    cluster_.Send(std::move(commands));
    return answered.get();
  }

  Status MarkFailure(const RedisAnswer& answer) const {
    return Unavailable(
        "the remote node with the key %s %s", mark_name_,
        answer.reply ? "answered " + Quote(std::string(answer.error())) : "is out of service");
  }

  std::string NameOf(const BlockKey& key) const {
    return absl::StrCat(prefix_, absl::Hex(key.high, absl::kZeroPad16),
                        absl::Hex(key.low, absl::kZeroPad16));
  }
  RedisCluster::NodePtr NodeOf(const BlockKey& key) const {
    return cluster_.NodeOf(RedisCluster::SlotOf(NameOf(key)));
  }

  RedisCommand CommandFor(const RemoteRequest& request, const std::string& name) {
    const auto done = [this, tag = request.tag](RedisAnswer answer) {
      Complete({tag, OutcomeOf(answer)});
    };
    if (request.op == RemoteRequest::Op::kErase) return {{"UNLINK", name}, done};
    if (request.op == RemoteRequest::Op::kWrite) {
      if (expiry_.count() == 0) return {{"SET", name}, done, request.bytes};
      return {{"SET", name}, done, request.bytes, {"EX", absl::StrCat(expiry_.count())}};
    }
    RedisCommand read({"GETRANGE", name, absl::StrCat(request.offset),
                       absl::StrCat(request.offset + request.bytes.size() - 1)},
                      done);
    read.into = request.bytes;
    return read;
  }

  RemoteOutcome OutcomeOf(const RedisAnswer& answer) {
    if (answer.landed) return RemoteOutcome::kDone;
    if (!answer.reply) return RemoteOutcome::kUnreachable;
    if (answer.Is(REDIS_REPLY_STATUS) || answer.Is(REDIS_REPLY_INTEGER))
      return RemoteOutcome::kDone;
    if (!answer.Is(REDIS_REPLY_ERROR)) {
      return answer.reply->len == 0 ? RemoteOutcome::kAbsent : RemoteOutcome::kDamaged;
    }
    if (absl::StartsWith(answer.error(), "WRONGTYPE")) return RemoteOutcome::kDamaged;
    // A full node refuses every write; log ever more rarely.
    if (const uint64_t refusals = ++refusals_; std::has_single_bit(refusals)) {
      LogWarning("the remote store has refused %d commands, the last with %s", refusals,
                 Quote(std::string(answer.error())));
    }
    return RemoteOutcome::kRefused;
  }

  void Complete(RemoteCompletion completion) {
    bool first = false;
    {
      MutexLock lock(mutex_);
      first = completions_.empty();
      completions_.push_back(completion);
    }
    if (first) doorbell_->Ring();
  }

  const std::string prefix_;
  const std::string mark_name_;  // The sweep of no release matches it.
  const std::chrono::seconds expiry_;
  const std::shared_ptr<Doorbell> doorbell_;
  std::atomic<uint64_t> refusals_ = 0;
  Mutex sweep_mutex_;
  Mutex mutex_;
  std::vector<RemoteCompletion> completions_ ABSL_GUARDED_BY(mutex_);
  RedisCluster cluster_;  // Last, so that its threads end first.
};

}  // namespace

Result<std::unique_ptr<MarkedStore>> OpenMarkedRedisStore(const RemoteSetup& setup) {
  RECKV_ASSIGN_OR_RETURN(RemoteUrl url, RemoteUrl::Parse(setup.url));
  RedisAccess access = {url.user, url.password};
  if (url.tls) {
    RECKV_ASSIGN_OR_RETURN(access.tls, TlsClient::Create(*url.tls, url.endpoints));
  }
  auto store = std::make_unique<RedisStore>(setup, url.endpoints, std::move(access));
  RECKV_RETURN_IF_ERROR(store->Connect());
  return {std::move(store)};
}

Result<std::unique_ptr<RemoteStore>> OpenRedisStore(const RemoteSetup& setup) {
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<RemoteStore> store, OpenMarkedRedisStore(setup));
  return store;
}

}  // namespace reckv
