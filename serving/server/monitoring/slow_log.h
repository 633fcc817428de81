// Logs the calls that take longer than a limit.
#pragma once

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"
#include "serving/server/monitoring/call_record.h"
#include "serving/server/protocol.h"

namespace reckv::serving {

// A thread of its own writes the lines, so a stalled stderr holds up no call. It leaves out those
// beyond a rate, and says how many. Any thread may use it.
class SlowLog {
 public:
  // Without `slow_ms` it logs nothing.
  explicit SlowLog(std::optional<double> slow_ms);
  // Writes the lines that it still has.
  ~SlowLog();

  // Of the `error` it logs only the status, since a message may quote a user's ids.
  void Add(const InferRequest& request, const CallRecord& call,
           const std::optional<Error>& error) noexcept;

 private:
  // Gives whether another line may be logged now, and counts it against the rate if so.
  bool Admit(Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write();

  const Duration limit_;
  Mutex mutex_;
  CondVar changed_;
  std::vector<std::string> lines_ ABSL_GUARDED_BY(mutex_);
  // When the lines that were admitted would all have been written, at the steady rate.
  Time paid_until_ ABSL_GUARDED_BY(mutex_) = {};
  uint64_t left_out_ ABSL_GUARDED_BY(mutex_) = 0;  // Since the log last said how many.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread writer_;
};

}  // namespace reckv::serving
