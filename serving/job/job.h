// A submitted request, and the work that is done for it without the engine's lock.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "hstu/model.h"
#include "reckv/engine.h"
#include "serving/job/phase_timer.h"
#include "serving/job/request_cost.h"
#include "serving/job/scheduled_pages.h"
#include "serving/queue/request_queue.h"

namespace reckv::serving {

// One thread at a time works on it.
struct EngineJob {
  Request request;
  Time arrived;
  Deadline deadline;
  // The engine's lock guards the timer, except from the thread that runs the job's batch.
  PhaseTimer timer;
  Timings* timings = nullptr;  // The caller's, which are set when the job ends.
  size_t batch_size = 0;
  RequestId id = 0;
  PreparedRequest prepared = {};  // It borrows from `request`.
  HistoryKeys block_keys = {};
  bool uses_cache = false;
  bool expects_loads = false;
  bool finishes_apart = false;
  bool non_finite = false;
  Engine::Done done = {};
  std::shared_ptr<Step> step = {};  // Shared only with a Cancel that interrupts it.
  Answer answer = {};
  EngineJob* next = nullptr;  // The jobs of a batch form a chain, which takes no memory.
};

// Any number of threads may share it. Its calls may throw std::bad_alloc.
class JobWorker {
 public:
  JobWorker(std::shared_ptr<ModelCore> model, std::optional<KvCache> cache, const Options& options);

  const ModelCore& model() const { return *model_; }
  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }
  const Pricer& pricer() const { return pricer_; }
  const Runner& runner() const { return model_->loaded().runner(); }
  int64_t pool_pages() const { return pool_pages_; }
  // The cache keeps no shorter history.
  int32_t min_tokens() const { return min_tokens_; }
  // Whether Stage may wait for a server or a disk, even when it need not wait for room.
  bool staging_waits() const { return asks_remote_ || gathers_rows_; }
  bool StagingWaitsFor(const EngineJob& job) const {
    return (asks_remote_ && job.expects_loads) || gathers_rows_;
  }

  // Confines the calling thread to the cores that are near a device.
  void BindThreadNear(size_t device) const {
    if (cache_) cache_->BindThreadNear(device);
  }

  // Checks, hashes and prices the job.
  Result<RequestQueue::Arrival> Prepare(EngineJob& job);
  // Gives the job a step if it can, and reads its rows of large tables. Gives the cost of its pass,
  // or nothing if the pool is full and it is to try again.
  std::optional<RequestCost> Stage(EngineJob& job, const RequestQueue::Stage& stage,
                                   std::function<void()> on_loaded);
  RequestCost UncachedCost(const EngineJob& job) const {
    return pricer_.OfStep(job.prepared, nullptr);
  }
  // These two take a chain of jobs. For a pass, either each has a step, or none has.
  Status RunPass(EngineJob& first, const ScheduledPages::Schedule& schedule, double slice_seconds);
  Status Finish(EngineJob& first, absl::FunctionRef<Status()> checkpoint);

 private:
  void WarnUncached(const Status& failure);
  void Gather(EngineJob& job);

  const std::shared_ptr<ModelCore> model_;
  std::optional<KvCache> cache_;
  const Pricer pricer_;
  const int page_size_;
  const int32_t min_tokens_;
  const int64_t pool_pages_;  // Of each device.
  const bool asks_remote_;
  const bool gathers_rows_;
  std::atomic<uint64_t> cache_failures_ = 0;
};

}  // namespace reckv::serving
