// Runs each gRPC call from its start to its end, and ends those whose clients are too slow.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <algorithm>
#include <boost/intrusive/list.hpp>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "serving/server/grpc/health_watches.h"
#include "serving/server/service.h"

namespace reckv::serving {

class GrpcCall;

// Calls that wait for their clients, each until a time of its own. It never allocates.
class WaitingCalls {
 public:
  // A call's place on one list.
  struct Entry : boost::intrusive::list_base_hook<> {
    explicit Entry(GrpcCall* owner) : call(owner) {}

    GrpcCall* const call;
    Time until;
  };

  // A call that is on the list only gets the new time.
  void Add(Entry& entry, Time until) {
    const MutexLock lock(mutex_);
    entry.until = until;
    if (!entry.is_linked()) entries_.push_back(entry);
  }
  // Gives false if the call was not on the list.
  bool Take(Entry& entry) {
    const MutexLock lock(mutex_);
    if (!entry.is_linked()) return false;
    entries_.erase(entries_.iterator_to(entry));
    return true;
  }
  // `taken` runs under the list's lock. Gives false if no call is overdue.
  bool TakeOneOverdue(Time now, absl::FunctionRef<void(GrpcCall*)> taken) {
    const MutexLock lock(mutex_);
    const auto found = std::find_if(entries_.begin(), entries_.end(),
                                    [&](const Entry& entry) { return entry.until <= now; });
    if (found == entries_.end()) return false;
    GrpcCall* const call = found->call;
    entries_.erase(found);
    taken(call);
    return true;
  }
  bool empty() {
    const MutexLock lock(mutex_);
    return entries_.empty();
  }

 private:
  Mutex mutex_;
  boost::intrusive::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

class GrpcCalls final : public grpc::CallbackGenericService {
 public:
  // The calls of `spare` connections are answered only about health.
  GrpcCalls(Service& service, Duration client_timeout, bool spare)
      : service_(service), client_timeout_(client_timeout), spare_(spare) {}

  // Ends the calls that have waited for a message past their time, once their answers are written.
  void EndOverdueReads(Time now, Fault fault, const char* message);
  void CancelOverdueWrites(Time now);
  // Waits until the clients have taken their responses, for as long as one may take.
  void AwaitWrites();
  HealthWatches& watches() { return watches_; }

 private:
  friend class GrpcCall;
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override;

  Service& service_;
  const Duration client_timeout_;
  const bool spare_;
  WaitingCalls readers_;  // These wait for a message. Whoever takes one off goes on with it.
  WaitingCalls writers_;  // The clients of these calls are taking a response.
  HealthWatches watches_{service_};
};

}  // namespace reckv::serving
