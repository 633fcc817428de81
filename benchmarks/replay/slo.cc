#include "benchmarks/replay/slo.h"

#include <algorithm>
#include <map>

#include "base/log.h"
#include "base/status.h"
#include "benchmarks/common/progress.h"
#include "benchmarks/scenarios/check.h"
#include "benchmarks/scratch/scratch_cache.h"
#include "benchmarks/workload/traffic.h"
#include "cli/program.h"
#include "runtime/cache_core.h"

namespace reckv::bench {
namespace {

class RateSearch {
 public:
  RateSearch(const Settings& settings, const Workload& workload, const BenchModel& model,
             const Options& options)
      : settings_(settings),
        workload_(workload),
        model_(model),
        options_(options),
        cap_(options, model.shape.config),
        first_(settings.workload.warmup_requests),
        requests_(workload.visits.size() - first_) {}

  Result<SloSearch> Run() && {
    RECKV_RETURN_IF_ERROR(ComputeReferences());
    // The two searches take turns, so that noise affects them alike.
    for (int step = 0; step < LoadCurve::kSteps; ++step) {
      RECKV_RETURN_IF_ERROR(Narrow(found_.cached, /*cached=*/true, step));
      RECKV_RETURN_IF_ERROR(Narrow(found_.uncached, /*cached=*/false, step));
    }
    return std::move(found_);
  }

 private:
  Request RequestAt(size_t index) const {
    Request request;
    workload_.Fill(workload_.visits[index], cap_, request);
    return request;
  }

  // The ends of equal parts of the run.
  Status ComputeReferences() {
    const int wanted = settings_.workload.check_requests;
    found_.checked_requests =
        std::min<size_t>(wanted < 0 ? kUsualChecksInATrial : wanted, requests_);
    for (size_t part = 1; part <= found_.checked_requests; ++part) {
      const size_t index = part * requests_ / found_.checked_requests - 1;
      const Request request = RequestAt(first_ + index);
      RECKV_ASSIGN_OR_RETURN(references_[index], model_.forward_nokvcache({&request, 1}));
    }
    return {};
  }

  Status Narrow(LoadCurve& curve, bool cached, int step) {
    RECKV_ASSIGN_OR_RETURN(const LoadTrial trial, Try(cached, curve.RateOf(step)));
    curve.Add(step, trial);
    return {};
  }

  Result<LoadTrial> Try(bool cached, double rate) {
    progress_.Starting("%s the cache, %s", cached ? "with" : "without",
                       rate > 0 ? absl::StrFormat("at %.4g requests/s", rate) : "at capacity");
    std::optional<ScratchCache> scratch;
    std::optional<Deployment> deployment;
    if (cached) {
      RECKV_ASSIGN_OR_RETURN(ScratchCache opened, ScratchCache::Open(options_, model_.kv_layout()));
      deployment.emplace(workload_, model_, scratch.emplace(std::move(opened)).cache(), options_);
    }
    uint64_t tokens = 0;
    uint64_t computed = 0;
    std::map<size_t, Answer> kept;
    OfferedLoad load = TrialLoad(settings_, requests_, rate);
    if (!cached) load.prefetch_lead_ms = 0;
    load.make = [&](size_t index) { return RequestAt(first_ + index); };
    load.inspect = [&](size_t index, Answer& answer) {
      const Visit& visit = workload_.visits[first_ + index];
      tokens += model_.shape.config.Tokens(visit.events - cap_.DroppedEvents(visit.events));
      computed += answer.tokens.computed;
      if (references_.contains(index)) kept[index] = std::move(answer);
    };
    RECKV_ASSIGN_OR_RETURN(const LoadResult result,
                           deployment ? SendCached(*deployment, load) : SendUncached(load));
    const Prefetches prefetches = deployment ? deployment->StopEngine() : Prefetches();
    RECKV_RETURN_IF_ERROR(Check(kept));
    if (scratch) {
      found_.stats = scratch->cache().Stats();
      RECKV_RETURN_IF_ERROR(scratch->Close());
    }
    LoadTrial trial = JudgeTrial(load, result);
    if (cached)
      trial.hit_rate =
          HitRate({.computed = computed}, {.tokens = tokens}, prefetches.computed_tokens);
    if (load.prefetch_lead_ms > 0) trial.prefetches = prefetches;
    trial.computed_ahead = Share(prefetches.computed_tokens, tokens);
    return trial;
  }

  Result<LoadResult> SendUncached(const OfferedLoad& load) const {
    RECKV_ASSIGN_OR_RETURN(Engine engine, Engine::Start(model_, nullptr, options_));
    return SendLoad(engine, load);
  }

