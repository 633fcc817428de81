// JSON, and CSV with the same fields.
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "benchmarks/report/report.h"
#include "cli/json.h"

namespace reckv::bench {
namespace {

using Json = nlohmann::ordered_json;

Json OrNull(std::optional<double> number) { return number ? Json(*number) : Json(); }

// Without ".0" when it is whole, as it is when every sample did the same.
Json MeanCount(const Row& row, uint64_t total) {
  const uint64_t samples = row.samples_ms.size();
  return total % samples == 0 ? Json(total / samples) : Json(row.PerSample(total));
}

Json RowJson(const Report& report, const Row& row) {
  const Summary summary = Summarize(row.samples_ms);
  Json tokens;
  for (const TokenSource& source : kTokenSources) {
    tokens[source.name] = MeanCount(row, row.tokens.*source.tokens);
  }
  return {{"scenario", row.scenario.name},
          {"history_len", row.point.history_len},
          {"batch_size", row.point.batch_size},
          {"restore", row.restore},
          {"append_history_len", report.settings.append_history_len},
          {"num_candidates", report.settings.num_candidates},
          {"samples_ms", row.samples_ms},
          {"mean_ms", summary.mean_ms},
          {"min_ms", summary.min_ms},
          {"p50_ms", summary.p50_ms},
          {"p99_ms", summary.p99_ms},
          {"max_ms", summary.max_ms},
          {"speedup", report.settings.Measures(std::nullopt) ? Json(row.speed_up()) : Json()},
          {"tokens", tokens},
          {"bytes_loaded", MeanCount(row, row.bytes_loaded)},
          {"stall_ms", row.stall_ms()},
          {"max_abs_error", row.max_abs_error},
          {"note", row.note()}};
}

// One for each row of the scenarios that were asked for.
std::vector<Json> RowsJson(const Report& report) {
  std::vector<Json> rows;
  for (const Row& row : report.rows) {
    if (report.settings.Measures(row.scenario.tier)) rows.push_back(RowJson(report, row));
  }
  return rows;
}

Json MachineJson(const Report& report) {
  Json json = {{"device", report.device},
               {"cpu_math", report.cpu_math},
               {"io_engine", report.io_engine},
               {"direct_io", report.direct_io}};
  if (report.server() == nullptr) return json;
  for (Json& unknown : json) unknown = nullptr;
  json["url"] = report.server()->url;
  return json;
}

// A user's text is only in the URL, which starts with its scheme, so no cell is taken for a
// formula.
std::string CsvCell(const Json& value) {
  if (value.is_null()) return "";
  if (!value.is_string()) return value.dump();
  const auto& text = value.get_ref<const std::string&>();
  if (text.find_first_of(",\"") == std::string::npos) return text;
  return '"' + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + '"';
}

Json LatencyJson(const Summary& latency) {
  return {{"mean_ms", latency.mean_ms}, {"min_ms", latency.min_ms}, {"p50_ms", latency.p50_ms},
          {"p90_ms", latency.p90_ms},   {"p95_ms", latency.p95_ms}, {"p99_ms", latency.p99_ms},
          {"max_ms", latency.max_ms}};
}

Json ReuseJson(const TokenCounts& tokens, const Demand& demand, uint64_t computed_ahead = 0) {
  return {{"tokens", Json::parse(cli::TokensJson(tokens))},
          {"history_tokens", demand.tokens},
          {"reusable_tokens", demand.reusable_tokens},
          {"reused_tokens", Reused(tokens, demand, computed_ahead)},
          {"hit_rate", HitRate(tokens, demand, computed_ahead)}};
}

Json PrefetchesJson(const Prefetches& prefetches) {
  return {{"used", prefetches.used},
          {"late", prefetches.late},
          {"wasted", prefetches.wasted},
          {"dropped", prefetches.dropped},
          {"computed_tokens", prefetches.computed_tokens}};
}

Json PointJson(const SimulatedPoint& point, const Demand& demand) {
  Json json = {{"eviction", WordOf(point.options, "eviction")}};
  for (const TierInfo& tier : kTiers) json[tier.size_option] = point.options.*tier.size_gb;
  json.update(ReuseJson(point.tokens, demand));
  json.update({{"compute_saved", point.compute_saved},
               {"ssd_bytes_written", point.ssd_bytes_written},
               {"ssd_write_gb_per_day", point.ssd_gb_per_day},
               {"projected", LatencyJson(point.latency)},
               {kRemoteSize, point.remote_gb},
               {"offload_codec", WordOf(point.options, "offload_codec")},
               {"ssd_drive_writes_per_day", point.ssd_drive_writes_per_day()},
               {"computed_ahead_tokens", point.computed_ahead},
               {"projected_work_ms", point.work_ms}});
  return json;
}

Json HitJson(const ProjectedHit& hit) {
  return {{"projected_hit_ms", hit.ms},
          {"projected_no_cache_ms", hit.uncached_ms},
          {"pays", hit.pays()}};
}

Json PlanJson(const TierChoice& plan, const Demand& demand) {
  Json json = {{"tier", InfoOf(plan.tier).name}, {"reaches_target", plan.reaches}};
  json.update(PointJson(plan.point, demand));
  json.update(HitJson(plan.hit));
  json["read_gb_per_s"] = plan.read_gb_per_s;
  return json;
}

// Where a cache will not pay and no sizes were given, there is nothing to buy for it.
Json AdviceJson(const Advice& advice, bool sizes_chosen) {
  Json json = {{"release_hours", advice.facts.release_hours},
               {"pays", advice.pays},
               {"machines", advice.uncached_machines},
               {"machines_without_cache", advice.uncached_machines},
               {"reusable_tokens", advice.demand.reusable_tokens},
               {"point", nullptr},
               {"each", nullptr}};
  if (!advice.pays && sizes_chosen) return json;
  json["machines"] = advice.machines;
  json["point"] = PointJson(advice.choice.point, advice.demand);
  for (const TierInfo& tier : kTiers) json["each"][tier.size_option] = advice.each.*tier.size_gb;
  json["each"]["flash_gb"] = advice.flash_gb;
  return json;
}

Json SimulationJson(const Simulation& simulation, const Demand& demand, double target_hit_rate) {
  Json json = {{"costs", {{"origin", simulation.costs.OriginName()}}},
               {"seconds", simulation.seconds},
               {"projected_no_cache_mean_ms", simulation.points.front().uncached_mean_ms}};
  for (const CostField& field : kCostFields)
    json["costs"][std::string(field.name)] = simulation.costs.*field.value;
  for (const SimulatedPoint& point : simulation.points)
    json["points"].push_back(PointJson(point, demand));
  json["scale"] = simulation.scale;
  for (const Source tier : kCacheTiers)
    json["tiers"][InfoOf(tier).name] = HitJson(simulation.hits[static_cast<size_t>(tier)]);
  if (simulation.advice.empty()) return json;
  const Advice& first = simulation.advice.front();
  json["rate"] = simulation.rate;
  for (const Advice& advice : simulation.advice) {
    if (&advice == &first || advice.facts.releases > 0)
      json["advice"].push_back(AdviceJson(advice, simulation.sizes_chosen));
  }
  if (!simulation.sizes_chosen) return json;
  if (target_hit_rate > 0) json["target_hit_rate"] = target_hit_rate;
  json["recommendation"] = PlanJson(first.choice, demand);
  json["recommendation"]["pays"] = first.pays;
  json["plans"] = Json::array();
  for (const TierChoice& plan : first.plans) json["plans"].push_back(PlanJson(plan, demand));
  return json;
}

Json TrialJson(const Report& report, const LoadTrial& trial) {
  const bool knows_reuse =
      report.server() == nullptr || report.settings.workload.prefetch_lead_ms == 0;
  Json json = {{"requests_per_s", trial.rate},
               {"within_slo", trial.within_slo},
               {"requests", trial.requests},
               {"hit_rate", knows_reuse ? Json(trial.hit_rate) : Json()}};
  json.update(LatencyJson(trial.latency));
  if (trial.prefetches) json["prefetches"] = PrefetchesJson(*trial.prefetches);
  return json;
}

Json SloJson(const Report& report, const SloSearch& slo) {
  const auto curve_json = [&](const LoadCurve& curve) {
    Json json = {{"requests_per_s", curve.rate}, {"capacity_per_s", curve.capacity}};
    for (const LoadTrial& trial : curve.trials) json["trials"].push_back(TrialJson(report, trial));
    return json;
  };
  return {
      {"slo_ms", report.settings.workload.slo_ms},
      {"cache", curve_json(slo.cached)},
      {"no_cache", report.server() == nullptr ? curve_json(slo.uncached) : Json()},
      {"speedup", slo.uncached.rate > 0 ? Json(slo.cached.rate / slo.uncached.rate) : Json()},
      {"checked_requests", slo.checked_requests},
      {"max_abs_error",
       report.server() == nullptr || slo.checked_requests > 0 ? Json(slo.max_abs_error) : Json()}};
}

// Adds what only a server's run has, and blanks what it cannot know.
void AmendForServer(const WorkloadSettings& settings, const WorkloadReport& workload, Json& json) {
  const auto blank = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) json[name] = nullptr;
  };
  const ServerRun& server = workload.server.value();
  json.update({{"answered", server.calls.answered},
               {"shed", server.calls.shed},
               {"failed", server.calls.failed}});
  blank({"working_set_gb"});
  if (!workload.replay) return;
  const TokenCounts& tokens = workload.replay->tokens;
  Demand seen = DemandSeenIn(tokens);
  seen.reusable_tokens = workload.demand.value().reusable_tokens;
  json.update(ReuseJson(tokens, seen));
  json["compute_ms"] = OrNull(server.compute_ms);
  if (!server.compute_ms) blank({"queued_ms", "stall_ms"});
  if (settings.prefetch_lead_ms > 0) blank({"reused_tokens", "hit_rate"});
  if (!workload.has_timed_answers())
    blank({"hit_rate", "mean_ms", "min_ms", "p50_ms", "p90_ms", "p95_ms", "p99_ms", "max_ms"});
}

