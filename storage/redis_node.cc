#include "storage/redis_node.h"

#include <poll.h>
#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using Duration = RedisNode::Clock::duration;

constexpr Duration kTick = milliseconds(200);
// Finds a hung node before a request does, and keeps idle connections from being closed.
constexpr Duration kHeartbeat = seconds(2);
constexpr Duration kMinGreetingTimeout = seconds(1);

// A failed greeting costs no request anything, so it is soon tried again. A node that greets well
// and then fails does cost one, so its rests grow long, until it has once served for kSteady.
constexpr Duration kFirstRest = milliseconds(250);
constexpr Duration kLongestGreetingRest = seconds(1);
constexpr Duration kLongestRest = seconds(30);
constexpr Duration kSteady = seconds(30);
constexpr Duration kRestWhenFull = seconds(1);

void Ignore(RedisAnswer /*answer*/) {}

// A server's complaint about AUTH may repeat the password, so it is never passed on.
Status CheckGreeting(absl::string_view error, bool to_auth) {
  if (error.empty()) return {};
  if (absl::StartsWith(error, "NOAUTH")) {
    return InvalidArgument("it wants a password; give it in remote_url, as redis://:password@host");
  }
  if (to_auth && !absl::StartsWith(error, "ERR max number") && !absl::StartsWith(error, "DENIED")) {
    return InvalidArgument("it refused the password; correct the one in remote_url");
  }
  return Unavailable("it answered %s", Quote({error.data(), error.size()}));
}

}  // namespace

RedisNode::RedisNode(Endpoint endpoint, const RemoteUrl& url, Clock::duration timeout,
                     Listener& listener)
    : endpoint_(std::move(endpoint)), url_(url), timeout_(timeout), listener_(listener) {}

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

void RedisNode::Send(RedisCommand command) {
  std::vector<RedisCommand> one;
  one.push_back(std::move(command));
  Send(std::move(one));
}

void RedisNode::Shun() {
  if (state_ == State::kUp && !shunned_.exchange(true)) doorbell_->Ring();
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
  Duration rest_after_service = kFirstRest;
  Duration rest = kFirstRest;
  for (State before = State::kNew; !stopping_; before = State::kDown) {
    Connections connections;
    Status status = Greet(connections);
    rest = std::min(2 * rest, kLongestGreetingRest);
    if (status.ok()) {
      shunned_ = false;
      {
        MutexLock lock(mutex_);
        state_ = State::kUp;
      }
      listener_.Changed(*this, std::exchange(before, State::kUp));
      const Clock::time_point start = Clock::now();
      status = Serve(connections);
      if (Clock::now() - start > kSteady) rest_after_service = kFirstRest;
      rest = std::exchange(rest_after_service, std::min(2 * rest_after_service, kLongestRest));
    }
    GoDown(std::move(status));
    if (!stopping_) listener_.Changed(*this, before);
    for (RedisConnection& connection : connections) connection.Close();

    for (const Clock::time_point end = Clock::now() + rest; !stopping_ && state_ == State::kDown;) {
      const Duration left = end - Clock::now();
      if (left <= Duration::zero()) break;
      doorbell_->Wait(left);
    }
  }
}

Status RedisNode::Greet(Connections& connections) {
  // Shared, because commands that are never answered end after this has returned.
  const auto verdict = std::make_shared<Status>();
  const auto check = [&](bool to_auth) {
    return [verdict, to_auth](RedisAnswer answer) {
      if (verdict->ok()) *verdict = CheckGreeting(answer.error(), to_auth);
    };
  };
  for (RedisConnection& connection : connections) {
    RECKV_RETURN_IF_ERROR(connection.Open(endpoint_, std::bind_front(&RedisNode::Deliver, this)));
    if (!url_.user.empty()) {
      connection.Add({{"AUTH", url_.user, url_.password}, check(true)});
    } else if (!url_.password.empty()) {
      connection.Add({{"AUTH", url_.password}, check(true)});
    }
    connection.Add({{"PING"}, check(false)});
  }
  // A sweep should not make every value look recently used. Servers before 7.2 refuse this.
  connections[kSweepChannel].Add({{"CLIENT", "NO-TOUCH", "ON"}, Ignore});

  while (!std::ranges::all_of(connections, &RedisConnection::idle)) {
    const Status exchanged = Exchange(connections, std::max(timeout_, kMinGreetingTimeout));
    RECKV_RETURN_IF_ERROR(*verdict);
    RECKV_RETURN_IF_ERROR(exchanged);
  }
  return {};
}

Status RedisNode::Serve(Connections& connections) {
  std::vector<RedisCommand> commands;
  for (Clock::time_point next_tick; !shunned_; commands.clear()) {
    if (const Clock::time_point now = Clock::now(); now >= next_tick) {
      next_tick = now + kTick;
      listener_.Tick(*this);
      for (RedisConnection& connection : connections) {
        if (connection.idle() && now - connection.quiet_since() > kHeartbeat) {
          connection.Add({{"PING"}, Ignore});
        }
      }
    }
    {
      MutexLock lock(mutex_);
      commands.swap(inbox_);
    }
    for (RedisCommand& command : commands) {
      RedisConnection& connection = connections[command.channel];
      if (command.asking) connection.Add({{"ASKING"}, Ignore});
      connection.Add(std::move(command));
    }
    RECKV_RETURN_IF_ERROR(Exchange(connections, timeout_));
  }
  return Unavailable("it kept a request waiting for all of load_timeout_ms");
}

// Sleeps until a socket or the doorbell is ready, then moves what it can.
Status RedisNode::Exchange(Connections& connections, Clock::duration timeout) {
  std::array<pollfd, kChannels + 1> watched{};
  Duration sleep = kTick;
  for (size_t i = 0; i < kChannels; ++i) {
    const RedisConnection& connection = connections[i];
    watched[i].fd = connection.fd();
    watched[i].events = connection.has_unsent() ? POLLIN | POLLOUT : POLLIN;
    if (!connection.idle()) {
      sleep = std::clamp(connection.quiet_since() + timeout - Clock::now(), Duration(), sleep);
    }
  }
  watched.back() = {.fd = doorbell_->fd(), .events = POLLIN};
  const int ready =
      poll(watched.data(), watched.size(), std::chrono::ceil<milliseconds>(sleep).count());
  if (stopping_) return Unavailable("the cache is closing");
  if (ready < 0) return {};
  if (watched.back().revents != 0) doorbell_->Wait({});

  for (size_t i = 0; i < kChannels; ++i) {
    RedisConnection& connection = connections[i];
    if ((watched[i].revents & ~POLLOUT) != 0) RECKV_RETURN_IF_ERROR(connection.Receive());
    if ((watched[i].revents & POLLOUT) != 0) RECKV_RETURN_IF_ERROR(connection.Send());
    // Only a socket with nothing to do is judged: it may be this process that was held up.
    if (watched[i].revents == 0 && !connection.idle() &&
        Clock::now() - connection.quiet_since() >= timeout) {
      return Unavailable("no answer in %d ms", timeout / milliseconds(1));
    }
  }
  return {};
}

void RedisNode::Deliver(RedisCommand command, RedisAnswer answer) {
  if (absl::StartsWith(answer.error(), "OOM")) full_until_ = Clock::now() + kRestWhenFull;
  if (command.slot && listener_.Redirect(*this, command, answer.error())) return;
  command.done(std::move(answer));
}

}  // namespace reckv
