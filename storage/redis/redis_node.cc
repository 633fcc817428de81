#include "storage/redis/redis_node.h"

#include <poll.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr Duration kTick = milliseconds(200);

// A failed greeting costs no request anything, so it is soon tried again. A node that greets well
// and then fails does cost one, so its backoffs grow long, until it has once served for kSteady.
// No request waits for a seed, so its backoffs stay short.
constexpr Duration kFirstBackoff = milliseconds(250);
constexpr Duration kLongestGreetingBackoff = seconds(1);
constexpr Duration kLongestBackoff = seconds(30);
constexpr Duration kSteady = seconds(30);
constexpr Duration kBackoffWhenFull = seconds(1);

}  // namespace

RedisNode::RedisNode(Endpoint endpoint, Use use, const RedisAccess& access, Duration timeout,
                     Listener& listener)
    : endpoint_(std::move(endpoint)),
      use_(use),
      access_(access),
      timeout_(timeout),
      listener_(listener) {}

Status RedisNode::Start() {
  RECKV_ASSIGN_OR_RETURN(doorbell_, Doorbell::Create());
  try {
    thread_ = std::thread([this] { Run(); });
  } catch (const std::system_error& error) {
    return Unavailable(
        "cannot start a thread for the remote tier: %s; raise the limit on processes",
        error.what());
  }
  return {};
}

void RedisNode::Stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  doorbell_->Ring();
  thread_.join();
  GoDown(Unavailable("it is no longer in use"));
}

Status RedisNode::failure() const {
  MutexLock lock(mutex_);
  return failure_;
}

void RedisNode::Send(std::vector<RedisCommand> commands) {
  {
    MutexLock lock(mutex_);
    if (state_ != State::kDown) {
      if (inbox_.empty()) doorbell_->Ring();
      std::ranges::move(commands, std::back_inserter(inbox_));
      return;
    }
  }
  for (const RedisCommand& command : commands) command.done({});
}

void RedisNode::ReportTimeout() {
  if (state_ == State::kUp && !too_slow_.exchange(true)) doorbell_->Ring();
}

void RedisNode::RetryNow() {
  MutexLock lock(mutex_);
  if (state_ != State::kDown || stopping_) return;
  state_ = State::kNew;
  doorbell_->Ring();
}

void RedisNode::GoDown(Status failure) {
  std::vector<RedisCommand> unsent;
  {
    MutexLock lock(mutex_);
    state_ = State::kDown;
    failure_ = std::move(failure);
    unsent.swap(inbox_);
  }
  for (const RedisCommand& command : unsent) command.done({});
}

void RedisNode::Run() {
  pthread_setname_np(pthread_self(), "reckv-remote");
  // OpenSSL writes without MSG_NOSIGNAL. That signal goes to the thread that wrote.
  sigset_t broken_pipe;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);

  Duration backoff_after_service = kFirstBackoff;
  Duration backoff = kFirstBackoff;
  for (State before = State::kNew; !stopping_; before = State::kDown) {
    Channels channels(is_seed() ? 1 : kChannels);
    Status status = Greet(channels);
    backoff = std::min(2 * backoff, kLongestGreetingBackoff);
    if (status.ok()) {
      too_slow_ = false;
      {
        MutexLock lock(mutex_);
        state_ = State::kUp;
      }
      listener_.Changed(*this, std::exchange(before, State::kUp), /*new_failure=*/false);
      const Time start = RedisClock::now();
      status = Serve(channels);
      if (is_seed() || RedisClock::now() - start > kSteady) backoff_after_service = kFirstBackoff;
      backoff = std::exchange(backoff_after_service,
                              std::min(2 * backoff_after_service, kLongestBackoff));
    }
    const bool new_failure = status.message() != failure().message();
    GoDown(std::move(status));
    if (!stopping_) listener_.Changed(*this, before, new_failure);
    for (RedisChannel& channel : channels) channel.Close();

    for (const Time end = RedisClock::now() + backoff; !stopping_ && state_ == State::kDown;) {
      const Duration left = end - RedisClock::now();
      if (left <= Duration::zero()) break;
      doorbell_->Wait(left);
    }
  }
}

Status RedisNode::Greet(Channels& channels) {
  run_id_.reset();
  for (size_t i = 0; i < channels.size(); ++i) {
    RECKV_RETURN_IF_ERROR(channels[i].Open({
        .endpoint = endpoint_,
        .access = &access_,
        .timeout = timeout_,
        // A sweep should not make every value look recently used.
        .no_touch = i == kSweepChannel,
        .deliver = std::bind_front(&RedisNode::Deliver, this),
        .admit = std::bind_front(&RedisNode::Admit, this),
    }));
  }
  while (!std::ranges::all_of(channels, &RedisChannel::greeted)) {
    RECKV_RETURN_IF_ERROR(Exchange(channels));
  }
  return {};
}

// Going down moves every channel to the new server, and has its values written again.
Status RedisNode::Admit(const RedisIdentity& server, bool after_loss) {
  in_cluster_mode_ = server.mode == RedisIdentity::Mode::kCluster;
  if (is_seed()) return {};
  if (run_id_ && *run_id_ != server.run_id) {
    return Unavailable("%s",
                       state_ == State::kUp
                           ? "it has restarted, or its address now leads to another server"
                           : "its address leads to several servers; give each primary its own");
  }
  run_id_ = server.run_id;
  if (after_loss && server.run_id.empty()) listener_.MayHaveRestarted();
  return {};
}

Status RedisNode::Serve(Channels& channels) {
  std::vector<RedisCommand> commands;
  for (Time next_tick; !too_slow_; commands.clear()) {
    if (const Time now = RedisClock::now(); now >= next_tick) {
      next_tick = now + kTick;
      listener_.Tick(*this);
    }
    {
      MutexLock lock(mutex_);
      commands.swap(inbox_);
    }
    for (RedisCommand& command : commands) {
      RedisChannel& channel = channels[command.channel];
      channel.Add(std::move(command));
    }
    RECKV_RETURN_IF_ERROR(Exchange(channels));
  }
  return Unavailable("it kept a request waiting for all of load_timeout_ms");
}

// Sleeps until a socket or the doorbell is ready, then moves what it can.
Status RedisNode::Exchange(Channels& channels) {
  std::array<pollfd, kChannels + 1> watched{};
  Duration sleep = kTick;
  for (size_t i = 0; i < channels.size(); ++i) {
    RECKV_RETURN_IF_ERROR(channels[i].Prepare());
    watched[i] = channels[i].watched();
    sleep = std::min(sleep, channels[i].sleep_limit());
  }
  pollfd& doorbell = watched[channels.size()];
  doorbell = {.fd = doorbell_->fd(), .events = POLLIN};
  const int ready =
      poll(watched.data(), channels.size() + 1, std::chrono::ceil<milliseconds>(sleep).count());
  if (stopping_) return Unavailable("the cache is closing");
  if (ready < 0) return {};
  if (doorbell.revents != 0) doorbell_->Wait({});
  for (size_t i = 0; i < channels.size(); ++i) {
    RECKV_RETURN_IF_ERROR(channels[i].Move(watched[i].revents));
  }
  return {};
}

void RedisNode::Deliver(RedisCommand command, RedisAnswer answer) {
  if (absl::StartsWith(answer.error(), "OOM")) full_until_ = RedisClock::now() + kBackoffWhenFull;
  if (command.slot && listener_.Redirect(*this, command, answer.error())) return;
  command.done(std::move(answer));
}

}  // namespace reckv
