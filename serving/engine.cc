// The threads that carry out what RequestQueue decides. Any of them takes any action, so a lone
// request is staged and run by the one thread that it woke.
//
// The cache announces loads under its own lock, so nothing here calls the cache, or drops a step,
// while it holds the engine's.
#include "reckv/engine.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/bad_alloc.h"
#include "base/config/option_table.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/units.h"
#include "hstu/backend/backend_choice.h"
#include "hstu/model.h"
#include "serving/request_cost.h"
#include "serving/request_queue.h"
#include "serving/scheduled_pages.h"

namespace reckv {
namespace {

using serving::RequestCost;
using serving::RequestQueue;
using serving::ScheduledPages;
using Reason = RequestQueue::Reason;

// Beginning a step waits for the remote store's answer.
constexpr size_t kStagersWithRemote = 5;

Time Now() { return std::chrono::steady_clock::now(); }

serving::QueueLimits LimitsOf(const Runner& runner, const KvCache* cache, const Options& options) {
  const bool on_cpu = runner.devices().is_cpu();
  return {.devices = runner.device_count(),
          .requests = static_cast<size_t>(options.max_queued_requests),
          .batch_tokens = BatchTokens(options, on_cpu),
          .max_wait = std::chrono::milliseconds(options.max_queue_ms),
          .pool_pages = cache ? static_cast<int64_t>(cache->Stats().capacity_blocks.gpu) : 0,
          .stagers = options.remote_url.empty() ? 1 : kStagersWithRemote,
          .batches_yield = on_cpu};
}

}  // namespace

class EngineCore : public std::enable_shared_from_this<EngineCore> {
 public:
  EngineCore(std::shared_ptr<ModelCore> model, std::optional<KvCache> cache, const Options& options)
      : model_(std::move(model)),
        runner_(model_->loaded().runner()),
        cache_(std::move(cache)),
        page_size_(options.page_size),
        limits_(LimitsOf(runner_, this->cache(), options)),
        pricer_(runner_, this->cache(), options),
        queue_(limits_) {}

  Status StartThreads() {
    // One more than can be busy, so that a request is shed on time.
    const size_t count = limits_.devices * RequestQueue::kMaxBatchesPerDevice + limits_.stagers + 1;
    const MutexLock lock(threads_mutex_);
    try {
      while (threads_.size() < count) threads_.emplace_back(&EngineCore::Work, this);
    } catch (const std::system_error& error) {
      return ResourceExhausted("could not start the engine's threads (%s); raise their limit",
                               error.what());
    }
    return {};
  }

  Ticket Submit(Request request, Deadline deadline, Engine::Done done) {
    Ticket ticket;
    const Status status =
        CatchingBadAlloc([&] { return Enqueue(std::move(request), deadline, done, ticket); });
    if (status.ok()) return ticket;
    {
      const MutexLock lock(mutex_);
      ++(status.code() == StatusCode::kResourceExhausted ? stats_.shed : stats_.failed);
    }
    done(status);
    return ticket;
  }

  void Cancel(uint64_t id) {
    std::shared_ptr<Step> waiting;
    {
      const MutexLock lock(mutex_);
      if (queue_.Cancel(id)) {
        jobs_.at(id)->abandoned = true;
        waiting = jobs_.at(id)->step;
      }
      work_.NotifyOne();
    }
    if (waiting) waiting->Interrupt();
  }

  EngineStats Stats() {
    const MutexLock lock(mutex_);
    EngineStats stats = stats_;
    stats.running = queue_.running();
    stats.queued = queue_.size() - stats.running;
    stats.overrun_seconds = queue_.OverrunSeconds(Now());
    return stats;
  }

  void Close() {
    {
      const MutexLock lock(mutex_);
      closing_ = true;
      work_.NotifyAll();
    }
    const MutexLock lock(threads_mutex_);
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  }

 private:
  struct Job {
    Request request;
    PreparedRequest prepared = {};  // It borrows from `request`.
    Engine::Done done = {};
    Time arrived;
    Deadline deadline;
    std::shared_ptr<Step> step = {};  // Shared only with a Cancel that interrupts it.
    std::atomic<bool> abandoned = false;
  };

  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }

