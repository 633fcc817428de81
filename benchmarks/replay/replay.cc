#include "benchmarks/replay/replay.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>
#include <utility>

#include "base/status.h"
#include "benchmarks/common/progress.h"
#include "benchmarks/scenarios/check.h"
#include "benchmarks/scratch/scratch_cache.h"
#include "cli/program.h"
#include "runtime/cache_core.h"

namespace reckv::bench {
namespace {

using Clock = std::chrono::steady_clock;

double Ms(Duration duration) { return 1000 * ToSeconds(duration); }

class Replayer {
 public:
  Replayer(const WorkloadSettings& settings, const Workload& workload, const BenchModel& model,
           KvCache& cache, const Options& options)
      : settings_(settings),
        workload_(workload),
        model_(model),
        cache_(cache),
        deployment_(workload, model, cache, options),
        cap_(options, model.shape.config),
        tolerance_(ToleranceOf(options, model.device())),
        first_(settings.warmup_requests),
        lead_(FromSeconds(settings.prefetch_lead_ms / 1000)) {
    const size_t requests = workload.visits.size() - first_;
    replay_.timings.resize(requests);
    // The ends of equal parts of the run.
    const size_t checks = RequestsToCheck(settings, requests);
    for (size_t part = 1; part <= checks; ++part) kept_[first_ + part * requests / checks - 1];
  }

  Result<Replay> Run() && {
    Request request;
    workload_.Fill(workload_.visits.front(), cap_, request);
    // The first pass of a process also maps the weights and allocates.
    RECKV_RETURN_IF_ERROR(model_.forward_nokvcache({&request, 1}).status());
    RECKV_RETURN_IF_ERROR(SendAll(0, first_));
    const CacheStats warm = cache_.Stats();
    RECKV_RETURN_IF_ERROR(SendAndCheckInTurns());
    if (announces()) replay_.prefetches = deployment_.StopEngine();
    CacheCore::Of(cache_).DrainWriteBacks();
    replay_.stats = cache_.Stats();
    Sum(warm);
    return std::move(replay_);
  }

 private:
  bool announces() const { return settings_.prefetch_lead_ms > 0; }
  // A request is due by the clock alone, however late the ones before it have run.
  Time DueAt(size_t index) const {
    return start_ + lead_ + FromSeconds((index - first_) / settings_.rate);
  }

  // The uncached passes run alone between parts of the run, while its clock stands still. Senders
  // fall idle at the end of a part, so the more there are, the longer the parts. Timed
  // announcements make it one part, since each pause would give them an idle device.
  Status SendAndCheckInTurns() {
    const size_t shortest_part = announces() && settings_.rate > 0
                                     ? workload_.visits.size()
                                     : 16 * static_cast<size_t>(settings_.concurrency - 1);
    start_ = Clock::now();
    for (size_t begin = first_, end = 0; begin < workload_.visits.size(); begin = end) {
      const auto last = kept_.lower_bound(begin + shortest_part);
      end = last != kept_.end() ? last->first + 1 : workload_.visits.size();
      RECKV_RETURN_IF_ERROR(SendAll(begin, end));
      const Time paused = Clock::now();
      replay_.seconds = ToSeconds(paused - start_);
      RECKV_RETURN_IF_ERROR(Check(begin, end));
      start_ += Clock::now() - paused;
    }
    return {};
  }

  Status SendAll(size_t begin, size_t end) {
    while (begin < end) {
      RECKV_ASSIGN_OR_RETURN(const size_t next_release, deployment_.Enter(begin));
      const size_t stop = std::min(next_release, end);
      RECKV_RETURN_IF_ERROR(SendWithinRelease(std::exchange(begin, stop), stop));
    }
    return {};
  }

  // Spare work yields only to an engine's requests, so requests that are announced go through one.
  Status SendWithinRelease(size_t begin, size_t end) {
    Engine* engine = nullptr;
    if (announces() && begin >= first_) {
      RECKV_ASSIGN_OR_RETURN(engine, deployment_.StartEngine());
    }
    next_ = begin;
    std::vector<std::future<Status>> threads;
    threads.reserve(settings_.concurrency + 1);
    if (engine != nullptr && settings_.rate > 0) {
      threads.push_back(
          std::async(std::launch::async, &Replayer::Announce, this, engine, begin, end));
    }
    for (int i = 0; i < settings_.concurrency; ++i) {
      threads.push_back(
          std::async(std::launch::async, &Replayer::Send, this, engine, end, /*logs=*/i == 0));
    }
    for (std::future<Status>& thread : threads) RECKV_RETURN_IF_ERROR(thread.get());
    return {};
  }

  Status Fail(const Status& failure, size_t index) {
    failed_ = true;
    return failure.At(absl::StrFormat("request %d", index + 1));
  }

  Status Announce(Engine* engine, size_t begin, size_t end) {
    for (size_t i = begin; i < end && !failed_; ++i) {
      Request request;
      workload_.Fill(workload_.visits[i], cap_, request);
      std::this_thread::sleep_until(DueAt(i) - lead_);
      if (const Status status = engine->Prefetch(std::move(request)); !status.ok())
        return Fail(status, i);
    }
    return {};
  }

