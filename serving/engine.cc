// The threads that carry out what RequestQueue decides. Each processor has its own, and any of them
// takes any of its actions.
//
// The cache announces loads under its own lock, so nothing here calls the cache, or drops a step,
// while it holds the engine's. Nothing that runs on the threads allocates under that lock either,
// so a request that has been admitted ends exactly once, even when memory has run out.
#include "reckv/engine.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/bad_alloc.h"
#include "base/config/option_table.h"
#include "base/mutex.h"
#include "base/status.h"
#include "serving/idle_threads.h"
#include "serving/job/job.h"
#include "serving/spare/spare_work.h"

namespace reckv {
namespace {

using serving::BatchSchedule;
using serving::EngineJob;
using serving::Phase;
using serving::PhaseTimer;
using serving::RequestCost;
using serving::RequestId;
using serving::RequestQueue;
using serving::ScheduledBatch;
using Reason = RequestQueue::Reason;

// For each device, where staging waits for the remote store or reads the weights file.
constexpr size_t kStagersThatWait = 5;

Time Now() { return std::chrono::steady_clock::now(); }

Phase LoadsIf(bool loading) { return loading ? &Timings::loads : &Timings::queue; }

void EnterAll(EngineJob* jobs, Phase phase, Time time) {
  for (; jobs != nullptr; jobs = jobs->next) jobs->timer.Enter(phase, time);
}

serving::QueueLimits LimitsOf(const serving::JobWorker& worker, const Options& options) {
  return {.devices = worker.runner().device_count(),
          .on_gpus = !worker.runner().devices().is_cpu(),
          .requests = static_cast<size_t>(options.max_queued_requests),
          .max_wait = std::chrono::milliseconds(options.max_queue_ms),
          .pool_pages = worker.pool_pages(),
          .stagers = worker.staging_waits() ? kStagersThatWait : 1};
}

}  // namespace

class EngineCore : public std::enable_shared_from_this<EngineCore> {
 public:
  EngineCore(std::shared_ptr<ModelCore> model, std::optional<KvCache> cache, const Options& options)
      : worker_(std::move(model), std::move(cache), options),
        limits_(LimitsOf(worker_, options)),
        spare_(worker_, limits_.requests, std::bind_front(&EngineCore::Unblock, this)),
        queue_(limits_) {
    for (size_t processor = 0; processor <= limits_.devices; ++processor)
      crews_.emplace_back(ThreadsFor(processor));
  }

  static serving::SpareWork& SpareWorkOf(Engine& engine) { return engine.core_->spare_; }

  Status StartThreads() {
    const MutexLock lock(threads_mutex_);
    try {
      spare_.StartThreads();
      for (size_t processor = 0; processor <= limits_.devices; ++processor) {
        for (size_t i = 0; i < ThreadsFor(processor); ++i)
          threads_.emplace_back(&EngineCore::Work, this, processor);
      }
    } catch (const std::system_error& error) {
      return ResourceExhausted("could not start the engine's threads (%s); raise their limit",
                               error.what());
    }
    return {};
  }

  Ticket Submit(Request request, Deadline deadline, Engine::Done done, Time arrived,
                Timings* timings) {
    Ticket ticket;
    PhaseTimer timer(arrived);
    timer.Enter(&Timings::compute, Now());
    Status status = CatchingBadAlloc([&] {
      return Enqueue({std::move(request), arrived, deadline, timer, timings}, done, ticket);
    });
    if (status.ok()) return ticket;
    {
      const MutexLock lock(mutex_);
      ++(status.code() == StatusCode::kResourceExhausted ? stats_.shed : stats_.failed);
    }
    if (timings != nullptr) *timings = timer.Read(Now());
    done(std::move(status));
    return ticket;
  }

