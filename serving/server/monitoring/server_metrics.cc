#include "serving/server/monitoring/server_metrics.h"

#include <algorithm>
#include <tuple>

#include "base/prometheus.h"

namespace reckv::serving {
namespace {

constexpr int kRetiredVersionsShown = 16;

std::string LabelsOf(const std::string& model, const std::string& version) {
  return Label("model", model) + "," + Label("version", version);
}

}  // namespace

ServerMetrics::Calls& ServerMetrics::CallsOf(const std::string& labels) {
  const auto found = std::find_if(calls_.rbegin(), calls_.rend(),
                                  [&](const Calls& calls) { return calls.labels == labels; });
  return found != calls_.rend() ? *found : calls_.emplace_back(Calls{labels});
}

void ServerMetrics::CountCall(const CallRecord& call) noexcept try {
  for (size_t model = 0; model < call.models.size(); ++model) {
    const std::string labels = LabelsOf(call.models[model].model, call.models[model].version);
    const auto [users, slowest, tokens] = call.Summarize(model);
    const MutexLock lock(mutex_);
    Calls& calls = CallsOf(labels);
    ++calls.by_outcome[static_cast<size_t>(call.outcome)];
    calls.tokens += tokens;
    calls.statistics.Add(call, model);
    if (call.outcome != Outcome::kAnswered) continue;
    calls.latency.Add(call.total);
    if (users == 0) continue;
    calls.queue.Add(slowest.queue);
    calls.loads.Add(slowest.loads);
    calls.compute.Add(slowest.compute);
  }
  if (call.alias.empty()) return;
  const MutexLock lock(mutex_);
  aliases_[std::string(call.alias)].Add(call, std::nullopt);
} catch (const std::bad_alloc&) {
}

ModelStatistics ServerMetrics::Statistics(const std::string& model,
                                          const std::string& version) const {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(calls_, LabelsOf(model, version), &Calls::labels);
  if (found == calls_.end()) return {model, version};
  return found->statistics.Read(model, version);
}

ModelStatistics ServerMetrics::AliasStatistics(const std::string& alias,
                                               const std::string& version) const {
  const MutexLock lock(mutex_);
  const auto found = aliases_.find(alias);
  if (found == aliases_.end()) return {alias, version};
  return found->second.Read(alias, version);
}

void ServerMetrics::CountError(const char* protocol, Fault fault) noexcept try {
  const MutexLock lock(mutex_);
  ++errors_[{protocol, fault}];
} catch (const std::bad_alloc&) {
}

std::string ServerMetrics::PrometheusText(std::span<const ModelLease> served,
                                          uint64_t load_failures, const MemoryBudget& budget) {
  std::map<std::string, EngineStats> engines;
  for (const ModelLease& model : served)
    engines[LabelsOf(model->info.name, model->info.version)] = model->engine.Stats();

  Exposition out;
  out.Family("serve_queue_depth", "gauge", "Users' requests that are in no batch yet.");
  for (const auto& [labels, stats] : engines) out.Sample(stats.queued, labels);
  out.Family("serve_batch_size", "histogram", "Users' requests in a batch.");
  for (const auto& [labels, stats] : engines)
    out.Histogram(
        stats.batches, [](size_t i) { return 1 << i; }, stats.batched_requests, labels);
  out.Family("serve_late_total", "counter", "Users' requests answered after their deadline.");
  for (const auto& [labels, stats] : engines) out.Sample(stats.late, labels);
  out.Family("serve_non_finite_total", "counter",
             "Users' answers with a score that is not finite.");
  for (const auto& [labels, stats] : engines) out.Sample(stats.non_finite, labels);
  out.Family("serve_prefetches", "gauge", "Prefetches whose requests have yet to come.");
  for (const auto& [labels, stats] : engines) {
    out.Sample(stats.prefetches.pending, labels + "," + Label("state", "pending"));
    out.Sample(stats.prefetches.ready, labels + "," + Label("state", "ready"));
  }
  out.Family("serve_prefetches_total", "counter", "Prefetches, by how they ended.");
  for (const auto& [labels, stats] : engines) {
    const PrefetchStats& counts = stats.prefetches;
    for (const auto& [outcome, count] : {std::pair("used", counts.used),
                                         {"late", counts.late},
                                         {"wasted", counts.wasted},
                                         {"dropped", counts.dropped}}) {
      out.Sample(count, labels + "," + Label("outcome", outcome));
    }
  }
  out.Family("serve_load_failures_total", "counter", "Model folders that could not be served.");
  out.Sample(load_failures);
  out.Family("serve_memory_bytes", "gauge", "Memory that calls have reserved.");
  out.Sample(budget.held_bytes());
  out.Family("serve_memory_limit_bytes", "gauge", "The most that calls may reserve.");
  out.Sample(budget.capacity_bytes());

  const MutexLock lock(mutex_);
  for (const auto& [labels, stats] : engines) CallsOf(labels);
  int64_t surplus = std::ssize(calls_) - std::ssize(engines) - kRetiredVersionsShown;
  std::erase_if(
      calls_, [&](const Calls& calls) { return !engines.contains(calls.labels) && surplus-- > 0; });
  for (size_t i = 0; i < kOutcomeNames.size(); ++i) {
    out.Family(absl::StrCat("serve_", kOutcomeNames[i], "_total"), "counter",
               absl::StrCat("Calls that were ", kOutcomeNames[i], "."));
    for (const Calls& calls : calls_) out.Sample(calls.by_outcome[i], calls.labels);
  }
  for (const auto& [name, histogram, help] :
       {std::tuple("duration", &Calls::latency, "From a call's arrival to its answer."),
        {"queue", &Calls::queue, "Time that a call's slowest user waited behind other work."},
        {"load", &Calls::loads, "Time that a call's slowest user waited for loads."},
        {"compute", &Calls::compute, "Time that a call's slowest user took to compute."}}) {
    out.Family(absl::StrCat("serve_", name, "_seconds"), "histogram", help);
    for (const Calls& calls : calls_) out.Histogram(calls.*histogram, calls.labels);
  }
  out.Family(
      "serve_tokens_total", "counter",
      "History tokens of answered users, by model, version and where their K and V came from.");
  for (const Calls& calls : calls_) {
    const auto& [gpu, cpu, ssd, remote, computed] = calls.tokens;
    for (const auto& [tier, count] : {std::pair("gpu", gpu),
                                      {"cpu", cpu},
                                      {"ssd", ssd},
                                      {"remote", remote},
                                      {"computed", computed}})
      out.Sample(count, calls.labels + "," + Label("tier", tier));
  }
  out.Family("serve_errors_total", "counter",
             "Error responses, by their HTTP status or its equal.");
  for (const auto& [key, count] : errors_) {
    out.Sample(count, Label("protocol", key.first) + "," +
                          Label("status", absl::StrCat(static_cast<int>(key.second))));
  }
  return out.Take();
}

}  // namespace reckv::serving