  Result<std::vector<Answer>> Serve(Engine* engine, const Request& request) {
    if (engine == nullptr) return model_.forward_with_kvcache({&request, 1}, deployment_.cache());
    RECKV_ASSIGN_OR_RETURN(Answer answer, engine->Submit(request).answer.get());
    return std::vector{std::move(answer)};
  }

  Status Send(Engine* engine, size_t end, bool logs) {
    const bool open_loop = settings_.rate > 0 && end > first_;
    Request request;
    for (size_t i = next_++; i < end && !failed_; i = next_++) {
      if (logs) progress_.Starting("request %d of %d", i + 1, workload_.visits.size());
      workload_.Fill(workload_.visits[i], cap_, request);
      if (open_loop) {
        std::this_thread::sleep_until(DueAt(i));
      } else if (engine != nullptr) {
        if (const Status status = engine->Prefetch(request); !status.ok()) return Fail(status, i);
        std::this_thread::sleep_for(lead_);
      }
      const Time begun = Clock::now();
      Result<std::vector<Answer>> answers = Serve(engine, request);
      const Time ended = Clock::now();
      if (!answers.ok()) return Fail(answers.status(), i);
      if (i >= first_) {
        const int64_t tokens = model_.shape.config.Tokens(std::ssize(request.items));
        replay_.timings[i - first_] = {.history_tokens = static_cast<int32_t>(tokens),
                                       .queued_ms = open_loop ? Ms(begun - DueAt(i)) : 0,
                                       .served_ms = Ms(ended - begun)};
      }
      if (const auto kept = kept_.find(i); kept != kept_.end()) kept->second = *std::move(answers);
      // So that what a serial run finds in each tier does not depend on a race.
      if (!open_loop && settings_.concurrency == 1) CacheCore::Of(cache_).DrainWriteBacks();
    }
    return {};
  }

  void Sum(const CacheStats& warm) {
    const size_t requests = replay_.timings.size();
    std::vector<double> latencies_ms;
    latencies_ms.reserve(requests);
    for (const Replay::Timing& timing : replay_.timings) {
      latencies_ms.push_back(timing.queued_ms + timing.served_ms);
      replay_.queued_ms += timing.queued_ms / requests;
    }
    replay_.latency = Summarize(std::move(latencies_ms));
    replay_.stall_ms = (replay_.stats.stall_us - warm.stall_us) / 1000.0 / requests;
    for (const TokenSource& source : kTokenSources) {
      replay_.tokens.*source.tokens =
          replay_.stats.tokens.*source.tokens - warm.tokens.*source.tokens;
    }
  }

  Status Check(size_t begin, size_t end) {
    Request request;
    for (auto kept = kept_.lower_bound(begin); kept != kept_.lower_bound(end); ++kept) {
      const auto& [index, answers] = *kept;
      progress_.Starting("no_cache, request %d of %d", ++replay_.checked_requests, kept_.size());
      workload_.Fill(workload_.visits[index], cap_, request);
      const Time begun = Clock::now();
      RECKV_ASSIGN_OR_RETURN(const std::vector<Answer> reference,
                             model_.forward_nokvcache({&request, 1}));
      Replay::Timing& timing = replay_.timings[index - first_];
      uncached_ms_ += timing.uncached_ms.emplace(Ms(Clock::now() - begun));
      served_ms_ += timing.served_ms;
      const Result<double> error = CheckLogits(answers, reference, tolerance_);
      if (!error.ok()) return error.status().At(absl::StrFormat("request %d", index + 1));
      replay_.max_abs_error = std::max(replay_.max_abs_error.value_or(0), *error);
      replay_.speed_up = uncached_ms_ / served_ms_;
    }
    return {};
  }

  const WorkloadSettings& settings_;
  const Workload& workload_;
  const BenchModel& model_;
  KvCache& cache_;
  Deployment deployment_;
  const HistoryCap cap_;
  const double tolerance_;
  const size_t first_;  // The first request that counts.
  const Duration lead_;
  Progress progress_;
  Time start_;
  double uncached_ms_ = 0;  // The checked requests' total time without the cache.
  double served_ms_ = 0;    // The checked requests' total time with it.
  std::atomic<size_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  // Each element of these two is written by the one sender that took its request.
  std::map<size_t, std::vector<Answer>> kept_;
  Replay replay_;
};

}  // namespace

size_t RequestsToCheck(const WorkloadSettings& settings, size_t requests) {
  const size_t usual = std::clamp<size_t>(requests / 10, 8, 100);
  return std::min<size_t>(settings.check_requests < 0 ? usual : settings.check_requests, requests);
}

Result<Replay> RunReplay(const WorkloadSettings& settings, const Workload& workload,
                         const BenchModel& model, Options& options) {
  RECKV_ASSIGN_OR_RETURN(ScratchCache scratch, ScratchCache::Open(options, model.kv_layout()));
  options = scratch.options();
  cli::StartLog(options);
  Result<Replay> replay = Replayer(settings, workload, model, scratch.cache(), options).Run();
  if (!replay.ok()) return Unavailable("%s", replay.status().message());
  RECKV_RETURN_IF_ERROR(scratch.Close());
  return replay;
}

}  // namespace reckv::bench
