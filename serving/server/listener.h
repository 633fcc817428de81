#pragma once

#include <memory>
#include <string>
#include <thread>

#include "serving/server/transport.h"

namespace reckv::serving {

// Accepts TCP connections for a transport, which must outlive it.
class Listener {
 public:
  // Port 0 takes any that is free.
  static Result<std::unique_ptr<Listener>> Open(const std::string& host, int port,
                                                Transport& transport);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  int port() const;

 private:
  explicit Listener(int socket) : socket_(socket) {}
  void Accept(Transport& transport) const;

  const int socket_;
  std::thread thread_;
};

}  // namespace reckv::serving