  void Cancel(RequestId id) {
    std::shared_ptr<Step> waiting;
    {
      const MutexLock lock(mutex_);
      const std::optional<size_t> processor = queue_.Cancel(id);
      if (!processor) return;
      if (queue_.IsStopped(id)) {
        waiting = jobs_.at(id)->step;
        for (CondVar& turn : crews_[*processor].turns) turn.NotifyOne();
      }
      Dispatch(*processor);
    }
    if (waiting) waiting->Interrupt();
  }

  EngineStats Stats() {
    const MutexLock lock(mutex_);
    EngineStats stats = stats_;
    stats.queued = queue_.queued();
    stats.running = jobs_.size() - stats.queued;
    stats.overrun_seconds = queue_.OverrunSeconds(Now());
    stats.prefetches = spare_.Stats();
    stats.spare_tokens = spare_.computed_tokens();
    return stats;
  }

  void Close() {
    {
      const MutexLock lock(mutex_);
      closing_ = true;
      for (Crew& crew : crews_) crew.idle.WakeAll();
    }
    const MutexLock lock(threads_mutex_);
    spare_.Close();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  }

 private:
  using IdleThreads = serving::IdleThreads<RequestQueue::Action>;
  // The threads of one processor.
  struct Crew {
    explicit Crew(size_t threads) : idle(threads) {}

    IdleThreads idle;
    std::array<CondVar, BatchSchedule::kMaxBatches> turns;  // A paused batch waits on its own.
    bool wants_device = false;                              // As spare work has last been told.
    PhaseTimer unstaged_loads;  // The jobs whose loads have yet to start follow this timer.
  };
  using Counter = uint64_t EngineStats::*;

  // One more than can be busy, so that a request is shed on time.
  size_t ThreadsFor(size_t processor) const {
    const bool host = processor == limits_.devices;
    return (host ? serving::kSizeClasses : BatchSchedule::kMaxBatches + limits_.stagers) + 1;
  }

  // Takes `done` only if it succeeds.
  Status Enqueue(EngineJob submitted, Engine::Done& done, Ticket& ticket) {
    auto owned = std::make_unique<EngineJob>(std::move(submitted));
    EngineJob& job = *owned;
    RECKV_ASSIGN_OR_RETURN(RequestQueue::Arrival arrival, worker_.Prepare(job));
    job.timer.Enter(&Timings::queue, Now());

    const MutexLock lock(mutex_);
    if (closing_) return Unavailable("the engine is closed; send the request to another one");
    job.id = arrival.id = ++last_id_;
    const auto place = jobs_.emplace(job.id, nullptr).first;
    absl::Cleanup vacate = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { jobs_.erase(place); };
    const Time now = Now();
    spare_.Claim(job.prepared, arrival);
    const std::variant<size_t, Reason> admitted = queue_.Admit(arrival, now);
    if (const Reason* const reason = std::get_if<Reason>(&admitted)) return Explain(*reason);
    const size_t device = std::get<size_t>(admitted);
    spare_.use(device).AddDemand(arrival.uncached_seconds, now);
    std::move(vacate).Cancel();
    TimeUnstaged(job, device, now);
    job.done = std::move(done);
    place->second = std::move(owned);
    ticket.core_ = weak_from_this();
    ticket.id_ = job.id;

    // The history is in this core's cache, and staging it here spares waking a thread.
    if (auto stage = worker_.staging_waits() ? std::nullopt : queue_.StageAtOnce(job.id, now)) {
      if (stage->if_full == serving::IfFull::kWait) stage->if_full = serving::IfFull::kRetry;
      Stage(*stage);
    }
    Dispatch(device);
    return {};
  }

  void TimeUnstaged(EngineJob& job, size_t device, Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (job.expects_loads) return job.timer.Follow(crews_[device].unstaged_loads, now);
    job.timer.Enter(&Timings::queue, now);
  }

  void TimeStaged(RequestId id, Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (const std::optional<bool> loading = queue_.IsLoading(id))
      jobs_.at(id)->timer.Enter(LoadsIf(*loading), now);
  }