  // Takes `done` only if it succeeds.
  Status Enqueue(Request request, Deadline deadline, Engine::Done& done, Ticket& ticket) {
    auto job = std::make_unique<Job>();
    job->request = std::move(request);
    job->arrived = Now();
    job->deadline = deadline;
    RECKV_ASSIGN_OR_RETURN(job->prepared, model_->Prepare(job->request, cache_.has_value()));
    const PreparedRequest& prepared = job->prepared;
    RequestQueue::Arrival arrival = {
        .deadline = deadline,
        .uses_cache = cache_ && DivCeil<int64_t>(prepared.history_tokens, page_size_) <=
                                    limits_.pool_pages / static_cast<int64_t>(limits_.devices),
        .history = Hash64(std::as_bytes(std::span(prepared.cache_tokens)),
                          cache_ && cache_->shares_prefixes() ? 0 : prepared.user)};
    std::vector<BlockPresence> blocks;
    if (arrival.uses_cache) {
      RECKV_ASSIGN_OR_RETURN(blocks, cache()->Peek(HistoryOf(runner_.config(), prepared)));
    }
    arrival.cost = pricer_.BeforeStep(prepared, blocks);
    {
      const MutexLock lock(mutex_);
      if (closing_) return Unavailable("the engine is closed; send the request to another one");
      jobs_.reserve(jobs_.size() + 1);
      arrival.id = ++last_id_;
      if (const std::optional<Reason> reason = queue_.Admit(arrival, Now()))
        return Explain(*reason);
      job->done = std::move(done);
      jobs_.emplace(arrival.id, std::move(job));
    }
    work_.NotifyOne();
    ticket.core_ = weak_from_this();
    ticket.id_ = arrival.id;
    return {};
  }

  void Work() {
    pthread_setname_np(pthread_self(), "reckv-engine");
    const MutexLock lock(mutex_);
    while (!closing_ || queue_.size() > 0) {
      const RequestQueue::Action action = queue_.Next(Now());
      // What a paused batch has yielded to may have changed.
      device_free_.NotifyAll();
      if (const auto* idle = std::get_if<RequestQueue::Idle>(&action)) {
        idle->until == Time::max() ? work_.Wait(mutex_) : work_.WaitUntil(mutex_, idle->until);
        continue;
      }
      const auto* const stage = std::get_if<RequestQueue::Stage>(&action);
      // Another thread looks after the requests that this one leaves behind.
      if (queue_.size() > queue_.running() + (stage != nullptr ? 1 : 0)) work_.NotifyOne();
      if (stage != nullptr) {
        Stage(*stage);
      } else if (const auto* run = std::get_if<RequestQueue::Run>(&action)) {
        Run(*run);
      } else {
        Drop(std::get<RequestQueue::Drop>(action));
      }
    }
    work_.NotifyAll();
  }

  void Stage(const RequestQueue::Stage& stage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Job& job = *jobs_.at(stage.id);
    Status status;
    RequestCost cost;
    std::optional<size_t> device;
    {
      const MutexUnlock unlock(mutex_);
      job.step.reset();
      Result<Step> step = Begin(job, stage);
      status = step.status();
      cost = step.ok() ? pricer_.OfStep(job.prepared, step->plan())
                       : pricer_.BeforeStep(job.prepared, {});
      if (step.ok()) {
        device = runner_.DeviceOf(*step);
        job.step = std::make_shared<Step>(*std::move(step));
      } else if (status.code() != StatusCode::kResourceExhausted) {
        LogWarning("running a request without the cache: %s", status.message());
      }
    }
    if (status.code() == StatusCode::kResourceExhausted && !stage.may_wait) {
      queue_.NoRoom(stage.id, Now());
    } else {
      queue_.Staged(stage.id, device, cost, Now());
    }
  }

  Result<Step> Begin(Job& job, const RequestQueue::Stage& stage) {
    BeginOptions options = {.queued_seconds = stage.queued_seconds,
                            .on_loaded = [this, id = stage.id] {
                              const MutexLock lock(mutex_);
                              queue_.Loaded(id);
                              work_.NotifyOne();
                            }};
    if (!stage.may_wait) options.max_wait = std::chrono::milliseconds::zero();
    const HistoryGroup alone = {{&job.prepared}};
    return BeginStep({&runner_, {&alone, 1}, cache(), job.arrived}, std::move(options));
  }

  void Run(const RequestQueue::Run& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<Job*> batch;
    batch.reserve(run.ids.size());
    for (const uint64_t id : run.ids) batch.push_back(jobs_.at(id).get());
    ++stats_.batches[std::min<size_t>(std::bit_width(batch.size() - 1), stats_.batches.size() - 1)];
    stats_.batched_requests += batch.size();
    Result<std::vector<Answer>> answers = std::vector<Answer>();
    {
      const MutexUnlock unlock(mutex_);
      answers = CatchingBadAlloc([&] { return Score(run, batch); });
    }
    const Time now = Now();
    queue_.Finished(run.ids.front(), now);
    const bool cancelled = !answers.ok() && batch.front()->abandoned;
    if (cancelled) answers = Explain(Reason::kCancelled);
    (answers.ok() ? stats_.answered : cancelled ? stats_.cancelled : stats_.failed) += batch.size();
    for (const Job* job : batch) stats_.late += answers.ok() && now > job->deadline ? 1 : 0;
    // The device goes on while this thread delivers.
    device_free_.NotifyAll();
    if (queue_.size() > queue_.running()) work_.NotifyOne();
    for (size_t i = 0; i < batch.size(); ++i)
      End(run.ids[i], answers.ok() ? Result<Answer>(std::move((*answers)[i])) : answers.status());
  }

