// A TCP proxy on loopback. It stands for any name or address that can move to another server.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "tests/remote/redis_server.h"

namespace reckv {

class Forwarder {
 public:
  explicit Forwarder(const RedisServer& target) : Forwarder({target.port()}) {}
  explicit Forwarder(std::initializer_list<std::string> ports);

  const std::string& port() const { return port_.text(); }
  std::string address() const { return "127.0.0.1:" + port_.text(); }

  // Only new connections go there, as when a DNS name moves.
  void PointAt(const RedisServer& target) { Balance({target.port()}); }
  // New connections go to each of these ports in turn.
  void Balance(std::vector<std::string> ports);
  // Closes every connection, and returns once it has.
  void Cut();
  // Closes a connection in place of passing on a SET, the next so many times.
  void CutAtWrites(int times) { cuts_at_writes_ = times; }

 private:
  void Run(const std::stop_token& stop);
  int NextPort();
  bool Pass(int from, int to);

  ReservedPort port_;
  std::mutex mutex_;
  std::vector<std::string> ports_;  // The next one is first.
  std::atomic<bool> cutting_ = false;
  std::atomic<int> cuts_at_writes_ = 0;
  std::jthread thread_;
};

}  // namespace reckv