Json ServerJson(const ServerRun& server) {
  Json json = {{"model", server.model},
               {"versions", server.calls.versions},
               {"prefetches", server.calls.prefetches},
               {"most_late_ms", server.most_late_ms},
               {"stopped_early", server.gave_up},
               {"causes", Json::object()}};
  for (const auto& [name, cause] : server.calls.causes)
    json["causes"][name] = {{"calls", cause.calls}, {"first", cause.first}};
  return json;
}

Json CommonLineJson(const Report& report, const WorkloadReport& workload) {
  const WorkloadFacts& facts = workload.facts;
  Json json = {{"requests", facts.requests},
               {"users", facts.users},
               {"events", facts.events},
               {"digest", facts.DigestText()}};
  if (facts.calls_per_visit > 1) json["calls_per_visit"] = facts.calls_per_visit;
  if (facts.release_hours > 0 || workload.simulation)
    json.update({{"release_hours", facts.release_hours}, {"releases", facts.releases}});
  if (!workload.demand) return json;
  if (facts.release_hours > 0)
    json["reusable_tokens_without_releases"] = workload.demand->reusable_tokens_without_releases;
  if (const int replicas = report.settings.workload.replicas; replicas > 1)
    json["replicas"] = replicas;
  json["warmup_requests"] = workload.warmup_requests;
  json["working_set_gb"] = workload.demand->working_set_gb;
  if (const double lead_ms = report.settings.workload.prefetch_lead_ms; lead_ms > 0)
    json["prefetch_lead_ms"] = lead_ms;
  if (workload.slo) return json;
  const TokenCounts& tokens =
      workload.replay ? workload.replay->tokens : workload.simulation.value().points.back().tokens;
  json.update(
      ReuseJson(tokens, *workload.demand, workload.replay ? workload.replay->computed_ahead() : 0));
  if (!workload.replay) return json;
  const Replay& replay = *workload.replay;
  json.update(LatencyJson(replay.latency));
  json.update({{"queued_ms", replay.queued_ms},
               {"stall_ms", replay.stall_ms},
               {"concurrency", report.settings.workload.concurrency},
               {"rate", report.settings.workload.rate},
               {"seconds", replay.seconds},
               {"requests_per_s", replay.requests_per_s()},
               {"checked_requests", replay.checked_requests},
               {"speedup", OrNull(replay.speed_up)},
               {"max_abs_error", OrNull(replay.max_abs_error)}});
  if (replay.prefetches) json["prefetches"] = PrefetchesJson(*replay.prefetches);
  return json;
}

