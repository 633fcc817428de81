#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <deque>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "serving/server/http_routes.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Socket = asio::basic_stream_socket<asio::ip::tcp, asio::io_context::executor_type>;
using KeepRunning = asio::executor_work_guard<asio::io_context::executor_type>;

constexpr size_t kMaxHeaderBytes = 32 * kKiB;
constexpr size_t kReadBytes = 64 * kKiB;
// All the bodies that are being received may hold so many times the limit on one.
constexpr size_t kBodiesAtOnce = 32;
// So many connections beyond the limit are told why they are closed.
constexpr size_t kMaxRefusals = 64;

class Connection;

// A thread, and the connections that only it touches.
struct EventLoop {
  asio::io_context context{1};
  KeepRunning running{context.get_executor()};
  std::set<Connection*> connections;
  bool stopping = false;
  std::thread thread;
};

struct Shared {
  Service& service;
  const TransportSettings settings;
  std::optional<asio::ssl::context> tls = {};
  std::atomic<size_t> connections = 0;
  std::atomic<size_t> body_bytes = 0;
};

// Reads a request, waits for its response, writes that, and starts again. Pending work keeps it
// alive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Shared& shared, EventLoop& loop, int socket)
      : shared_(shared), loop_(loop), socket_(loop.context.get_executor()), timer_(loop.context) {
    ErrorCode error;
    if (socket_.assign(asio::ip::tcp::v4(), socket, error)) close(socket);
    if (shared.tls) tls_.emplace(socket_, *shared.tls);
    loop_.connections.insert(this);
  }
  ~Connection() {
    loop_.connections.erase(this);
    shared_.body_bytes -= body_bytes_;
    --shared_.connections;
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  void Start(bool over_limit) {
    over_limit_ = over_limit;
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
    if (state_ == State::kServing || timer_.expiry() > std::chrono::steady_clock::now()) return;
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
    parser_->body_limit(shared_.settings.max_body_bytes);
    Enter(State::kIdle, limit);
  }

  void Read() {
    const Continuation next = [self = shared_from_this()](ErrorCode error, size_t bytes) {
      if (error) return self->Close();
      if (self->state_ == State::kDiscarding) return self->Read();
      self->buffer_.commit(bytes);
      self->Parse();
    };
    const asio::mutable_buffer room = buffer_.prepare(kReadBytes);
    tls_ ? tls_->async_read_some(room, next) : socket_.async_read_some(room, next);
  }

  void Write(Continuation next) {
    const std::array<asio::const_buffer, 2> parts = {asio::buffer(head_), asio::buffer(body_)};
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
    // A busy server is still alive, and must not be restarted for it.
    if (over_limit_ && parser_->is_header_done() &&
        !(parser_->is_done() && parser_->get().target() == "/v2/health/live")) {
      return Refuse({Fault::kUnavailable,
                     "the server has too many connections (--max-connections); "
                     "reuse yours, or try again later"});
    }
    // A chunk's header or a trailer that never ends.
    if (!parser_->is_done() && buffer_.size() > kMaxHeaderBytes)
      return Refuse(Explain(http::error::header_limit));

    const size_t added = parser_->get().body().size() - body_bytes_;
    body_bytes_ += added;
    const size_t held = shared_.body_bytes += added;
    if (parser_->is_done()) return Serve();
    if (held > kBodiesAtOnce * shared_.settings.max_body_bytes)
      return Refuse({Fault::kShed, "the server is receiving too much at once; try again later"});
    if (had_header || !parser_->is_header_done() ||
        !boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      return Read();
    }
    head_ = "HTTP/1.1 100 Continue\r\n\r\n";
    Write([self = shared_from_this()](ErrorCode failed, size_t) {
      failed ? self->Close() : self->Read();
    });
  }

  Error Explain(ErrorCode error) const {
    if (error == http::error::body_limit) {
      return {Fault::kTooLarge,
              absl::StrCat("the body is over the limit of ", shared_.settings.max_body_bytes,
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
    keep_alive_ = wants_no_body_ = false;
    Respond(HttpResponse::Of(error, shared_.service));
  }

  void Serve() {
    state_ = State::kServing;
    http::request<http::string_body> message = parser_->release();
    shared_.body_bytes -= std::exchange(body_bytes_, 0);
    keep_alive_ = message.keep_alive() && !over_limit_;
    wants_no_body_ = message.method() == http::verb::head;
    HttpRequest request = {std::string(message.method_string()), std::string(message.target()),
                           std::move(message.body()),
                           std::string(message["Inference-Header-Content-Length"]),
                           std::string(message[http::field::content_encoding])};
    // Only this loop may let go of the connection, and it keeps running until then.
    serving_.emplace(shared_from_this(), loop_.context.get_executor());
    const Cancel cancel =
        RouteHttp(shared_.service, std::move(request), shared_.settings.max_body_bytes,
                  [this](HttpResponse response) {
                    asio::post(loop_.context, [this, response = std::move(response)]() mutable {
                      const std::shared_ptr<Connection> self = shared_from_this();
                      serving_.reset();
                      Respond(std::move(response));
                    });
                  });
    if (!cancel) return;
    socket_.async_wait(Socket::wait_read, [self = shared_from_this(), cancel](ErrorCode error) {
      pollfd peer = {self->socket_.native_handle(), POLLRDHUP};
      if (!error && self->state_ == State::kServing && poll(&peer, 1, 0) > 0) cancel();
    });
  }

  void Respond(HttpResponse response) {
    ErrorCode ignored;
    socket_.cancel(ignored);  // The wait for the client to leave.
    keep_alive_ &= !loop_.stopping;
    head_ = absl::StrCat("HTTP/1.1 ", response.status, " ",
                         std::string(http::obsolete_reason(http::int_to_status(response.status))),
                         "\r\nContent-Type: ", response.content_type,
                         "\r\nContent-Length: ", response.body.size(),
                         "\r\nConnection: ", keep_alive_ ? "keep-alive" : "close");
    if (response.json_bytes > 0)
      absl::StrAppend(&head_, "\r\nInference-Header-Content-Length: ", response.json_bytes);
    head_ += "\r\n\r\n";
    if (!wants_no_body_) body_ = std::move(response.body);
    Enter(State::kWriting, shared_.settings.client_timeout);
    Write([self = shared_from_this()](ErrorCode error, size_t) {
      error ? self->Close() : self->Written();
    });
  }

  void Written() {
    std::string().swap(body_);
    if (loop_.stopping) return Close();
    if (keep_alive_) {
      AwaitRequest(kIdleTimeout);
      return Parse();
    }
    // Closing with unread input would reset the connection, and the client might miss the response.
    parser_.reset();
    shared_.body_bytes -= std::exchange(body_bytes_, 0);
    ErrorCode ignored;
    socket_.shutdown(Socket::shutdown_send, ignored);
    Enter(State::kDiscarding,
          std::min<Duration>(shared_.settings.client_timeout, std::chrono::seconds(2)));
    Read();
  }

  Shared& shared_;
  EventLoop& loop_;
  Socket socket_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  asio::steady_timer timer_;
  State state_ = State::kIdle;
  bool over_limit_ = false;
  std::optional<std::pair<std::shared_ptr<Connection>, KeepRunning>> serving_;

  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  size_t body_bytes_ = 0;  // Its share of Shared::body_bytes.
  bool keep_alive_ = false;
  bool wants_no_body_ = false;
  std::string head_;
  std::string body_;
};

class HttpServer final : public Transport {
 public:
  HttpServer(Service& service, const TransportSettings& settings) : shared_{service, settings} {}

  ~HttpServer() override {
    for (EventLoop& loop : loops_) {
      asio::post(loop.context, [&loop] {
        loop.stopping = true;
        loop.running.reset();
        for (Connection* const connection : loop.connections) connection->CloseUnlessAnswering();
      });
    }
    for (EventLoop& loop : loops_) loop.thread.join();
  }

  Status Start() {
    if (!shared_.settings.certificate.empty()) RECKV_RETURN_IF_ERROR(UseCertificate());
    while (std::ssize(loops_) < std::clamp(UsableCores() / 4, 1, 8)) {
      EventLoop& loop = loops_.emplace_back();
      loop.thread = std::thread([&loop] {
        pthread_setname_np(pthread_self(), "reckv-http");
        while (!loop.context.stopped()) {
          try {
            loop.context.run();
          } catch (const std::bad_alloc&) {  // It has cost one connection.
          }
        }
      });
    }
    return {};
  }

  void Adopt(int socket) override {
    const size_t limit = shared_.settings.max_connections;
    if (shared_.connections >= limit + kMaxRefusals) {
      shared_.service.metrics().CountError("http", Fault::kUnavailable);
      close(socket);
      return;
    }
    const bool over_limit = ++shared_.connections > limit;
    EventLoop& loop = loops_[next_loop_++ % loops_.size()];
    asio::post(loop.context, [this, &loop, socket, over_limit] {
      std::make_shared<Connection>(shared_, loop, socket)->Start(over_limit);
    });
  }

 private:
  Status UseCertificate() {
    asio::ssl::context& tls = shared_.tls.emplace(asio::ssl::context::tls_server);
    SSL_CTX_set_min_proto_version(tls.native_handle(), TLS1_2_VERSION);
    // An encrypted key must fail, and not ask at the terminal.
    tls.set_password_callback([](size_t, asio::ssl::context::password_purpose) { return ""; });
    ErrorCode error;
    if (tls.use_certificate_chain(asio::buffer(shared_.settings.certificate), error))
      return InvalidArgument("--tls-cert: %s; give a certificate in PEM", error.message());
    if (tls.use_private_key(asio::buffer(shared_.settings.private_key), asio::ssl::context::pem,
                            error) ||
        SSL_CTX_check_private_key(tls.native_handle()) != 1) {
      return InvalidArgument(
          "--tls-key is not the certificate's key; give that, in PEM and unencrypted");
    }
    return {};
  }

  Shared shared_;
  std::deque<EventLoop> loops_;
  size_t next_loop_ = 0;
};

}  // namespace

Result<std::unique_ptr<Transport>> StartHttp(Service& service, const TransportSettings& settings) {
  auto server = std::make_unique<HttpServer>(service, settings);
  RECKV_RETURN_IF_ERROR(server->Start());
  return std::unique_ptr<Transport>(std::move(server));
}

}  // namespace reckv::serving
