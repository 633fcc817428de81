#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "serving/server/transport.h"

namespace reckv::serving {

// Accepts TCP connections for a transport, which must outlive it.
//
// A connection is spare if it is beyond the limit, or would take one of the process's last
// descriptors. It may be a health check, so it is accepted too, and pushes out the oldest spare
// one.
class Listener {
 public:
  // Port 0 takes any that is free.
  static Result<std::unique_ptr<Listener>> Open(const std::string& host, int port,
                                                size_t max_connections, Transport& transport);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  int port() const;

 private:
  struct Spare {
    int socket;
    ino_t inode;
    Time connected;
  };

  Listener(int socket, size_t max_connections, Transport& transport)
      : socket_(socket), max_connections_(max_connections), transport_(transport) {}
  void Accept();
  void Adopt(int connection);
  bool IsFull();
  void EndOldestSpare();

  const int socket_;
  const size_t max_connections_;
  Transport& transport_;
  // Both have the connections that may still be open. gRPC does not say when it closes one, but the
  // descriptor then names another inode or none.
  std::map<int, ino_t> regular_;
  std::deque<Spare> spares_;
  Time next_count_;  // Until then, `regular_` is not searched for closed connections.
  std::thread thread_;
};

}  // namespace reckv::serving
