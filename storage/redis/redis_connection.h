// One pipelined, non-blocking connection. hiredis connects and parses replies, but values bypass
// its buffers: they move straight between the socket and the caller's memory, which saves three
// copies.
#pragma once

#include <hiredis.h>

#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/strings/string_view.h"
#include "base/config/remote_url.h"
#include "base/time.h"
#include "storage/redis/tls.h"

namespace reckv {

using RedisClock = std::chrono::steady_clock;

inline absl::string_view TextOf(const redisReply& reply) { return {reply.str, reply.len}; }

struct RedisAnswer {
  struct Free {
    void operator()(redisReply* reply) const { freeReplyObject(reply); }
  };

  bool landed = false;                      // The reply filled the command's `into`.
  std::unique_ptr<redisReply, Free> reply;  // Any other reply. Neither: the node was lost.
  uint64_t connection = 0;  // The one it came on. No two in the process have the same number.

  bool Is(int type) const { return reply && reply->type == type; }
  // Empty unless the reply is an error.
  absl::string_view error() const { return Is(REDIS_REPLY_ERROR) ? TextOf(*reply) : ""; }
};

struct RedisCommand {
  using Words = std::initializer_list<absl::string_view>;
  using Done = std::function<void(RedisAnswer)>;

  // A `value` that is not empty goes between `words` and `options`, and is borrowed until `done`.
  RedisCommand(Words words, Done done, std::span<const std::byte> value = {}, Words options = {});

  std::string head;
  std::span<const std::byte> value;
  std::string tail;
  std::span<std::byte> into;  // Takes a reply that is a string of just this size.
  Done done;

  // How it is routed.
  size_t channel = 0;
  std::optional<uint16_t> slot;  // With one, it follows MOVED and ASK.
  int redirections = 0;
  bool asking = false;
  bool on_new_connection = false;  // Its channel first resolves the name and connects again.
  bool from_channel = false;  // A greeting or the like, which means nothing on another connection.
};

// Used by one thread. After an error it must be closed, and may then be opened again.
class RedisConnection {
 public:
  using Deliver = std::function<void(RedisCommand, RedisAnswer)>;

  // Waits for name resolution, but not for the peer. `tls` may be null.
  Status Open(const Endpoint& endpoint, const TlsClient* tls, Deliver deliver);
  // Gives back the commands that have no answer yet, in order.
  std::deque<RedisCommand> Close();

  int fd() const { return context_->fd; }
  // Whether the error was the socket's, such as a close by the peer, and not the protocol's.
  bool lost() const { return lost_; }
  bool idle() const { return commands_.empty(); }
  // Whether to call Send once the socket has room, and Receive whether or not it has input.
  bool wants_to_send() const { return has_unsent() && !stream_->awaits_peer(); }
  bool holds_input() const { return stream_->holds_input(); }
  // When the last answer came, or the wait for the next began if that is later.
  Time quiet_since() const { return quiet_since_; }

  void Add(RedisCommand command);
  // These move what the socket takes or has, without waiting.
  Status Send();
  Status Receive();

 private:
  struct Free {
    void operator()(redisContext* context) const;
  };

  bool has_unsent() const { return sent_commands_ < commands_.size(); }
  Status Fail(Status error);
  Status Parse();
  Status Answer(RedisAnswer answer);

  std::unique_ptr<redisContext, Free> context_;
  std::unique_ptr<ByteStream> stream_;
  Deliver deliver_;
  uint64_t number_ = 0;
  bool lost_ = false;
  std::deque<RedisCommand> commands_;
  size_t sent_commands_ = 0;
  size_t sent_bytes_ = 0;  // Of the command after those.
  Time quiet_since_;

  std::array<char, 8192> buffer_{};
  size_t buffered_ = 0;
  // The reply under way either has so many bytes in `into`, or has begun in hiredis's reader.
  std::optional<size_t> landed_;
  bool in_reader_ = false;
};

}  // namespace reckv
