#include "storage/redis/redis_channel.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/match.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

// Finds a hung server before a request does, and a demoted one although nothing is written to it.
constexpr auto kHeartbeat = std::chrono::seconds(2);
constexpr auto kMinGreetingTimeout = std::chrono::seconds(1);

// A peer that keeps closing, at once or at the same command, has failed.
constexpr int kMaxLossesInARow = 3;
constexpr auto kShortestIdleLife = std::chrono::milliseconds(100);

// A pause of this process uses up at most one part in so many of a timeout.
constexpr int kTurnsPerTimeout = 4;
constexpr Duration kLongestSleep = std::chrono::milliseconds(200);

void Ignore(RedisAnswer /*answer*/) {}

Status ServerIsReplica() {
  return Unavailable(
      "it is a replica; point remote_url at the primary, or at a name that follows the primary");
}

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

Status RedisChannel::Open(Setup setup) {
  setup_ = std::move(setup);
  return Connect();
}

void RedisChannel::Close() {
  for (RedisCommand& command : connection_.Close()) Deliver(std::move(command), {});
  for (RedisCommand& command : std::exchange(held_, {})) Deliver(std::move(command), {});
}

Status RedisChannel::Connect() {
  std::deque<RedisCommand> unanswered = connection_.Close();
  std::erase_if(unanswered, [](const RedisCommand& command) { return command.from_channel; });
  held_.insert(held_.begin(), std::move_iterator(unanswered.begin()),
               std::move_iterator(unanswered.end()));
  wants_new_connection_ = false;
  greeted_ = false;
  server_ = {};
  const RedisAccess& access = *setup_.access;
  RECKV_RETURN_IF_ERROR(connection_.Open(setup_.endpoint, access.tls ? &*access.tls : nullptr,
                                         std::bind_front(&RedisChannel::Deliver, this)));
  opened_at_ = heartbeat_at_ = RedisClock::now();

  const auto check = [this](bool to_auth) {
    return [this, to_auth](RedisAnswer answer) {
      if (refusal_.ok()) refusal_ = CheckGreeting(answer.error(), to_auth);
    };
  };
  if (!access.user.empty()) {
    Ask({{"AUTH", access.user, access.password}, nullptr}, check(true));
  } else if (!access.password.empty()) {
    Ask({{"AUTH", access.password}, nullptr}, check(true));
  }
  Ask({{"PING"}, nullptr}, check(false));
  for (RedisCommand& question : RedisIdentity::Questions()) {
    Ask(std::move(question), [this](RedisAnswer answer) { server_.Learn(answer); });
  }
  // Servers before 7.2 refuse this.
  if (setup_.no_touch) Ask({{"CLIENT", "NO-TOUCH", "ON"}, nullptr}, Ignore);
  return {};
}

Status RedisChannel::Reconnect(Status loss) {
  const bool was_idle = greeted_ && connection_.idle();
  if (was_idle && RedisClock::now() - opened_at_ > kShortestIdleLife) losses_in_a_row_ = 0;
  if (!ever_greeted_) return loss.message() == ClosedByPeer().message() ? WithTlsHint(loss) : loss;
  if (++losses_in_a_row_ > kMaxLossesInARow) return loss;
  after_loss_ = true;
  return Connect();
}

// When only one side speaks TLS, the server closes the connection or stays silent.
Status RedisChannel::WithTlsHint(const Status& failure) const {
  if (!setup_.endpoint.socket_path.empty()) return failure;
  return Unavailable("%s; check that the server %s", failure.message(),
                     setup_.access->tls
                         ? "takes TLS on this port, and gets any ssl_certfile that it needs"
                         : "does not want TLS, which is rediss://");
}

void RedisChannel::Ask(RedisCommand question, RedisCommand::Done done) {
  question.done = std::move(done);
  question.from_channel = true;
  connection_.Add(std::move(question));
}

void RedisChannel::Add(RedisCommand command) {
  wants_new_connection_ |= std::exchange(command.on_new_connection, false);
  if (!greeted_ || wants_new_connection_) {
    held_.push_back(std::move(command));
    return;
  }
  if (command.asking) Ask({{"ASKING"}, nullptr}, Ignore);
  connection_.Add(std::move(command));
}