  Result<LoadResult> SendCached(Deployment& deployment, const OfferedLoad& load) const {
    RECKV_RETURN_IF_ERROR(WarmUp(deployment));
    const auto term_from = [&](size_t index) -> Result<EngineTerm> {
      RECKV_ASSIGN_OR_RETURN(const size_t end, deployment.Enter(first_ + index));
      RECKV_ASSIGN_OR_RETURN(Engine* const engine, deployment.StartEngine());
      return EngineTerm{engine, end - first_};
    };
    return SendLoad(term_from, load);
  }

  // Only the histories matter. Each is written down before the next, as in a long, calm run.
  Status WarmUp(Deployment& deployment) const {
    for (size_t index = 0; index < first_; ++index) {
      RECKV_RETURN_IF_ERROR(deployment.Enter(index).status());
      Request request = RequestAt(index);
      request.candidates.clear();
      KvCache& cache = deployment.cache();
      RECKV_RETURN_IF_ERROR(model_.forward_with_kvcache({&request, 1}, cache).status());
      CacheCore::Of(cache).DrainWriteBacks();
    }
    return {};
  }

  Status Check(const std::map<size_t, Answer>& kept) {
    for (const auto& [index, answer] : kept) {
      const Result<double> error =
          CheckLogits({&answer, 1}, references_.at(index), ToleranceOf(options_, model_.device()));
      if (!error.ok()) return error.status().At(absl::StrFormat("request %d", first_ + index + 1));
      found_.max_abs_error = std::max(found_.max_abs_error, *error);
    }
    return {};
  }

  const Settings& settings_;
  const Workload& workload_;
  const BenchModel& model_;
  const Options& options_;
  const HistoryCap cap_;
  const size_t first_;  // The first request that counts.
  const size_t requests_;
  std::map<size_t, std::vector<Answer>> references_;
  Progress progress_;
  SloSearch found_;
};

}  // namespace

void LoadCurve::Add(int step, const LoadTrial& trial) {
  if (step == 0) {
    capacity = trial.rate;
    return;
  }
  if (trial.within_slo) rate = trial.rate;
  trials.insert(std::ranges::upper_bound(trials, trial.rate, {}, &LoadTrial::rate), trial);
}

OfferedLoad TrialLoad(const Settings& settings, size_t requests, double rate) {
  // Enough to fill batches, and to keep a disk and the device busy together.
  constexpr size_t kClientsAtCapacity = 32;
  return {
      .requests = requests,
      .rate = rate,
      .prefetch_lead_ms = rate > 0 ? settings.workload.prefetch_lead_ms : 0,
      .clients = std::min<size_t>(kClientsAtCapacity, settings.chosen.options.max_queued_requests),
      .seed = settings.seed,
      .slow_ms = settings.workload.slo_ms,
      // Enough beyond the p99 that its figure means something.
      .most_slow = rate > 0 ? std::max<size_t>(requests / 20, 8) : SIZE_MAX};
}

LoadTrial JudgeTrial(const OfferedLoad& load, const LoadResult& result) {
  const std::vector<double> answered = result.Answered();
  const auto in_time = static_cast<size_t>(
      std::ranges::count_if(answered, [&](double ms) { return ms <= load.slow_ms; }));
  return {.rate = load.rate > 0 ? load.rate : static_cast<double>(answered.size()) / result.seconds,
          .latency = Summarize(answered.empty() ? std::vector{0.0} : answered),
          .requests = answered.size(),
          .within_slo = 100 * in_time >= 99 * load.requests};
}

void WarnOfShortTrials(const WorkloadSettings& settings, size_t requests, double rate, int parts) {
  // A backlog that grows slowly needs time to use up the lead and reach the limit.
  constexpr double kLimitsInATrial = 20;
  const double wanted =
      kLimitsInATrial * rate * (settings.slo_ms + settings.prefetch_lead_ms) / 1000;
  if (static_cast<double>(requests) < wanted)
    LogWarning("trials this short may overstate the rate; give at least %.0f requests",
               wanted * parts);
}

Result<SloSearch> FindRatesWithinSlo(const Settings& settings, const Workload& workload,
                                     const BenchModel& model, Options& options) {
  const Options asked = options;
  {
    // Bad options are bad input, and what fails later is a failed run.
    RECKV_ASSIGN_OR_RETURN(const ScratchCache first, ScratchCache::Open(asked, model.kv_layout()));
    options = first.options();
  }
  cli::StartLog(options);
  const size_t timed = workload.visits.size() - settings.workload.warmup_requests;
  if (timed < kRequestsForAP99)
    LogWarning("the p99 of %d requests is mostly chance; give at least %d", timed,
               kRequestsForAP99);
  Result<SloSearch> found = RateSearch(settings, workload, model, asked).Run();
  if (!found.ok()) return Unavailable("%s", found.status().message());
  WarnOfShortTrials(settings.workload, timed, found->cached.rate);
  return found;
}

}  // namespace reckv::bench
