#include "storage/redis/redis_connection.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "storage/io/close_on_fork.h"

namespace reckv {
namespace {

constexpr absl::string_view kLineEnd = "\r\n";
constexpr size_t kLongestLengthLine = 24;
constexpr size_t kMaxArrayElements = 1 << 20;  // A slot map has up to 16,384.
constexpr size_t kPiecesPerSend = 192;
// So that a stream of values leaves turns for the node's other connections.
constexpr int kReadsPerTurn = 8;

void AppendWords(RedisCommand::Words words, std::string& text) {
  for (const absl::string_view word : words) {
    absl::StrAppend(&text, "$", word.size(), kLineEnd, word, kLineEnd);
  }
}

Status NotRedis() { return Unavailable("its answers are not in the Redis protocol"); }

// hiredis allocates an array as soon as it has read its length, which may be any number.
void BoundArrays(redisReader& reader) {
  static const redisReplyObjectFunctions plain = *reader.fn;
  static redisReplyObjectFunctions bounded = [] {
    redisReplyObjectFunctions functions = plain;
    functions.createArray = [](const redisReadTask* task, auto elements) {
      return std::cmp_greater(elements, kMaxArrayElements) ? nullptr
                                                           : plain.createArray(task, elements);
    };
    return functions;
  }();
  reader.fn = &bounded;
}

}  // namespace

RedisCommand::RedisCommand(Words words, Done done, std::span<const std::byte> value, Words options)
    : head(absl::StrCat("*", words.size() + (value.empty() ? 0 : 1) + options.size(), kLineEnd)),
      value(value),
      done(std::move(done)) {
  AppendWords(words, head);
  if (!value.empty()) {
    absl::StrAppend(&head, "$", value.size(), kLineEnd);
    absl::StrAppend(&tail, kLineEnd);
  }
  AppendWords(options, tail);
}

void RedisConnection::Free::operator()(redisContext* context) const {
  if (context->err == 0) CancelCloseOnFork(context->fd);
  redisFree(context);
}

Status RedisConnection::Open(const Endpoint& endpoint, const TlsClient* tls, Deliver deliver) {
  static std::atomic<uint64_t> opened = 0;
  number_ = ++opened;
  deliver_ = std::move(deliver);
  context_.reset(endpoint.socket_path.empty()
                     ? redisConnectNonBlock(endpoint.host.c_str(), endpoint.port)
                     : redisConnectUnixNonBlock(endpoint.socket_path.c_str()));
  if (!context_) return Unavailable("out of memory");
  if (context_->err != 0) return Unavailable("%s", context_->errstr);
  BoundArrays(*context_->reader);
  fcntl(fd(), F_SETFD, FD_CLOEXEC);
  CloseOnFork(fd());
  // hiredis 1.x leaves Nagle's algorithm on, which holds a short command back for a delayed ACK.
  const int on = 1;
  setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // Closing discards what is unsent, so that a write that was given up cannot arrive much later.
  const linger at_once = {.l_onoff = 1, .l_linger = 0};
  setsockopt(fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
  RECKV_ASSIGN_OR_RETURN(stream_,
                         tls != nullptr ? tls->Connect(fd(), endpoint.host) : PlainStream(fd()));
  return {};
}

std::deque<RedisCommand> RedisConnection::Close() {
  return std::exchange(*this, RedisConnection()).commands_;
}

Status RedisConnection::Fail(Status error) {
  lost_ = error.code() == StatusCode::kUnavailable;
  return error;
}

void RedisConnection::Add(RedisCommand command) {
  if (idle()) quiet_since_ = RedisClock::now();
  commands_.push_back(std::move(command));
}

Status RedisConnection::Send() {
  if (!has_unsent()) return {};
  std::array<iovec, kPiecesPerSend> pieces{};
  size_t count = 0;
  size_t skip = sent_bytes_;
  const auto add = [&](const void* data, size_t size) {
    const size_t skipped = std::min(skip, size);
    skip -= skipped;
    if (skipped == size) return;
    pieces[count++] = {static_cast<char*>(const_cast<void*>(data)) + skipped, size - skipped};
  };
  for (size_t i = sent_commands_; i < commands_.size() && count + 3 <= pieces.size(); ++i) {
    const RedisCommand& command = commands_[i];
    add(command.head.data(), command.head.size());
    add(command.value.data(), command.value.size());
    add(command.tail.data(), command.tail.size());
  }
  const Result<size_t> sent = stream_->Write(std::span(pieces).first(count));
  if (!sent.ok()) return Fail(sent.status());

  for (sent_bytes_ += *sent; has_unsent(); ++sent_commands_) {
    const RedisCommand& command = commands_[sent_commands_];
    const size_t size = command.head.size() + command.value.size() + command.tail.size();
    if (sent_bytes_ < size) break;
    sent_bytes_ -= size;
  }
  return {};
}

Status RedisConnection::Receive() {
  for (int turn = 0; turn < kReadsPerTurn; ++turn) {
    std::span<std::byte> rest;
    if (landed_ && *landed_ < commands_.front().into.size()) {
      rest = commands_.front().into.subspan(*landed_);
    }
    const std::array<iovec, 2> pieces = {
        {{rest.data(), rest.size()}, {buffer_.data() + buffered_, buffer_.size() - buffered_}}};
    const Result<size_t> received = stream_->Read(pieces);
    if (!received.ok()) return Fail(received.status());

    const size_t direct = std::min(*received, rest.size());
    if (landed_) *landed_ += direct;
    buffered_ += *received - direct;
    RECKV_RETURN_IF_ERROR(Parse());
    if (*received < pieces[0].iov_len + pieces[1].iov_len) break;
  }
  return {};
}

// The reader is fed a line at a time. Every reply ends a line, so it never swallows the next one.
Status RedisConnection::Parse() {
  absl::string_view text(buffer_.data(), buffered_);
  while (!text.empty()) {
    if (idle()) return NotRedis();
    const std::span<std::byte> into = commands_.front().into;
    if (landed_) {
      const size_t done = *landed_;
      const size_t taken = std::min(text.size(), into.size() + kLineEnd.size() - done);
      if (done < into.size()) {
        std::memcpy(&into[done], text.data(), std::min(taken, into.size() - done));
      }
      text.remove_prefix(taken);
      landed_ = done + taken;
      if (done + taken < into.size() + kLineEnd.size()) break;
      landed_.reset();
      RECKV_RETURN_IF_ERROR(Answer({.landed = true}));
      continue;
    }

    const size_t end = text.find('\n');
    if (end == absl::string_view::npos && text.size() < kLongestLengthLine) break;
    const absl::string_view line = end == absl::string_view::npos ? text : text.substr(0, end + 1);
    text.remove_prefix(line.size());
    if (!in_reader_ && !into.empty() && line == absl::StrCat("$", into.size(), kLineEnd)) {
      landed_ = 0;
      continue;
    }
    void* reply = nullptr;
    if (redisReaderFeed(context_->reader, line.data(), line.size()) != REDIS_OK ||
        redisReaderGetReply(context_->reader, &reply) != REDIS_OK) {
      return NotRedis();
    }
    in_reader_ = reply == nullptr;
    if (in_reader_) continue;
    RedisAnswer answer;
    answer.reply.reset(static_cast<redisReply*>(reply));
    RECKV_RETURN_IF_ERROR(Answer(std::move(answer)));
  }
  std::memmove(buffer_.data(), text.data(), text.size());
  buffered_ = text.size();
  return {};
}

Status RedisConnection::Answer(RedisAnswer answer) {
  if (sent_commands_ == 0) {
    return Unavailable("it broke off a command; check its maxclients and proto-max-bulk-len");
  }
  RedisCommand command = std::move(commands_.front());
  commands_.pop_front();
  --sent_commands_;
  answer.connection = number_;
  quiet_since_ = RedisClock::now();
  deliver_(std::move(command), std::move(answer));
  return {};
}

}  // namespace reckv
