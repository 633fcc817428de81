// Erases users on the one replica that is at an address.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "cli/forget/addresses.h"
#include "reckv/types.h"

namespace reckv::tools {

class Erasure {
 public:
  // Borrows the first two. `timeout_s` is for each call.
  Erasure(cli::HttpClient& client, const ServerAddress& server, double timeout_s)
      : client_(client), server_(server), timeout_s_(timeout_s), status_(server.lookup) {}

  // Makes sure that one replica answers at the address, and not a balancer. It erases nothing.
  void Probe();
  // Does nothing after a failure.
  void Erase(std::span<const UserId> users);

  const ServerAddress& server() const { return server_; }
  const Status& status() const { return status_; }
  // Whether the first connection could be made.
  bool listening() const { return listening_; }
  // It is empty if the server is too old to give its name.
  std::string replica() const { return replica_.value_or(""); }
  uint64_t erased_blocks() const { return erased_blocks_; }

 private:
  // Each call has a new connection, and `routed_as` is what a proxy would hash.
  cli::HttpReply Call(std::span<const UserId> users, UserId routed_as, double timeout_s);
  Status Accept(const cli::HttpReply& reply);
  Status AcceptReplica(const std::string& name);

  cli::HttpClient& client_;
  const ServerAddress& server_;
  double timeout_s_;
  Status status_;
  bool listening_ = false;
  std::optional<std::string> replica_;
  uint64_t erased_blocks_ = 0;
};

}  // namespace reckv::tools
