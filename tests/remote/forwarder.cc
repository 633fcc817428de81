#include "tests/remote/forwarder.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>
#include <tuple>
#include <vector>

namespace reckv {
namespace {

// A socket that failed to connect reads as closed, and so ends its pair.
int DialLoopback(int port) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address = {
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  std::ignore = connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address));
  return fd;
}

}  // namespace

Forwarder::Forwarder(std::initializer_list<std::string> ports) : ports_(ports) {
  if (listen(port_.fd(), SOMAXCONN) != 0) throw std::runtime_error("cannot listen");
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void Forwarder::Balance(std::vector<std::string> ports) {
  const std::scoped_lock lock(mutex_);
  ports_ = std::move(ports);
}

int Forwarder::NextPort() {
  const std::scoped_lock lock(mutex_);
  std::rotate(ports_.begin(), ports_.begin() + 1, ports_.end());
  return std::stoi(ports_.back());
}

void Forwarder::Cut() {
  cutting_ = true;
  Eventually("cut the connections", [&] { return !cutting_; });
}

void Forwarder::Run(const std::stop_token& stop) {
  // The listener, then each client followed by its server.
  std::vector<pollfd> sockets = {{.fd = port_.fd(), .events = POLLIN}};
  for (bool last_turn = false; !last_turn;) {
    poll(sockets.data(), sockets.size(), /*timeout=*/5);
    last_turn = stop.stop_requested();
    const bool cut_all = cutting_ || last_turn;
    for (auto client = sockets.begin() + 1; client != sockets.end();) {
      const auto server = client + 1;
      if (!cut_all && (client->revents == 0 || Pass(client->fd, server->fd)) &&
          (server->revents == 0 || Pass(server->fd, client->fd))) {
        client += 2;
      } else {
        close(client->fd);
        close(server->fd);
        client = sockets.erase(client, client + 2);
      }
    }
    if (cut_all) {
      cutting_ = false;
    } else if (sockets.front().revents != 0) {
      for (const int fd :
           {accept4(port_.fd(), nullptr, nullptr, SOCK_CLOEXEC), DialLoopback(NextPort())}) {
        const int on = 1;
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
        sockets.push_back({.fd = fd, .events = POLLIN});
      }
    }
  }
}

bool Forwarder::Pass(int from, int to) {
  std::array<char, 16384> buffer{};
  const ssize_t size = read(from, buffer.data(), buffer.size());
  if (size <= 0) return false;
  const std::string_view text(buffer.data(), size);
  if (cuts_at_writes_ > 0 && text.find("\r\nSET\r\n") != std::string_view::npos) {
    --cuts_at_writes_;
    return false;
  }
  return send(to, text.data(), text.size(), MSG_NOSIGNAL) == size;
}

}  // namespace reckv
