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
#include "serving/request_cost.h"
#include "serving/request_queue.h"

namespace reckv {
namespace {

using serving::RequestCost;
using serving::RequestQueue;
using Reason = RequestQueue::Reason;

// Beginning a step waits for the remote store's answer.
constexpr size_t kStagersWithRemote = 5;

Time Now() { return std::chrono::steady_clock::now(); }

serving::QueueLimits LimitsOf(const Ranker& ranker, const KvCache* cache, const Options& options) {
  return {.devices = ranker.devices(),
          .requests = static_cast<size_t>(options.max_queued_requests),
          .batch_tokens = BatchTokens(options, ranker.on_cpu()),
          .max_wait = std::chrono::milliseconds(options.max_queue_ms),
          .pool_pages = cache ? static_cast<int64_t>(cache->Stats().capacity_blocks.gpu) : 0,
          .stagers = options.remote_url.empty() ? 1 : kStagersWithRemote,
          .passes_yield = ranker.on_cpu()};
}

}  // namespace

class EngineCore : public std::enable_shared_from_this<EngineCore> {
 public:
  EngineCore(std::shared_ptr<Ranker> ranker, std::optional<KvCache> cache, const Options& options)
      : ranker_(std::move(ranker)),
        cache_(std::move(cache)),
        page_size_(options.page_size),
        limits_(LimitsOf(*ranker_, this->cache(), options)),
        pricer_(*ranker_, this->cache(), options),
        queue_(limits_) {}

  Status StartThreads() {
    // One more than can be busy, so that a request is shed on time.
    const size_t count = limits_.devices * RequestQueue::kMaxPassesPerDevice + limits_.stagers + 1;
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
        CatchingBadAlloc([&] { return Enqueue(request, deadline, done, ticket); });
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
    RequestShape shape;
    Engine::Done done;
    Time arrived;
    Deadline deadline;
    std::shared_ptr<Step> step = {};  // Shared only with a Cancel that interrupts it.
    std::atomic<bool> abandoned = false;
  };

  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }
  History HistoryOf(const Request& request, const RequestShape& shape) const {
    return {.user = request.user, .tokens = shape.tokens, .window = ranker_->config().form.window};
  }

  // Takes `request` and `done` only if it succeeds.
  Status Enqueue(Request& request, Deadline deadline, Engine::Done& done, Ticket& ticket) {
    auto job = std::unique_ptr<Job>(new Job{.arrived = Now(), .deadline = deadline});
    RECKV_ASSIGN_OR_RETURN(job->shape, ranker_->Check(request));
    const std::vector<uint64_t>& tokens = job->shape.tokens;
    RequestQueue::Arrival arrival = {
        .deadline = deadline,
        .uses_cache = cache_ && DivCeil<int64_t>(std::ssize(tokens), page_size_) <=
                                    limits_.pool_pages / static_cast<int64_t>(limits_.devices),
        .history = Hash64(std::as_bytes(std::span(tokens)),
                          cache_ && cache_->shares_prefixes() ? 0 : request.user)};
    std::vector<BlockPresence> blocks;
    if (arrival.uses_cache) {
      RECKV_ASSIGN_OR_RETURN(blocks, cache()->Peek(HistoryOf(request, job->shape)));
    }
    arrival.cost = pricer_.BeforeStep(job->shape, blocks);
    {
      const MutexLock lock(mutex_);
      if (closing_) return Unavailable("the engine is closed; send the request to another one");
      jobs_.reserve(jobs_.size() + 1);
      arrival.id = ++last_id_;
      if (const std::optional<Reason> reason = queue_.Admit(arrival, Now()))
        return Explain(*reason);
      job->request = std::move(request);
      job->done = std::move(done);
      jobs_.emplace(arrival.id, std::move(job));
    }
    work_.NotifyOne();
    ticket.core_ = weak_from_this();
    ticket.id_ = arrival.id;
    return {};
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

  void Work() {
    pthread_setname_np(pthread_self(), "reckv-engine");
    const MutexLock lock(mutex_);
    while (!closing_ || queue_.size() > 0) {
      const RequestQueue::Action action = queue_.Next(Now());
      // What a paused pass has yielded to may have changed.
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

  void Drop(const RequestQueue::Drop& drop) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ++(drop.reason == Reason::kCancelled ? stats_.cancelled : stats_.shed);
    End(drop.id, Explain(drop.reason));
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
      cost =
          step.ok() ? pricer_.OfStep(job.shape, step->plan()) : pricer_.BeforeStep(job.shape, {});
      if (step.ok()) {
        device = ranker_->DeviceOf(*step);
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

  Result<Step> Begin(const Job& job, const RequestQueue::Stage& stage) {
    BeginOptions options = {.cost = ranker_->Cost(job.shape),
                            .arrived = job.arrived,
                            .handles_inputs = true,
                            .queued_seconds = stage.queued_seconds,
                            .on_loaded = [this, id = stage.id] {
                              const MutexLock lock(mutex_);
                              queue_.Loaded(id);
                              work_.NotifyOne();
                            }};
    if (!stage.may_wait || !options.cost) options.max_wait = std::chrono::milliseconds::zero();
    const History history = HistoryOf(job.request, job.shape);
    return cache()->Begin({&history, 1}, options);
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

  void End(uint64_t id, Result<Answer> answer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::unique_ptr<Job> job = std::move(jobs_.extract(id).mapped());
    const MutexUnlock unlock(mutex_);
    job->step = nullptr;
    std::exchange(job, nullptr)->done(std::move(answer));
  }

  Result<std::vector<Answer>> Score(const RequestQueue::Run& run, std::span<Job* const> jobs) {
    std::vector<Request> batch;
    std::vector<Step*> steps;
    for (Job* const job : jobs) {
      batch.push_back(std::move(job->request));
      if (job->step) steps.push_back(job->step.get());
    }
    const auto pause = [&](absl::FunctionRef<void()> wait) { PauseFor(run.ids.front(), wait); };
    const BetweenLayers between_layers = pause;
    const StagedBatch staged = {steps, run.device, jobs.front()->arrived,
                                run.may_pause ? &between_layers : nullptr,
                                &jobs.front()->abandoned};
    return ranker_->Score(batch, cache(), &staged);
  }

  void PauseFor(uint64_t pass, absl::FunctionRef<void()> wait) {
    const MutexLock lock(mutex_);
    const bool paused = queue_.Pause(pass, Now());
    if (paused) device_free_.NotifyAll();
    if (paused && queue_.size() > queue_.running()) work_.NotifyOne();
    {
      const MutexUnlock unlock(mutex_);
      wait();
    }
    while (paused && !queue_.Resume(pass, Now())) device_free_.Wait(mutex_);
  }

  const std::shared_ptr<Ranker> ranker_;
  std::optional<KvCache> cache_;
  const int page_size_;
  const serving::QueueLimits limits_;
  const serving::Pricer pricer_;

  Mutex mutex_;
  CondVar work_;         // For threads that have nothing to do.
  CondVar device_free_;  // For paused passes.
  RequestQueue queue_ ABSL_GUARDED_BY(mutex_);
  // The thread that stages or runs one uses it without the lock.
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
    const std::shared_ptr<Ranker> ranker = Ranker::Share(model);
    std::optional<KvCache> shared;
    if (cache != nullptr) {
      RECKV_RETURN_IF_ERROR(ranker->CheckCache(*cache));
      RECKV_ASSIGN_OR_RETURN(shared, cache->Share(cache->layout()));
    }
    Engine engine(std::make_shared<EngineCore>(ranker, std::move(shared), options));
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
