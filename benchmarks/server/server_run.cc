#include "benchmarks/server/server_run.h"

#include <algorithm>
#include <map>

#include "base/log.h"
#include "base/status.h"
#include "base/time.h"
#include "benchmarks/common/progress.h"
#include "benchmarks/scenarios/check.h"
#include "benchmarks/workload/traffic.h"
#include "cli/program.h"

namespace reckv::bench {
namespace {

class ServerDriver {
 public:
  ServerDriver(const Settings& settings, const ServerLoad& load, RemoteModel& server)
      : settings_(settings),
        wanted_(settings.workload),
        load_(load),
        server_(server),
        first_(wanted_.warmup_requests),
        timed_(load.workload.visits.size() - first_),
        run_{.url = wanted_.server.url.shown, .model = server.facts().name} {}

  Result<ServerResults> Run() && {
    ServerResults results;
    if (wanted_.slo_ms > 0) {
      RECKV_ASSIGN_OR_RETURN(results.slo, Search());
    } else {
      RECKV_ASSIGN_OR_RETURN(results.replay, ReplayOnce());
    }
    run_.calls = server_.Counts();
    results.run = std::move(run_);
    return results;
  }

 private:
  // The sums are over the requests that were answered.
  struct Sent {
    LoadResult result;
    TokenCounts tokens;
    Timings timings;
  };

  Request RequestAt(const Workload& workload, size_t index) const {
    Request request;
    workload.Fill(workload.visits[index], load_.cap, request);
    return request;
  }

  // Sends the requests from `begin` on, and then checks those that end `checks` equal parts.
  Result<Sent> Send(const Workload& workload, size_t begin, OfferedLoad load, size_t checks) {
    Sent sent;
    if (run_.gave_up) return sent;
    checks = load_.reference != nullptr ? std::min(checks, load.requests) : 0;
    std::map<size_t, std::optional<Answer>> kept;
    for (size_t part = 1; part <= checks; ++part) kept[part * load.requests / checks - 1];
    load.patience_s = wanted_.server.timeout_s;
    load.make = [&](size_t index) {
      progress_.Starting("request %d of %d", begin + index + 1, workload.visits.size());
      return RequestAt(workload, begin + index);
    };
    load.inspect = [&](size_t index, Answer& answer) {
      sent.tokens += answer.tokens;
      sent.timings.queue += answer.timings.queue;
      sent.timings.loads += answer.timings.loads;
      sent.timings.compute += answer.timings.compute;
      if (const auto place = kept.find(index); place != kept.end())
        place->second = std::move(answer);
    };
    RECKV_ASSIGN_OR_RETURN(sent.result, SendLoad(server_, load));
    run_.gave_up = sent.result.gave_up;
    if (load.rate > 0) run_.most_late_ms = std::max(run_.most_late_ms, sent.result.most_late_ms);
    for (const auto& [index, answer] : kept) {
      if (answer && run_.check.ok()) run_.check = Check(workload, begin + index, *answer);
    }
    return sent;
  }

  Status Check(const Workload& workload, size_t index, const Answer& answer) {
    progress_.Starting("checking request %d", index + 1);
    const Request request = RequestAt(workload, index);
    const BenchModel& model = *load_.reference;
    RECKV_ASSIGN_OR_RETURN(const std::vector<Answer> reference,
                           model.forward_nokvcache({&request, 1}));
    // The server may have a GPU, or another processor or build, so its bits may differ.
    const double tolerance = ToleranceOf(settings_.chosen.options, /*device=*/"unknown");
    const Result<double> error = CheckLogits({&answer, 1}, reference, INFINITY);
    ++checked_;
    if (error.ok()) max_abs_error_ = std::max(max_abs_error_.value_or(0), *error);
    if (error.ok() && *error <= tolerance) return {};
    return Unavailable(
        "request %d: the server's logits differ from those of %s%s; give the folder of the version "
        "that it serves, or --check-requests 0",
        index + 1, settings_.model_dir, error.ok() ? absl::StrFormat(" by %.3g", *error) : "");
  }

  Status WarmUp(const Workload& workload) {
    const OfferedLoad load = {.requests = first_,
                              .clients = static_cast<size_t>(wanted_.concurrency)};
    return Send(workload, 0, load, /*checks=*/0).status();
  }

