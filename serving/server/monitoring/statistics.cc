#include "serving/server/monitoring/statistics.h"

#include <utility>

#include "base/units.h"

namespace reckv::serving {
namespace {

void AddOne(std::chrono::nanoseconds time, StatisticDuration& sum) {
  ++sum.count;
  sum.ns += time.count();
}

}  // namespace

void StatisticsTally::Add(const CallRecord& call, std::optional<size_t> model) {
  last_call_unix_ms_ =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
  if (call.outcome != Outcome::kAnswered) return AddOne(call.total, calls_.fail);
  const Timings slowest = call.Summarize(model).slowest;
  AddOne(call.total, calls_.success);
  AddOne(slowest.queue, calls_.queue);
  AddOne(slowest.loads, calls_.compute_input);
  AddOne(slowest.compute, calls_.compute_infer);
  AddOne(call.encoding, calls_.compute_output);
  for (const CallRecord::User& user : call.users) {
    if ((model && user.model != *model) || user.timings.batch_size == 0) continue;
    BatchedUsers& users = by_batch_size_[user.timings.batch_size];
    AddOne(user.timings.loads, users.loads);
    AddOne(user.timings.compute, users.compute);
  }
}

ModelStatistics StatisticsTally::Read(std::string name, std::string version) const {
  ModelStatistics read = {std::move(name), std::move(version), last_call_unix_ms_};
  read.inference_stats = calls_;
  // A batch mixes the users of several calls, so each user stands for their share of one.
  for (const auto& [size, users] : by_batch_size_) {
    const uint64_t batches = DivCeil(users.compute.count, size);
    read.inference_count += users.compute.count;
    read.execution_count += batches;
    read.batch_stats.push_back(
        {size, {batches, users.loads.ns / size}, {batches, users.compute.ns / size}, {batches, 0}});
  }
  return read;
}

}  // namespace reckv::serving