void RedisChannel::Deliver(RedisCommand command, RedisAnswer answer) {
  const absl::string_view error = answer.error();
  if (refusal_.ok() &&
      (absl::StartsWith(error, "READONLY") || absl::StartsWith(error, "MASTERDOWN"))) {
    refusal_ = ServerIsReplica();
  }
  if (command.from_channel) {
    command.done(std::move(answer));
    return;
  }
  losses_in_a_row_ = 0;
  setup_.deliver(std::move(command), std::move(answer));
}

Status RedisChannel::Prepare() {
  if (wants_new_connection_) return Connect();
  if (const Time now = RedisClock::now(); greeted_ && now - heartbeat_at_ > kHeartbeat) {
    heartbeat_at_ = now;
    Ask(server_.RoleQuestion(), [this](RedisAnswer answer) { server_.Learn(answer); });
  }
  return {};
}

pollfd RedisChannel::watched() const {
  pollfd entry = {.fd = connection_.fd(), .events = POLLIN};
  if (connection_.wants_to_send()) entry.events = POLLIN | POLLOUT;
  return entry;
}

Duration RedisChannel::Timeout() const {
  return greeted_ ? setup_.timeout : std::max<Duration>(setup_.timeout, kMinGreetingTimeout);
}

Duration RedisChannel::LongestTurn() const {
  return std::min(Timeout() / kTurnsPerTimeout, kLongestSleep);
}

Duration RedisChannel::sleep_limit() const {
  if (connection_.holds_input()) return {};
  return connection_.idle() ? kLongestSleep : LongestTurn();
}

Status RedisChannel::Move(int ready_events) {
  Status moved;
  if (connection_.holds_input()) ready_events |= POLLIN;
  if ((ready_events & ~POLLOUT) != 0) moved = connection_.Receive();
  if ((ready_events & POLLOUT) != 0 && moved.ok()) moved = connection_.Send();
  // Later answers of a greeting may give a better reason than the first.
  if (greeted_ || connection_.idle() || !moved.ok()) RECKV_RETURN_IF_ERROR(Verdict());
  if (!moved.ok()) return connection_.lost() ? Reconnect(std::move(moved)) : moved;
  if (!connection_.idle()) return CountSilence(ready_events != 0);
  return greeted_ ? Status() : EndGreeting();
}

Status RedisChannel::Verdict() const {
  if (server_.mode == RedisIdentity::Mode::kSentinel) {
    return InvalidArgument(
        "it is a Sentinel, which holds no data; point remote_url at a name or a proxy that follows "
        "the primary");
  }
  RECKV_RETURN_IF_ERROR(refusal_);
  // A cluster's replica is of use: it gives the slot map, and redirects all else to its primary.
  const bool lone_replica = server_.role == RedisIdentity::Role::kReplica &&
                            server_.mode != RedisIdentity::Mode::kCluster;
  return lone_replica ? ServerIsReplica() : Status();
}

Status RedisChannel::EndGreeting() {
  RECKV_RETURN_IF_ERROR(setup_.admit(server_, std::exchange(after_loss_, false)));
  greeted_ = ever_greeted_ = true;
  for (RedisCommand& command : std::exchange(held_, {})) Add(std::move(command));
  return {};
}

// Silence counts only while this thread is there to listen. A turn that took longer than it may
// sleep means that the process was held up, by SIGSTOP or a paused VM, say; the command may not
// even have left, or its answer may be waiting for a retransmission.
Status RedisChannel::CountSilence(bool socket_was_ready) {
  if (connection_.quiet_since() > silence_counted_at_) {
    silence_ = {};
    silence_counted_at_ = connection_.quiet_since();
  }
  const Time now = RedisClock::now();
  silence_ += std::min(now - std::exchange(silence_counted_at_, now), LongestTurn());
  if (socket_was_ready || silence_ < Timeout()) return {};
  const Status silent = Unavailable("no answer in %d ms", Timeout() / std::chrono::milliseconds(1));
  return setup_.access->tls && !ever_greeted_ ? WithTlsHint(silent) : silent;
}

}  // namespace reckv