  void Unblock(RequestId id) {
    const MutexLock lock(mutex_);
    if (const std::optional<size_t> device = queue_.StopFollowing(id)) Dispatch(*device);
  }

  // The host's work takes the cores from the CPU device, and nothing from a GPU.
  void TellSpareWork(size_t processor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool on_host = processor == queue_.host();
    if (on_host && limits_.on_gpus) return;
    const bool wants = queue_.HasWork(processor);
    if (std::exchange(crews_[processor].wants_device, wants) != wants)
      spare_.use(on_host ? 0 : processor).SetWanted(wants);
  }

  // Call it whenever something has happened to a processor's requests.
  void Dispatch(size_t processor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Crew& crew = crews_[processor];
    for (const Time now = Now();;) {
      if (const std::optional<size_t> batch = queue_.Resume(processor, now))
        crew.turns[*batch].NotifyOne();
      TellSpareWork(processor);
      crew.unstaged_loads.Enter(LoadsIf(queue_.IsHeldUpByLoads(processor)), now);
      if (crew.idle.empty()) return;
      const RequestQueue::Action action = queue_.Next(processor, now);
      if (const auto* const idle = std::get_if<RequestQueue::Idle>(&action))
        return crew.idle.WakeBy(idle->until);
      crew.idle.Give(action);
    }
  }

  void Work(size_t processor) {
    pthread_setname_np(pthread_self(), "reckv-engine");
    prctl(PR_SET_TIMERSLACK, 1000);  // The default 50 µs would leave a GPU idle between batches.
    if (processor < limits_.devices) worker_.BindThreadNear(processor);
    PrepareThreadForBadAlloc();

    const MutexLock lock(mutex_);
    IdleThreads& idle = crews_[processor].idle;
    for (IdleThreads::Thread self; !closing_ || !jobs_.empty();) {
      idle.Add(self);
      Dispatch(processor);
      if (!self.task) IdleThreads::Sleep(self, mutex_);
      idle.Remove(self);
      const std::optional<RequestQueue::Action> task = std::exchange(self.task, std::nullopt);
      if (!task) continue;
      if (const auto* const stage = std::get_if<RequestQueue::Stage>(&*task)) {
        Stage(*stage);
      } else if (const auto* const run = std::get_if<RequestQueue::Run>(&*task)) {
        Run(*run);
      } else if (const auto* const drop = std::get_if<RequestQueue::Drop>(&*task)) {
        EngineJob* const job = jobs_.at(drop->id).get();
        job->next = nullptr;
        EndDropped(job, drop->reason);
      }
    }
    TellSpareWork(processor);
    for (Crew& crew : crews_) crew.idle.WakeAll();
  }

  void Stage(RequestQueue::Stage stage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    EngineJob& job = *jobs_.at(stage.id);
    TellSpareWork(stage.device);
    serving::DeviceUse& use = spare_.use(stage.device);
    if (use.holds_pages()) stage.if_full = serving::IfFull::kRetry;
    job.timer.Enter(LoadsIf(stage.replans || worker_.StagingWaitsFor(job)), Now());
    std::optional<RequestCost> cost;
    try {
      const MutexUnlock unlock(mutex_);
      cost = worker_.Stage(job, stage, [this, stage] {
        const MutexLock lock(mutex_);
        queue_.Loaded(stage.id, stage.replans);
        TimeStaged(stage.id, Now());
        Dispatch(stage.device);
      });
    } catch (const std::bad_alloc&) {
      const MutexUnlock unlock(mutex_);
      job.step.reset();
      cost = worker_.UncachedCost(job);
    }
    const Time now = Now();
    if (cost) {
      queue_.Staged(stage.id, job.step != nullptr, *cost, now);
      return TimeStaged(stage.id, now);
    }
    queue_.NoRoom(stage.id, now);
    TimeUnstaged(job, stage.device, now);
    if (use.holds_pages()) use.MakeRoom();
  }