  Result<Replay> ReplayOnce() {
    cli::StartLog();
    RECKV_RETURN_IF_ERROR(WarmUp(load_.workload));
    const OfferedLoad load = {.requests = timed_,
                              .rate = wanted_.rate,
                              .even = true,
                              .prefetch_lead_ms = wanted_.prefetch_lead_ms,
                              .clients = static_cast<size_t>(wanted_.concurrency)};
    RECKV_ASSIGN_OR_RETURN(const Sent sent,
                           Send(load_.workload, first_, load, RequestsToCheck(wanted_, timed_)));
    Replay replay = {.seconds = sent.result.seconds,
                     .tokens = sent.tokens,
                     .checked_requests = checked_,
                     .max_abs_error = max_abs_error_};
    for (size_t index = 0; index < sent.result.latencies_ms.size(); ++index) {
      const std::optional<double>& ms = sent.result.latencies_ms[index];
      const uint32_t events = load_.workload.visits[first_ + index].events;
      const int64_t tokens = load_.config.Tokens(events - load_.cap.DroppedEvents(events));
      if (ms) replay.timings.push_back({static_cast<int32_t>(tokens), 0, *ms});
    }
    if (replay.timings.empty()) return replay;
    replay.latency = Summarize(sent.result.Answered());
    if (!server_.facts().gives_timings) return replay;
    const auto mean_ms = [&](Duration sum) {
      return 1000 * ToSeconds(sum) / replay.timings.size();
    };
    replay.queued_ms = mean_ms(sent.timings.queue);
    replay.stall_ms = mean_ms(sent.timings.loads);
    run_.compute_ms = mean_ms(sent.timings.compute);
    return replay;
  }

  // A request that was sent before would hit, so no trial repeats one. A log is divided among the
  // trials: under other users' ids, its histories would be stored where no erasure finds them.
  Result<SloSearch> Search() {
    const bool divides = !load_.with_new_histories;
    const size_t requests = divides ? timed_ / LoadCurve::kSteps : timed_;
    const size_t enough = kRequestsForAP99 * (divides ? LoadCurve::kSteps : 1);
    if (requests == 0) {
      return InvalidArgument("the log has %d requests to time, which %d trials share; give %d",
                             timed_, LoadCurve::kSteps, enough);
    }
    cli::StartLog();
    if (timed_ < enough)
      LogWarning("the p99 of %d requests is mostly chance; give at least %d", requests, enough);
    LoadCurve curve;
    for (int step = 0; step < LoadCurve::kSteps; ++step) {
      std::optional<Workload> renewed;
      if (!divides) {
        RECKV_ASSIGN_OR_RETURN(renewed, load_.with_new_histories());
      }
      const Workload& workload = renewed ? *renewed : load_.workload;
      if (renewed || step == 0) RECKV_RETURN_IF_ERROR(WarmUp(workload));
      const OfferedLoad load = TrialLoad(settings_, requests, curve.RateOf(step));
      const size_t checks =
          wanted_.check_requests < 0 ? kUsualChecksInATrial : wanted_.check_requests;
      RECKV_ASSIGN_OR_RETURN(
          const Sent sent, Send(workload, first_ + (divides ? step * requests : 0), load, checks));
      if (run_.gave_up) break;
      LoadTrial trial = JudgeTrial(load, sent.result);
      trial.hit_rate = HitRate(sent.tokens, DemandSeenIn(sent.tokens));
      curve.Add(step, trial);
      if (curve.capacity == 0) break;
    }
    WarnOfShortTrials(wanted_, requests, curve.rate, divides ? LoadCurve::kSteps : 1);
    return SloSearch{.cached = std::move(curve),
                     .checked_requests = static_cast<uint64_t>(checked_),
                     .max_abs_error = max_abs_error_.value_or(0)};
  }

  const Settings& settings_;
  const WorkloadSettings& wanted_;
  const ServerLoad& load_;
  RemoteModel& server_;
  const size_t first_;  // The first request that counts.
  const size_t timed_;
  ServerRun run_;
  int checked_ = 0;
  std::optional<double> max_abs_error_;
  Progress progress_;
};

}  // namespace

Status ServerRun::Outcome() const {
  if (calls.failed > 0) {
    return Unavailable("%d of the calls to %s failed%s; the report has the causes", calls.failed,
                       url, gave_up ? ", and the run stopped early" : "");
  }
  if (calls.answered == 0) return Unavailable("%s shed every call; lower the load on it", url);
  return check;
}

Result<ServerResults> DriveServer(const Settings& settings, const ServerLoad& load,
                                  RemoteModel& server) {
  server.set_takes_actions(load.config.action_table.has_value());
  return ServerDriver(settings, load, server).Run();
}

}  // namespace reckv::bench
