// A run against a server as people read it.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/quote.h"
#include "benchmarks/report/conclusion.h"
#include "benchmarks/report/table.h"

namespace reckv::bench {
namespace {

std::string CallLines(const CallCounts& calls) {
  std::string text = Labelled(
      "Calls",
      absl::StrFormat("%s answered, %s shed and %s failed%s", Count(calls.answered),
                      Count(calls.shed), Count(calls.failed),
                      calls.prefetches > 0 ? "; " + Count(calls.prefetches) + " prefetches" : ""));
  for (const auto& [name, cause] : calls.causes)
    text += Labelled("Cause", absl::StrCat(Count(cause.calls), " x ", name, ": ", cause.first));
  return text;
}

std::string CheckedLine(uint64_t requests, std::optional<double> max_abs_error) {
  if (requests == 0 || !max_abs_error) return "";
  return absl::StrFormat("Checked  %d requests against the local model: largest error %.2g\n",
                         requests, *max_abs_error);
}

std::string AnswerLines(const WorkloadSettings& settings, const ServerRun& server,
                        const Replay& replay) {
  if (replay.timings.empty()) return "";
  const Demand seen = DemandSeenIn(replay.tokens);
  std::string text =
      Labelled(settings.prefetch_lead_ms > 0 ? "Found" : "Achieved",
               absl::StrFormat("%s (%s) were %s", Count(Reused(replay.tokens, seen)),
                               Percent(HitRate(replay.tokens, seen)),
                               settings.prefetch_lead_ms > 0 ? "reused, or computed by prefetches"
                                                             : "reused")) +
      Labelled("Tokens", SourcesOf(replay.tokens, seen)) +
      LatencyLine(replay.latency, settings.rate > 0 ? ", from when each was due" : "");
  if (server.compute_ms) {
    absl::StrAppendFormat(&text, "Engine   mean queue %s, loads %s, compute %s ms\n",
                          Milliseconds(replay.queued_ms), Milliseconds(replay.stall_ms),
                          Milliseconds(*server.compute_ms));
  }
  absl::StrAppendFormat(
      &text, "Served   %.1f requests/s over %.2f s, %s\n", replay.requests_per_s(), replay.seconds,
      settings.rate > 0 ? absl::StrFormat("open loop, offered %g/s", settings.rate)
                        : absl::StrFormat("closed loop at concurrency %d", settings.concurrency));
  return text + CheckedLine(replay.checked_requests, replay.max_abs_error);
}

std::string TrialLines(const WorkloadSettings& settings, const SloSearch& slo) {
  if (slo.cached.trials.empty()) return "";
  std::vector<TableRow> lines = {{"requests/s", "p50 ms", "p90 ms", "p99 ms",
                                  settings.prefetch_lead_ms > 0 ? "found" : "hit rate", "requests",
                                  "within the limit"}};
  for (const LoadTrial& trial : slo.cached.trials) lines.push_back(CellsOf(trial));
  return CheckedLine(slo.checked_requests, slo.max_abs_error) + '\n' + Align(lines) + '\n' +
         Wrap(kHowTrialsRun);
}

Conclusion OfServerSearch(const WorkloadSettings& settings, const ServerRun& server,
                          const LoadCurve& curve) {
  Conclusion conclusion = {
      absl::StrFormat("At %s, the p99 is within %g ms at %s.", server.url, settings.slo_ms,
                      RateWithinSlo(curve)),
      {absl::StrFormat("With no limit on latency, the capacity was %s requests a second.",
                       Figure(curve.capacity))}};
  conclusion.findings.emplace_back(
      settings.trace.empty()
          ? "Each trial had histories of its own, so none hit what another had left."
          : "Each trial took the next sixth of the log, so no request was repeated. The capacity "
            "is that of the first sixth, and an earlier run of the same log raises the hit rate.");
  return conclusion;
}

Conclusion OfServerReplay(const WorkloadSettings& settings, const ServerRun& server,
                          const Replay& replay) {
  const Demand seen = DemandSeenIn(replay.tokens);
  Conclusion conclusion = {
      absl::StrFormat("At %s, %s of the history tokens were %s.", server.url,
                      Percent(HitRate(replay.tokens, seen)),
                      settings.prefetch_lead_ms > 0 ? "found in the cache" : "reused"),
      {absl::StrFormat("Half of the answers took under %s, and 99%% under %s.",
                       Latency(replay.latency.p50_ms), Latency(replay.latency.p99_ms)),
       "The server's cache was not emptied first, so what it held counts too, such as an "
       "earlier run of this workload."}};
  uint64_t history_tokens = 0;
  for (const Replay::Timing& timing : replay.timings) history_tokens += timing.history_tokens;
  if (seen.tokens < history_tokens) {
    conclusion.findings.push_back(absl::StrFormat(
        "The shares are of the %s tokens that the server needed, out of %s. An attention window "
        "or a cap on histories spares it the rest.",
        Count(seen.tokens), Count(history_tokens)));
  }
  return conclusion;
}

}  // namespace

std::string ServerLine(const ServerRun& server) {
  std::vector<std::string> versions;
  for (const auto& [version, calls] : server.calls.versions) {
    versions.push_back(
        absl::StrCat(", version ", Quote(version),
                     server.calls.versions.size() > 1 ? " (" + Count(calls, "answer") + ")" : ""));
  }
  return Labelled("Server", absl::StrCat(server.url, ", model ", Quote(server.model),
                                         absl::StrJoin(versions, "")));
}

std::string ServerResultLines(const WorkloadSettings& settings, const WorkloadReport& workload) {
  const ServerRun& server = workload.server.value();
  return CallLines(server.calls) + (workload.slo
                                        ? TrialLines(settings, *workload.slo)
                                        : AnswerLines(settings, server, workload.replay.value()));
}

Conclusion ConcludeOfServer(const WorkloadSettings& settings, const WorkloadReport& workload) {
  const ServerRun& server = workload.server.value();
  if (!workload.has_timed_answers()) return {server.url + " answered too few requests to measure."};
  Conclusion conclusion = workload.slo ? OfServerSearch(settings, server, workload.slo->cached)
                                       : OfServerReplay(settings, server, workload.replay.value());
  std::vector<std::string>& findings = conclusion.findings;
  if (const CallCounts& calls = server.calls; calls.shed + calls.failed > 0) {
    absl::StrAppend(&conclusion.headline, " Of the calls, ", Count(calls.shed), " were shed and ",
                    Count(calls.failed), " failed.");
    findings.emplace_back("No call was tried again, and the latency covers only the answered.");
  }
  if (!server.check.ok()) conclusion.headline += " The logits are not those of the local model.";
  const double error = workload.slo ? workload.slo->max_abs_error
                                    : workload.replay.value().max_abs_error.value_or(0);
  if (server.check.ok() && error > 0) {
    findings.push_back(absl::StrFormat(
        "The logits differ from the local model's by up to %.2g. The same weights give the same "
        "bits only on the CPU, with the same build, instructions and cpu_math, and an exact codec.",
        error));
  }
  if (server.gave_up) findings.emplace_back("The run stopped early, since every call was failing.");
  if (settings.prefetch_lead_ms > 0) {
    findings.push_back(absl::StrFormat(
        "Requests were announced %g ms ahead. A server counts what prefetches computed as found, "
        "so the share that was reused is unknown.",
        settings.prefetch_lead_ms));
  }
  const double usual_ms = workload.slo ? settings.slo_ms : workload.replay.value().latency.p99_ms;
  if (server.most_late_ms > usual_ms / 2) {
    findings.push_back("The sender was up to " + Latency(server.most_late_ms) +
                       " late, which counts as latency. It needs a core to itself, and keeps at "
                       "most " +
                       Count(cli::HttpClient::kMaxOpenCalls) + " calls open.");
  }
  findings.emplace_back("Nothing was measured without the cache.");
  return conclusion;
}

}  // namespace reckv::bench