  void Run(const RequestQueue::Run& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ScheduledBatch& batch = queue_.batch(run);
    EngineJob* jobs = nullptr;
    EngineJob** end = &jobs;
    for (const auto& [id, request] : batch.requests) {
      *end = jobs_.at(id).get();
      end = &(*end)->next;
    }
    *end = nullptr;
    const bool on_host = run.processor == queue_.host();
    // A GPU starts on a batch only when it has finished the one before, which is known afterwards.
    if (batch.state != ScheduledBatch::State::kBehind || batch.pauses())
      EnterAll(jobs, &Timings::compute, Now());
    Status status = on_host ? Finish(*jobs, batch.pauses() ? &run : nullptr) : RunPass(*jobs, run);
    EnterAll(jobs, &Timings::compute, batch.resumed_at);
    const bool stopped = batch.stopped && !status.ok();
    const Reason why = batch.requests.oldest().cancelled ? Reason::kCancelled : Reason::kDeadline;
    queue_.Finished(run, status.ok(), Now());
    if (status.ok() && !on_host && RemoveFinishingApart(jobs)) Dispatch(queue_.host());
    if (jobs == nullptr) return;

    Dispatch(run.processor);  // The device goes on while this thread ranks and delivers.
    if (stopped) return EndDropped(jobs, why);
    if (status.ok() && !on_host) status = Finish(*jobs, nullptr);
    End(jobs, status.ok() ? &EngineStats::answered : &EngineStats::failed, [&] { return status; });
  }

  Status RunPass(EngineJob& jobs, const RequestQueue::Run& run)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const ScheduledBatch& batch = queue_.batch(run);
    const size_t count = batch.requests.size();
    ++stats_.batches[std::min<size_t>(std::bit_width(count - 1), stats_.batches.size() - 1)];
    stats_.batched_requests += count;
    for (EngineJob* job = &jobs; job != nullptr; job = job->next) job->batch_size = count;

    const auto await_load = [&] { AwaitLoad(run); };
    const auto await_turn = [&] { return AwaitTurn(run, jobs); };
    const auto enter = [&](Phase phase) { EnterAll(&jobs, phase, Now()); };
    const serving::ScheduledPages::Schedule schedule = {
        .device = run.processor,
        .pauses = batch.pauses(),
        .overlapped = batch.state == ScheduledBatch::State::kBehind,
        .await_load = await_load,
        .await_turn = await_turn,
        .enter = enter};
    // The CPU can pause at any layer. A GPU's layers are queued ahead, so it pauses between passes.
    const int turns = limits_.on_gpus ? 1 : worker_.runner().config().num_layers;
    const double slice_seconds = batch.size_class > 0 || batch.may_grow
                                     ? turns * batch.requests.oldest().work().turn_seconds
                                     : 0;
    const MutexUnlock unlock(mutex_);
    return CatchingBadAlloc([&] { return worker_.RunPass(jobs, schedule, slice_seconds); });
  }

  // Long work yields, and can be stopped, as the batch `pausing`.
  Status Finish(EngineJob& jobs, const RequestQueue::Run* pausing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const MutexUnlock unlock(mutex_);
    return CatchingBadAlloc([&] {
      return worker_.Finish(jobs, [&] {
        return pausing == nullptr || AwaitTurn(*pausing, jobs) ? Status()
                                                               : Unavailable("it was stopped");
      });
    });
  }

  // Those jobs are the host's from now on. True if there were any.
  static bool RemoveFinishingApart(EngineJob*& jobs) {
    bool removed = false;
    for (EngineJob** link = &jobs; *link != nullptr;) {
      if ((*link)->finishes_apart) {
        (*link)->timer.Enter(&Timings::queue, Now());
        *link = (*link)->next;
        removed = true;
      } else {
        link = &(*link)->next;
      }
    }
    return removed;
  }

  void AwaitLoad(const RequestQueue::Run& run) {
    const MutexLock lock(mutex_);
    queue_.AwaitLoad(run, Now());
    if (!queue_.batch(run).computes()) Dispatch(run.processor);
  }