// What fits in one line of CSV.
Json WorkloadLineJson(const Report& report, const WorkloadReport& workload) {
  Json json = CommonLineJson(report, workload);
  if (workload.server) AmendForServer(report.settings.workload, workload, json);
  return json;
}

Json WorkloadJson(const Report& report, const WorkloadReport& workload) {
  Json json = {{"source", workload.source}};
  json.update(WorkloadLineJson(report, workload));
  json["skipped_rows"] = workload.facts.skipped_rows;
  if (workload.server) {
    json["server"] = ServerJson(*workload.server);
  } else if (workload.replay) {
    json["stats"] = Json::parse(cli::StatsJson(workload.replay->stats));
  }
  if (workload.slo) json["slo"] = SloJson(report, *workload.slo);
  if (workload.simulation) {
    json["simulation"] = SimulationJson(*workload.simulation, workload.demand.value(),
                                        report.settings.workload.target_hit_rate);
  }
  return json;
}

// A line for each row, for each trial, for each simulated point, or for the replay.
std::vector<Json> CsvLines(const Report& report) {
  std::vector<Json> lines = RowsJson(report);
  for (Json& line : lines) line.erase("samples_ms");
  if (!report.workload) return lines;
  const WorkloadReport& workload = *report.workload;
  if (const std::optional<SloSearch>& slo = workload.slo) {
    for (const LoadCurve* curve : {&slo->cached, &slo->uncached}) {
      for (LoadTrial trial : curve->trials) {
        // Every line needs the same columns.
        if (!trial.prefetches && slo->cached.trials.front().prefetches) trial.prefetches.emplace();
        lines.emplace_back(Json{{"cache", curve == &slo->cached}}).update(TrialJson(report, trial));
      }
    }
    return lines;
  }
  if (workload.replay || !workload.simulation) {
    lines.push_back(WorkloadLineJson(report, workload));
    return lines;
  }
  for (const SimulatedPoint& point : workload.simulation->points) {
    lines.push_back(PointJson(point, workload.demand.value()));
    lines.back()["release_hours"] = workload.facts.release_hours;
  }
  return lines;
}

}  // namespace

std::string FormatJson(const Report& report) {
  Json json = MachineJson(report);
  json["model"] = report.model;
  json["options"] =
      report.server() == nullptr ? Json::parse(cli::OptionsJson(report.options)) : Json();
  json["results"] = RowsJson(report);
  if (report.workload) json["workload"] = WorkloadJson(report, *report.workload);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string FormatCsv(const Report& report) {
  std::string csv;
  for (Json& fields : CsvLines(report)) {
    fields.update(MachineJson(report));
    const Json flat = fields.flatten();  // "/tokens/gpu" becomes the column tokens_gpu.
    std::vector<std::string> names;
    std::vector<std::string> cells;
    for (const auto& field : flat.items()) {
      names.push_back(absl::StrReplaceAll(field.key().substr(1), {{"/", "_"}}));
      cells.push_back(CsvCell(field.value()));
    }
    if (csv.empty()) csv = absl::StrJoin(names, ",") + '\n';
    csv += absl::StrJoin(cells, ",") + '\n';
  }
  return csv;
}

}  // namespace reckv::bench