  // Either every job has a step, or none has.
  Result<std::vector<Answer>> Score(const RequestQueue::Run& run, std::span<Job* const> jobs) {
    std::vector<PreparedRequest> requests;
    std::vector<Step*> steps;
    std::vector<HistoryGroup> groups;
    requests.reserve(jobs.size());
    for (Job* const job : jobs) {
      requests.push_back(std::move(job->prepared));
      if (!job->step) continue;
      steps.push_back(job->step.get());
      groups.push_back({{&requests.back()}});
    }
    if (steps.empty()) groups = GroupByHistory(requests, cache());

    const Batch batch = {&runner_, groups, cache(), jobs.front()->arrived};
    const ScheduledPages::Schedule schedule = {
        .device = run.device,
        .may_pause = run.may_pause,
        .pause = [this, id = run.ids.front()] { return Pause(id); },
        .resume = [this, id = run.ids.front()] { Resume(id); },
        .abandoned = &jobs.front()->abandoned};
    PageSources sources = steps.empty() ? ScratchPages(batch) : CachePages(batch, steps);
    RECKV_RETURN_IF_ERROR(
        model_->loaded().Run(batch, ScheduledPages::Wrap(std::move(sources), schedule)));
    return model_->Finish(requests);
  }

  bool Pause(uint64_t batch) {
    const MutexLock lock(mutex_);
    if (!queue_.Pause(batch, Now())) return false;
    device_free_.NotifyAll();
    if (queue_.size() > queue_.running()) work_.NotifyOne();
    return true;
  }

  void Resume(uint64_t batch) {
    const MutexLock lock(mutex_);
    while (!queue_.Resume(batch, Now())) device_free_.Wait(mutex_);
  }

  void End(uint64_t id, Result<Answer> answer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::unique_ptr<Job> job = std::move(jobs_.extract(id).mapped());
    const MutexUnlock unlock(mutex_);
    job->step = nullptr;
    std::exchange(job, nullptr)->done(std::move(answer));
  }

  void Drop(const RequestQueue::Drop& drop) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ++(drop.reason == Reason::kCancelled ? stats_.cancelled : stats_.shed);
    End(drop.id, Explain(drop.reason));
  }

  Status Explain(Reason reason) const {
    constexpr const char* kRemedy = "try again later, or elsewhere";
    if (reason == Reason::kCancelled) return Unavailable("the request was cancelled");
    if (reason == Reason::kFull) {
      return ResourceExhausted("shed, since %d requests are unanswered (max_queued_requests); %s",
                               limits_.requests, kRemedy);
    }
    if (reason == Reason::kWait) {
      return ResourceExhausted("shed, since it would wait for over %.0f ms (max_queue_ms); %s",
                               1000 * ToSeconds(limits_.max_wait), kRemedy);
    }
    return ResourceExhausted("shed, since it would miss its deadline; allow more time, or %s",
                             kRemedy);
  }

  const std::shared_ptr<ModelCore> model_;
  Runner& runner_;
  std::optional<KvCache> cache_;
  const int page_size_;
  const serving::QueueLimits limits_;
  const serving::Pricer pricer_;

  Mutex mutex_;
  CondVar work_;         // Threads that have nothing to do wait on it.
  CondVar device_free_;  // Paused batches wait on it.
  RequestQueue queue_ ABSL_GUARDED_BY(mutex_);
  // The thread that stages or runs a job uses it without the lock.
  absl::flat_hash_map<uint64_t, std::unique_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  EngineStats stats_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  Mutex threads_mutex_;
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(threads_mutex_);
};

void Ticket::Cancel() const {
  if (const std::shared_ptr<EngineCore> core = core_.lock()) core->Cancel(id_);
}

Result<Engine> Engine::Start(const Model& model, const KvCache* cache, const Options& options) {
  return CatchingBadAlloc([&]() -> Result<Engine> {
    RECKV_RETURN_IF_ERROR(ValidateEngineOptions(options));
    const std::shared_ptr<ModelCore>& core = ModelCore::Of(model);
    std::optional<KvCache> shared;
    if (cache != nullptr) {
      RECKV_RETURN_IF_ERROR(core->loaded().CheckCache(*cache));
      RECKV_ASSIGN_OR_RETURN(shared, cache->Share(cache->layout()));
    }
    Engine engine(std::make_shared<EngineCore>(core, std::move(shared), options));
    RECKV_RETURN_IF_ERROR(engine.core_->StartThreads());
    return engine;
  });
}

Ticket Engine::Submit(Request request, Deadline deadline, Done done) {
  return core_->Submit(std::move(request), deadline, std::move(done));
}

Engine::Submission Engine::Submit(Request request, Deadline deadline) {
  const auto promise = std::make_shared<std::promise<Result<Answer>>>();
  return {promise->get_future(),
          Submit(std::move(request), deadline,
                 [promise](Result<Answer> answer) { promise->set_value(std::move(answer)); })};
}

EngineStats Engine::Stats() const { return core_->Stats(); }

void Engine::Close() {
  if (core_) core_->Close();
}

}  // namespace reckv