  // False if the batch, whose only job this is, has been stopped.
  bool AwaitTurn(const RequestQueue::Run& run, EngineJob& job) {
    const MutexLock lock(mutex_);
    const ScheduledBatch& batch = queue_.batch(run);
    const Time now = Now();
    job.timer.Enter(&Timings::queue, now);
    queue_.AwaitTurn(run, now);
    Dispatch(run.processor);
    while (!batch.computes() && !batch.stopped) crews_[run.processor].turns[run.index].Wait(mutex_);
    job.timer.Enter(&Timings::compute, Now());
    return !batch.stopped;
  }

  void EndDropped(EngineJob* jobs, Reason reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    End(jobs, reason == Reason::kCancelled ? &EngineStats::cancelled : &EngineStats::shed,
        [&] { return Explain(reason); });
  }

  // Counts a chain of jobs, and gives each its answer, or else the `failure`.
  void End(EngineJob* jobs, Counter counter, absl::FunctionRef<Status()> failure)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool answered = counter == &EngineStats::answered;
    const Time now = Now();
    for (EngineJob* job = jobs; job != nullptr; job = job->next) {
      job->answer.timings = job->timer.Read(now);
      job->answer.timings.batch_size = job->batch_size;
      ++(stats_.*counter);
      stats_.late += answered && now > job->deadline ? 1 : 0;
      stats_.non_finite += answered && job->non_finite ? 1 : 0;
      // The chain owns it from here.
      [[maybe_unused]] const EngineJob* const same = jobs_.extract(job->id).mapped().release();
    }
    const MutexUnlock unlock(mutex_);
    while (jobs != nullptr) {
      std::unique_ptr<EngineJob> job(std::exchange(jobs, jobs->next));
      const Engine::Done done = std::move(job->done);
      if (job->timings != nullptr) *job->timings = job->answer.timings;
      Result<Answer> answer =
          answered ? Result<Answer>(std::move(job->answer)) : CatchingBadAlloc(failure);
      job = nullptr;  // Its pages and its memory are free before anyone hears of its end.
      done(std::move(answer));
    }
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

  serving::JobWorker worker_;
  const serving::QueueLimits limits_;
  serving::SpareWork spare_;

  Mutex mutex_;
  RequestQueue queue_ ABSL_GUARDED_BY(mutex_);
  std::deque<Crew> crews_ ABSL_GUARDED_BY(mutex_);  // One for each processor.
  // The thread that stages or runs a job uses it without the lock.
  std::unordered_map<RequestId, std::unique_ptr<EngineJob>> jobs_ ABSL_GUARDED_BY(mutex_);
  RequestId last_id_ ABSL_GUARDED_BY(mutex_) = 0;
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

Ticket Engine::Submit(Request request, Deadline deadline, Done done, std::optional<Time> arrived,
                      Timings* timings) {
  return core_->Submit(std::move(request), deadline, std::move(done), arrived ? *arrived : Now(),
                       timings);
}

Engine::Submission Engine::Submit(Request request, Deadline deadline) {
  const auto promise = std::make_shared<std::promise<Result<Answer>>>();
  return {promise->get_future(),
          Submit(std::move(request), deadline,
                 [promise](Result<Answer> answer) { promise->set_value(std::move(answer)); })};
}

Status Engine::Prefetch(Request request, std::optional<Time> arrived) {
  return CatchingBadAlloc([&] {
    return EngineCore::SpareWorkOf(*this).Add(std::move(request), arrived ? *arrived : Now(),
                                              /*announced=*/true);
  });
}

serving::SpareWork& serving::SpareWorkOf(Engine& engine) { return EngineCore::SpareWorkOf(engine); }

EngineStats Engine::Stats() const { return core_->Stats(); }

void Engine::Close() {
  if (core_) core_->Close();
}

}  // namespace reckv
