#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <deque>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "serving/server/http/event_loop.h"
#include "serving/server/http/routes.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Socket = asio::basic_stream_socket<asio::ip::tcp, asio::io_context::executor_type>;

// The most that a connection reads or writes in one turn.
constexpr size_t kTurnBytes = 64 * kKiB;
constexpr auto kHangUpPollInterval = std::chrono::milliseconds(20);

// Makes Beast's parser fill an Upload.
struct UploadBody {
  struct value_type {
    Upload upload;
    Status refusal;
  };

  class reader {
   public:
    template <typename Header>
    reader(Header& /*header*/, value_type& body) : body_(body) {}

    void init(const boost::optional<uint64_t>& length, ErrorCode& error) {
      body_.upload.declared_bytes = length.value_or(0);
      error = {};
    }
    size_t put(asio::const_buffer bytes, ErrorCode& error) {
      body_.refusal = CatchingBadAlloc([&] {
        return body_.upload.Append({static_cast<const char*>(bytes.data()), bytes.size()});
      });
      error = body_.refusal.ok() ? ErrorCode() : http::error::bad_alloc;
      return bytes.size();
    }
    void finish(ErrorCode& error) { error = {}; }

   private:
    value_type& body_;
  };
};

class Connection;

// An event loop, and the connections that only it touches.
struct Shard {
  std::set<Connection*> connections;
  bool stopping = false;
  HandlerSlot stop;
  EventLoop loop;
};

struct Shared {
  Service& service;
  const TransportSettings settings;
};

