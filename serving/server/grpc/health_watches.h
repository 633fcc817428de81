#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <set>

#include "base/mutex.h"
#include "serving/server/service.h"

namespace reckv::serving {

// The open calls of grpc.health.v1's Watch, by which a client's balancer learns that the server is
// about to leave. Any thread may use it.
class HealthWatches {
 public:
  explicit HealthWatches(Service& service) : service_(service) {}

  // gRPC owns the result, which this must outlive.
  grpc::ServerGenericBidiReactor* Start();
  // Tells each client whose answer has changed.
  void SendChanges();
  // Ends every call after its last change, and any later one at once.
  void Close();

 private:
  class Watch;

  Service& service_;
  Mutex mutex_;  // It also guards the state of each watch.
  std::set<Watch*> open_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace reckv::serving
