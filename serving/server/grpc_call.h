// Runs each gRPC call from its start to its end, and ends those whose clients are too slow.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <map>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "serving/server/service.h"

namespace reckv::serving {

class GrpcCall;

// Calls that wait for their clients, each until a time of its own.
class WaitingCalls {
 public:
  void Add(GrpcCall* call, Time until) {
    const MutexLock lock(mutex_);
    calls_[call] = until;
  }
  // Gives false if the call was not on the list.
  bool Take(GrpcCall* call) {
    const MutexLock lock(mutex_);
    return calls_.erase(call) > 0;
  }
  // `taken` runs under the list's lock.
  void TakeOverdue(Time now, absl::FunctionRef<void(GrpcCall*)> taken) {
    const MutexLock lock(mutex_);
    std::erase_if(calls_, [&](const auto& entry) {
      if (entry.second <= now) taken(entry.first);
      return entry.second <= now;
    });
  }

 private:
  Mutex mutex_;
  std::map<GrpcCall*, Time> calls_ ABSL_GUARDED_BY(mutex_);
};

class GrpcCalls final : public grpc::CallbackGenericService {
 public:
  GrpcCalls(Service& service, Duration client_timeout)
      : service_(service), client_timeout_(client_timeout) {}

  // Ends the calls that have waited for a message past their time, once their answers are written.
  void EndOverdueReads(Time now, const Error& error);
  void CancelOverdueWrites(Time now);

 private:
  friend class GrpcCall;
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override;

  Service& service_;
  const Duration client_timeout_;
  WaitingCalls readers_;  // These wait for a message. Whoever takes one off goes on with it.
  WaitingCalls writers_;  // The clients of these calls are taking a response.
};

}  // namespace reckv::serving