// Reads a request, waits for its response, writes that, and starts again. Pending work keeps it
// alive. Health checks aside, all but the first read and write of a request wait for their turn.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // Takes over the socket, unless it throws.
  Connection(Shared& shared, Shard& shard, int socket, bool spare)
      : shared_(shared),
        shard_(shard),
        spare_(spare),
        socket_(shard.loop.context().get_executor()),
        timer_(shard.loop.context()) {
    if (shared.settings.tls) {
      const std::shared_ptr<const KeyPair> pair = shared.settings.tls->current();
      SSL_CTX_up_ref(pair->context.get());  // Asio frees one reference, and the stream has its own.
      asio::ssl::context context(pair->context.get());
      tls_.emplace(socket_, context);
    }
    socket_.assign(asio::ip::tcp::v4(), socket);
  }
  ~Connection() { shard_.connections.erase(this); }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  void Start() {
    shard_.connections.insert(this);
    AwaitRequest(shared_.settings.client_timeout);
    if (!tls_) return Read();
    tls_->async_handshake(
        asio::ssl::stream_base::server,
        [self = shared_from_this()](ErrorCode error) { error ? self->Close() : self->Read(); });
  }

  void CloseUnlessAnswering() {
    if (state_ != State::kServing && state_ != State::kWriting) Close();
  }

 private:
  enum class State : uint8_t { kIdle, kReading, kServing, kWriting, kDiscarding };
  using Continuation = std::function<void(ErrorCode, size_t)>;

  void Enter(State state, Duration limit) {
    state_ = state;
    timer_.expires_after(limit);
    timer_.async_wait([weak = weak_from_this()](ErrorCode error) {
      if (const auto self = error ? nullptr : weak.lock()) self->TimerEnded();
    });
  }

  void TimerEnded() {
    if (timer_.expiry() > std::chrono::steady_clock::now()) return;
    if (state_ == State::kServing) return CheckForHangUp();
    if (state_ == State::kReading || state_ == State::kWriting)
      shared_.service.metrics().CountError("http", Fault::kTimedOut);
    Close();
  }

  void Close() {
    ErrorCode ignored;
    socket_.close(ignored);
  }

  void AwaitRequest(Duration limit) {
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(shared_.service.max_body_bytes());
    parser_->get().body().upload.memory = Reservation(shared_.service.budget());
    Enter(State::kIdle, limit);
  }

  void InTurn(void (Connection::*work)()) {
    shard_.loop.TakeTurn([self = shared_from_this(), work] { (*self.*work)(); });
  }

  void Read() {
    const Continuation next = [self = shared_from_this()](ErrorCode error, size_t bytes) {
      if (error) return self->Close();
      if (self->state_ == State::kDiscarding) return self->InTurn(&Connection::Read);
      self->buffer_.commit(bytes);
      self->Parse();
    };
    const asio::mutable_buffer room = buffer_.prepare(kTurnBytes);
    tls_ ? tls_->async_read_some(room, next) : socket_.async_read_some(room, next);
  }

  // Writes the head, unless it is empty, and the next part of the body.
  void Write(Continuation next) {
    const std::array<asio::const_buffer, 2> parts = {asio::buffer(head_),
                                                     asio::buffer(unwritten_, kTurnBytes)};
    unwritten_.remove_prefix(parts[1].size());
    tls_ ? asio::async_write(*tls_, parts, std::move(next))
         : asio::async_write(socket_, parts, std::move(next));
  }

  void Parse() {
    if (buffer_.size() == 0) return Read();
    if (state_ == State::kIdle) Enter(State::kReading, shared_.settings.client_timeout);
    const bool had_header = parser_->is_header_done();
    ErrorCode error;
    while (!error && !parser_->is_done() && buffer_.size() > 0)
      buffer_.consume(parser_->put(buffer_.data(), error));
    if (error && error != http::error::need_more) return Refuse(Explain(error));
    if (spare_ && parser_->is_header_done() && !(parser_->is_done() && IsProbe()))
      return Refuse({Fault::kUnavailable, kTooManyConnections});
    // A chunk's header or a trailer that never ends.
    if (!parser_->is_done() && buffer_.size() > kMaxHeaderBytes)
      return Refuse(Explain(http::error::header_limit));

    if (parser_->is_done()) {
      state_ = State::kServing;
      return IsProbe() ? Serve() : InTurn(&Connection::Serve);
    }
    if (had_header || !parser_->is_header_done() ||
        !boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      return parser_->is_header_done() ? InTurn(&Connection::Read) : Read();
    }
    head_ = "HTTP/1.1 100 Continue\r\n\r\n";
    Write([self = shared_from_this()](ErrorCode failed, size_t) {
      failed ? self->Close() : self->Read();
    });
  }

  bool IsProbe() const {
    const auto target = parser_->get().target();
    return IsHttpProbe({target.data(), target.size()});
  }

  Error Explain(ErrorCode error) const {
    if (const auto& [upload, refusal] = parser_->get().body(); !refusal.ok())
      return Error::Of(refusal, upload.memory.too_large());
    if (error == http::error::body_limit) {
      return {Fault::kTooLarge,
              absl::StrCat("the body is over the limit of ", shared_.service.max_body_bytes(),
                           " bytes (--max-body-mb); split the request")};
    }
    if (error == http::error::header_limit)
      return {Fault::kTooLarge,
              absl::StrCat("the header is over ", kMaxHeaderBytes, " bytes; shorten it")};
    return {Fault::kBadRequest, "this is not HTTP/1.1 (" + error.message() +
                                    "); check the port, and whether it has TLS"};
  }

  // The rest of the request cannot be told from the next one, so the connection ends.
  void Refuse(const Error& error) {
    parser_.reset();  // Its memory goes to the other uploads at once.
    keep_alive_ = wants_no_body_ = false;
    response_ = HttpResponse::Of(error, shared_.service);
    Respond();
  }

  void Serve() {
    http::request<UploadBody> message = parser_->release();
    keep_alive_ = message.keep_alive() && !spare_;
    wants_no_body_ = message.method() == http::verb::head;
    // Only this loop may let go of the connection, and it keeps running until then.
    serving_.emplace(shared_from_this(), shard_.loop.context().get_executor());
    try {
      call_ = RouteHttp(shared_.service,
                        {std::string(message.method_string()), std::string(message.target()),
                         std::move(message.body().upload),
                         std::string(message["Inference-Header-Content-Length"]),
                         std::string(message[http::field::content_encoding])},
                        [this](HttpResponse response) { PostResponse(std::move(response)); });
    } catch (const std::bad_alloc&) {
      return PostResponse(HttpResponse::Of(Error::Of(OutOfMemory()), shared_.service));
    }
    if (!call_.is_open()) return;
    socket_.async_wait(Socket::wait_read, [weak = weak_from_this()](ErrorCode error) {
      const auto self = error ? nullptr : weak.lock();
      if (self && self->state_ == State::kServing) self->CheckForHangUp();
    });
  }

  // Once the client has sent more, such as its next request, the socket stays readable. So a later
  // hang-up has to be polled for.
  void CheckForHangUp() {
    pollfd peer = {socket_.native_handle(), POLLRDHUP};
    poll(&peer, 1, 0) > 0 ? call_.Cancel() : Enter(State::kServing, kHangUpPollInterval);
  }

  // Any thread may call it.
  void PostResponse(HttpResponse response) noexcept {
    response_ = std::move(response);
    respond_.Post(shard_.loop.context(), [this] {
      const std::shared_ptr<Connection> self = shared_from_this();
      serving_.reset();
      Respond();
    });
  }

  void Respond() {
    const HttpResponse& response = response_;
    call_ = {};
    ErrorCode ignored;
    socket_.cancel(ignored);  // The wait for the client to leave.
    // A balancer that sees only TCP can move a client only when that connects again.
    keep_alive_ &= !shard_.stopping && !shared_.service.is_leaving();
    head_ = absl::StrCat("HTTP/1.1 ", response.status, " ",
                         std::string(http::obsolete_reason(http::int_to_status(response.status))),
                         "\r\nContent-Type: ", response.content_type,
                         "\r\nContent-Length: ", response.body.size(),
                         "\r\nConnection: ", keep_alive_ ? "keep-alive" : "close");
    if (response.json_bytes > 0)
      absl::StrAppend(&head_, "\r\nInference-Header-Content-Length: ", response.json_bytes);
    head_ += "\r\n\r\n";
    if (!wants_no_body_) unwritten_ = response.body;
    Enter(State::kWriting, shared_.settings.client_timeout);
    WriteResponse();
  }

  void WriteResponse() {
    Write([self = shared_from_this()](ErrorCode error, size_t) {
      if (error) return self->Close();
      self->head_.clear();
      self->unwritten_.empty() ? self->Written() : self->InTurn(&Connection::WriteResponse);
    });
  }

  void Written() {
    std::string().swap(response_.body);
    response_.memory.ShrinkTo(0);
    ErrorCode ignored;
    if (shard_.stopping && socket_.available(ignored) == 0) return Close();
    if (keep_alive_ && !shard_.stopping) {
      AwaitRequest(kIdleTimeout);
      return Parse();
    }
    // Closing with unread input would reset the connection, and the client might miss the response.
    socket_.shutdown(Socket::shutdown_send, ignored);
    Enter(State::kDiscarding, shared_.settings.client_timeout);
    Read();
  }

  Shared& shared_;
  Shard& shard_;
  const bool spare_;
  Socket socket_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  asio::steady_timer timer_;
  State state_ = State::kIdle;
  std::optional<std::pair<std::shared_ptr<Connection>, KeepRunning>> serving_;
  CallHandle call_;
  HandlerSlot respond_;

  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<UploadBody>> parser_;
  bool keep_alive_ = false;
  bool wants_no_body_ = false;
  std::string head_;
  HttpResponse response_;
  std::string_view unwritten_;  // Of the response's body.
};

class HttpServer final : public Transport {
 public:
  HttpServer(Service& service, const TransportSettings& settings) : shared_{service, settings} {
    while (std::ssize(shards_) < std::clamp(UsableCores() / 4, 1, 8)) shards_.emplace_back();
  }

  ~HttpServer() override {
    for (Shard& shard : shards_) {
      shard.stop.Post(shard.loop.context(), [&shard] {
        shard.stopping = true;
        for (Connection* const connection : shard.connections) connection->CloseUnlessAnswering();
      });
    }
  }

  void Adopt(int socket, bool spare) override {
    Shard& shard = shards_[next_shard_++ % shards_.size()];
    asio::post(shard.loop.context(), [this, &shard, socket, spare] {
      std::shared_ptr<Connection> connection;
      try {
        connection = std::make_shared<Connection>(shared_, shard, socket, spare);
      } catch (const std::exception&) {
        close(socket);
        return;
      }
      connection->Start();
    });
  }

 private:
  Shared shared_;
  std::deque<Shard> shards_;
  size_t next_shard_ = 0;
};

}  // namespace

std::unique_ptr<Transport> StartHttp(Service& service, const TransportSettings& settings) {
  return std::make_unique<HttpServer>(service, settings);
}

}  // namespace reckv::serving
