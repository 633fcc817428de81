#include "serving/server/listener.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/quote.h"
#include "base/status.h"

namespace reckv::serving {
namespace {

// A spare connection has so long to send its health check.
constexpr auto kSpareGrace = std::chrono::milliseconds(25);
// The process's last descriptors are kept from regular connections: a quarter, or at most so many.
// The spare ones of each port may take a third of those, and files the rest.
constexpr rlim_t kMaxKeptDescriptors = 768;

rlim_t FileLimit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur;
}

ino_t InodeOf(int socket) {
  struct stat facts {};
  return fstat(socket, &facts) == 0 ? facts.st_ino : 0;
}

// Of a connection on which nothing has been sent. It includes the wait to be accepted.
Duration AgeOf(int socket) {
  tcp_info facts{};
  socklen_t size = sizeof(facts);
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &facts, &size);
  return std::chrono::milliseconds(facts.tcpi_last_data_sent);
}

// Neither an HTTP request nor the start of HTTP/2 or TLS is shorter.
bool HasSentAGreeting(int socket) {
  constexpr int kGreetingBytes = 24;
  int bytes = 0;
  return ioctl(socket, FIONREAD, &bytes) == 0 && bytes >= kGreetingBytes;
}

void TurnOn(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof(on));
}

}  // namespace

Result<std::unique_ptr<Listener>> Listener::Open(const std::string& host, int port,
                                                 size_t max_connections, Transport& transport) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return InvalidArgument("--host is %s: %s; give an address of this machine", Quote(host),
                           gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);
  // Of a name's addresses, every client can reach the IPv4 one.
  const addrinfo* address = found;
  while (address != nullptr && address->ai_family != AF_INET) address = address->ai_next;
  if (address == nullptr) address = found;

  std::unique_ptr<Listener> listener(new Listener(
      socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), max_connections, transport));
  const int socket = listener->socket_;
  if (socket >= 0) TurnOn(socket, SOL_SOCKET, SO_REUSEADDR);
  if (socket < 0 || bind(socket, address->ai_addr, address->ai_addrlen) != 0 ||
      listen(socket, SOMAXCONN) != 0) {
    return InvalidArgument("cannot listen on %s port %d: %s; give another port or --host", host,
                           port, ErrnoText(errno));
  }
  // Whenever the table of descriptors doubles, accept stalls for tens of milliseconds. This grows
  // it once.
  const int last = fcntl(socket, F_DUPFD_CLOEXEC,
                         static_cast<int>(std::min<rlim_t>(
                             2 * max_connections + kMaxKeptDescriptors, FileLimit() - 1)));
  if (last >= 0) close(last);
  listener->thread_ = std::thread(&Listener::Accept, listener.get());
  return listener;
}

Listener::~Listener() {
  if (socket_ < 0) return;
  shutdown(socket_, SHUT_RDWR);  // Which makes accept fail with EINVAL.
  if (thread_.joinable()) thread_.join();
  close(socket_);
}

int Listener::port() const {
  sockaddr_in6 address{};  // Both families have the port in the same place.
  socklen_t size = sizeof(address);
  getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

void Listener::Accept() {
  while (true) {
    const int connection = accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection >= 0) {
      try {
        Adopt(connection);
      } catch (const std::bad_alloc&) {
        close(connection);
      }
    } else if (errno == EINVAL) {
      return;
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));  // Out of descriptors, perhaps.
    }
  }
}

void Listener::Adopt(int connection) {
  TurnOn(connection, IPPROTO_TCP, TCP_NODELAY);
  const rlim_t files = FileLimit();
  const rlim_t kept = std::min(files / 4, kMaxKeptDescriptors);
  // A new descriptor has the lowest number that is free.
  const bool spare = std::cmp_greater_equal(connection, files - kept) || IsFull();
  if (spare) {
    const size_t room = std::max<size_t>(kept / 3, 1);
    const Duration age = AgeOf(connection);
    // In a flood, setting up the silent connections would keep the others waiting.
    if (spares_.size() >= room && age >= kSpareGrace && !HasSentAGreeting(connection)) {
      close(connection);
      return;
    }
    while (spares_.size() >= room) EndOldestSpare();
    spares_.push_back({connection, InodeOf(connection), std::chrono::steady_clock::now() - age});
  } else {
    regular_[connection] = InodeOf(connection);
  }
  transport_.Adopt(connection, spare);
}

bool Listener::IsFull() {
  const Time start = std::chrono::steady_clock::now();
  if (regular_.size() >= max_connections_ && start >= next_count_) {
    std::erase_if(regular_, [](const auto& open) { return InodeOf(open.first) != open.second; });
    // While the port stays full, counting takes about a tenth of this thread's time.
    constexpr auto kPausePerConnection = std::chrono::microseconds(10);
    next_count_ = regular_.size() < max_connections_
                      ? start
                      : start + kPausePerConnection * std::ssize(regular_);
  }
  return regular_.size() >= max_connections_;
}

void Listener::EndOldestSpare() {
  const Spare oldest = spares_.front();
  spares_.pop_front();
  if (InodeOf(oldest.socket) != oldest.inode) return;
  std::this_thread::sleep_until(oldest.connected + kSpareGrace);
  // The transport may close its descriptor at any time, and another connection get the number.
  const int copy = fcntl(oldest.socket, F_DUPFD_CLOEXEC, 0);
  const int socket = copy >= 0 ? copy : oldest.socket;
  // The transport still reads and answers what has arrived, and then closes the connection.
  if (InodeOf(socket) == oldest.inode) shutdown(socket, SHUT_RD);
  if (copy >= 0) close(copy);
}

}  // namespace reckv::serving
