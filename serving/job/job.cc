#include "serving/job/job.h"

#include <bit>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "base/units.h"
#include "hstu/input/gather_rows.h"
#include "hstu/weights/files/finite.h"

namespace reckv::serving {
namespace {

// The model takes a batch's requests side by side.
std::vector<PreparedRequest> TakeRequests(EngineJob& first) {
  size_t count = 0;
  for (const EngineJob* job = &first; job != nullptr; job = job->next) ++count;
  std::vector<PreparedRequest> requests;
  requests.reserve(count);
  for (EngineJob* job = &first; job != nullptr; job = job->next)
    requests.push_back(std::move(job->prepared));
  return requests;
}

}  // namespace

JobWorker::JobWorker(std::shared_ptr<ModelCore> model, std::optional<KvCache> cache,
                     const Options& options)
    : model_(std::move(model)),
      cache_(std::move(cache)),
      pricer_(*model_, this->cache(), options),
      page_size_(options.page_size),
      min_tokens_(options.prefix_cache_min_tokens),
      pool_pages_(cache_ ? cache_->Stats().capacity_blocks.gpu / runner().device_count() : 0),
      asks_remote_(cache_ && !options.remote_url.empty()),
      gathers_rows_(
          ReadsRowsFromFile(model_->loaded().weights(), model_->loaded().first_backend())) {}

Result<RequestQueue::Arrival> JobWorker::Prepare(EngineJob& job) {
  RECKV_ASSIGN_OR_RETURN(job.prepared, model_->Prepare(job.request, cache()));
  job.prepared.block_keys = &job.block_keys;
  job.uses_cache =
      cache_ && DivCeil<int64_t>(job.prepared.history_tokens, page_size_) <= pool_pages_;
  std::vector<BlockPresence> blocks;
  if (job.uses_cache) {
    Result<std::vector<BlockPresence>> found =
        cache()->Peek(HistoryOf(runner().config(), job.prepared));
    job.uses_cache = found.ok();
    if (found.ok()) {
      blocks = *std::move(found);
    } else {
      WarnUncached(found.status());
    }
  }
  RequestQueue::Arrival arrival = pricer_.AtArrival(job.prepared, blocks);
  arrival.deadline = job.deadline;
  job.expects_loads = arrival.cost.load_pages > 0;
  job.finishes_apart = arrival.cost.finishes_apart;
  return arrival;
}

std::optional<RequestCost> JobWorker::Stage(EngineJob& job, const RequestQueue::Stage& stage,
                                            std::function<void()> on_loaded) {
  job.step.reset();
  if (job.uses_cache) {
    BeginOptions options = {.queued_seconds = stage.queued_seconds,
                            .on_loaded = std::move(on_loaded)};
    options.device = stage.device;
    if (stage.if_full != IfFull::kWait) options.max_wait = std::chrono::milliseconds::zero();
    const HistoryGroup alone = {{&job.prepared}};
    Result<Step> step = BeginStep({&model_->loaded().runner(), {&alone, 1}, cache(), job.arrived},
                                  std::move(options));
    if (step.ok()) {
      job.step = std::make_shared<Step>(*std::move(step));
    } else if (step.status().code() != StatusCode::kResourceExhausted) {
      WarnUncached(step.status());
    } else if (stage.if_full == IfFull::kRetry) {
      return std::nullopt;
    }
  }
  if (gathers_rows_) Gather(job);
  return pricer_.OfStep(job.prepared, job.step ? &job.step->plan() : nullptr);
}

// A cache that has failed fails every request, so this logs ever more rarely.
void JobWorker::WarnUncached(const Status& failure) {
  if (const uint64_t count = ++cache_failures_; std::has_single_bit(count))
    LogWarning("the cache has failed %d requests, which run without it: %s", count,
               failure.message());
}

void JobWorker::Gather(EngineJob& job) {
  std::vector<TokenRange> ranges = {{0, job.prepared.history_tokens}};
  if (job.step) {
    const Plan& plan = job.step->plan();
    ranges = plan.compute.front();
    for (int32_t page = 0; page < std::ssize(plan.inputs.slots); ++page) {
      if (plan.inputs.slots[page] == InputPlan::kRestore)
        ranges.push_back({page * page_size_, (page + 1) * page_size_});
    }
  }
  // After a failure the pass reads the rows itself, and reports what is wrong.
  LoadedModel& model = model_->loaded();
  static_cast<void>(GatherRows(model.weights(), model.first_backend(), ranges, job.prepared));
}

Status JobWorker::RunPass(EngineJob& first, const ScheduledPages::Schedule& schedule,
                          double slice_seconds) {
  std::vector<PreparedRequest> requests = TakeRequests(first);
  std::vector<Step*> steps;
  std::vector<HistoryGroup> groups;
  for (const EngineJob* job = &first; job != nullptr && job->step; job = job->next) {
    groups.push_back({{&requests[steps.size()]}});
    steps.push_back(job->step.get());
  }
  if (steps.empty()) groups = GroupByHistory(requests, cache());

  LoadedModel& model = model_->loaded();
  const Batch batch = {&model.runner(), groups, cache(), first.arrived, slice_seconds};
  RECKV_RETURN_IF_ERROR(model.Run(
      batch, steps.empty() ? ScratchPages(batch) : CachePages(batch, steps),
      [&](PageSources sources) { return ScheduledPages::Wrap(std::move(sources), schedule); }));
  auto request = requests.begin();
  for (EngineJob* job = &first; job != nullptr; job = job->next) {
    job->prepared = std::move(*request++);
    job->prepared.gathered = {};  // It may wait long for the host.
  }
  return {};
}

Status JobWorker::Finish(EngineJob& first, absl::FunctionRef<Status()> checkpoint) {
  // These are the logits, or the unit vector that a retrieval model multiplies by finite rows.
  for (EngineJob* job = &first; job != nullptr; job = job->next)
    job->non_finite =
        FindNonFinite(DType::kFp32, std::as_bytes(std::span(job->prepared.outputs)), 0).has_value();
  std::vector<PreparedRequest> requests = TakeRequests(first);
  RECKV_ASSIGN_OR_RETURN(std::vector<Answer> answers, model_->Finish(requests, checkpoint));
  auto answer = answers.begin();
  for (EngineJob* job = &first; job != nullptr; job = job->next) job->answer = std::move(*answer++);
  return {};
}

}  // namespace reckv::serving
