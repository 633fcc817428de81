// An ordered stream of commands to one node, which outlives its connections. It greets each new
// connection before any command goes out on it. If the peer closes one, the channel opens another
// and sends the unanswered commands again, in their order: each command that this client has can
// safely run twice.
#pragma once

#include <poll.h>

#include <deque>
#include <functional>
#include <optional>

#include "storage/redis/redis_connection.h"
#include "storage/redis/redis_identity.h"

namespace reckv {

// What it takes to be let in, at any node of one store.
struct RedisAccess {
  std::string user;
  std::string password;
  std::optional<TlsClient> tls;
};

// Used by one thread. After an error it can only be closed.
class RedisChannel {
 public:
  struct Setup {
    Endpoint endpoint;
    const RedisAccess* access = nullptr;  // Borrowed.
    Duration timeout{};                   // For an answer.
    bool no_touch = false;                // Whether its reads should not count as uses of a key.
    RedisConnection::Deliver deliver;
    // May refuse a server that has answered the greeting. `after_loss`: the peer had closed the
    // connection before this one.
    std::function<Status(const RedisIdentity& server, bool after_loss)> admit;
  };

  // Waits for name resolution, but not for the peer. The channel must stay where it is afterwards.
  Status Open(Setup setup);
  // Delivers an empty answer for each command that has none yet.
  void Close();

  bool greeted() const { return greeted_; }
  void Add(RedisCommand command);

  // The owner calls Prepare, polls `watched` for at most `sleep_limit`, and calls Move.
  Status Prepare();
  pollfd watched() const;
  Duration sleep_limit() const;
  Status Move(int ready_events);

 private:
  Status Connect();
  Status Reconnect(Status loss);
  Status WithTlsHint(const Status& failure) const;
  void Ask(RedisCommand question, RedisCommand::Done done);
  void Deliver(RedisCommand command, RedisAnswer answer);
  Status Verdict() const;
  Status EndGreeting();
  Status CountSilence(bool socket_was_ready);
  Duration Timeout() const;
  Duration LongestTurn() const;

  Setup setup_;
  RedisConnection connection_;
  std::deque<RedisCommand> held_;  // They go out after the next greeting.
  bool wants_new_connection_ = false;
  bool ever_greeted_ = false;
  bool after_loss_ = false;
  int losses_in_a_row_ = 0;

  // Of the current connection.
  bool greeted_ = false;
  RedisIdentity server_;
  Status refusal_;  // The first answer that makes the server unusable.
  Time opened_at_;
  Time heartbeat_at_;
  Duration silence_{};
  Time silence_counted_at_;
};

}  // namespace reckv
