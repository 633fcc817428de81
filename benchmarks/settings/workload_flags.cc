#include "benchmarks/settings/workload_flags.h"

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/config/nearest_name.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {
namespace {

cli::Setter StoreTimeFormat(TimeFormat& target) {
  struct Named {
    std::string_view name;
  };
  // In the order of the enumerators.
  static constexpr auto kFormats =
      std::to_array<Named>({{"auto"}, {"s"}, {"ms"}, {"us"}, {"ns"}, {"days"}, {"dmy"}, {"mdy"}});
  return [&target](const std::string& word) -> Status {
    RECKV_ASSIGN_OR_RETURN(const Named* format, FindByName("format", word, kFormats));
    target = static_cast<TimeFormat>(format - kFormats.data());
    return {};
  };
}

cli::Setter StoreColumns(ColumnChoices& target) {
  return [&target](const std::string& text) -> Status {
    RECKV_ASSIGN_OR_RETURN(target, ParseColumnChoices(text));
    return {};
  };
}

cli::Setter StoreCosts(Costs& costs) {
  return [&costs](const std::string& text) -> Status {
    costs.origin = text == "measure" ? Costs::Origin::kMeasured : Costs::Origin::kStated;
    if (costs.origin == Costs::Origin::kMeasured) return {};
    RECKV_ASSIGN_OR_RETURN(const std::vector<std::string> pairs, cli::SplitList(text));
    for (const std::string& pair : pairs) {
      const std::pair<std::string, std::string> parts =
          absl::StrSplit(pair, absl::MaxSplits('=', 1));
      RECKV_ASSIGN_OR_RETURN(const CostField* field, FindByName("cost", parts.first, kCostFields));
      const double least = field->value == &Costs::fixed_ms ? 0 : 1e-6;
      RECKV_RETURN_IF_ERROR(
          cli::StoreNumber(costs.*field->value, least, 1e6)(parts.second).At(parts.first));
      costs.known.insert(field->name);
    }
    return {};
  };
}

cli::Setter StoreHitRate(double& target) {
  return [&target](const std::string& text) -> Status {
    absl::string_view number = text;
    const double whole = absl::ConsumeSuffix(&number, "%") ? 100 : 1;
    if (!absl::SimpleAtod(number, &target) || !(target > 0 && target <= whole)) {
      return InvalidArgument("the value is %s; give a share above 0 and up to 1, as 0.8 or 80%%",
                             Quote(text));
    }
    target /= whole;
    return {};
  };
}

cli::Setter StoreReleaseHours(double& target) {
  return [&target](const std::string& text) -> Status {
    if (cli::StoreNumber(target, 0.0, 1e9)(text).ok() && (target == 0 || target >= 1e-9)) return {};
    return InvalidArgument("the value is %s; give hours from 1e-9 to 1e9, or 0 for never",
                           Quote(text));
  };
}

cli::Setter StoreRemoteSizes(WorkloadSettings& settings) {
  return [&settings](const std::string& text) -> Status {
    RECKV_ASSIGN_OR_RETURN(settings.sweeps[kRemoteSize], cli::SplitList(text));
    for (const std::string& word : settings.sweeps[kRemoteSize]) {
      double size = 0;
      RECKV_RETURN_IF_ERROR(cli::StoreNumber(size, 0.0, 1e9)(word));
    }
    return {};
  };
}

// An option's own flag, which also takes a list.
cli::Flag SweepFlag(const OptionInfo& option, WorkloadSettings& settings,
                    cli::OptionFlags& options) {
  const auto set = [name = std::string(option.name), &settings,
                    &options](const std::string& text) -> Status {
    RECKV_ASSIGN_OR_RETURN(settings.sweeps[name], cli::SplitList(text));
    for (const std::string& word : settings.sweeps[name])
      RECKV_RETURN_IF_ERROR(options.Set(name, word));
    return {};
  };
  const std::string help =
      std::string(option.help) +
      (option.name.starts_with("gpu") || option.name.starts_with("cpu") ? " [fits the run]" : "");
  return {cli::FlagOf(std::string(option.name)), "LIST", help, set,
          "Cache options that --simulate sweeps, given a list"};
}

std::vector<cli::Flag> WorkloadFlags(WorkloadSettings& settings) {
  TraceOptions& trace = settings.trace_options;
  return {
      {"--data", "FILE_OR_STRING", "A synthetic workload in guidellm's form",
       cli::StoreText(settings.data)},
      {"--trace", "FILE", "An interaction log to replay; - is stdin",
       cli::StoreText(settings.trace)},
      {"--columns", "LIST",
       "As in user=uid,item=3,action=none,time=ts; item=2- is all from 2 on [detected]",
       StoreColumns(trace.log.columns)},
      {"--time-format", "WORD", "s, ms, us, ns or days; for dates dmy or mdy [auto]",
       StoreTimeFormat(trace.log.time_format)},
      {"--skip-bad-rows", "", "Count and skip the rows of a log that cannot be read",
       cli::StoreSwitch(trace.log.skip_bad_rows)},
      {"--session-gap-s", "X", "A longer pause in a user's events ends a request [1800]",
       cli::StoreNumber(trace.session_gap_s, 0.0, 1e12)},
      {"--request-events", "N", "And so does this many events [64]",
       cli::StoreNumber(trace.request_events, 1, 1'000'000)},
      {"--fold-ids", "", "Fold a log's ids and actions into a trained model's tables too",
       cli::StoreSwitch(trace.fold_ids)},
      {"--calls-per-visit", "N", "Each request stands for N calls with the same history [1]",
       cli::StoreNumber(settings.calls_per_visit, 1, 1000)},
      {"--max-requests", "N", "Take only the first so many [all]",
       cli::StoreNumber<uint64_t>(settings.max_requests, 1, UINT64_MAX)},
      {"--warmup-requests", "N", "Serve the first so many, but leave them out of the figures [0]",
       cli::StoreNumber<uint64_t>(settings.warmup_requests, 0, UINT64_MAX)},
      {"--concurrency", "N", "Threads that send requests [1]",
       cli::StoreNumber(settings.concurrency, 1, 1024)},
      {"--rate", "X", "Requests arriving a second; latency counts their wait [0: closed loop]",
       cli::StoreNumber(settings.rate, 0.0, 1e9)},
      {"--slo-ms", "N", "Find the highest rate of Poisson arrivals whose p99 is within N ms",
       cli::StoreNumber(settings.slo_ms, 1e-3, 1e7)},
      {"--release-hours", "H", "New weights every H hours, by a log's times or --rate [0: never]",
       StoreReleaseHours(settings.release_hours)},
      {"--prefetch-lead-ms", "N", "Announce each request to the engine so long before [0: never]",
       cli::StoreNumber(settings.prefetch_lead_ms, 0.0, 1e7)},
      {"--check-requests", "N", "How many are compared with no_cache [a tenth, from 8 to 100]",
       cli::StoreNumber(settings.check_requests, 0, 1'000'000)},
      {"--dry-run", "", "Only read: report events, users, requests and a digest",
       cli::StoreSwitch(settings.dry_run)},
      {"--simulate", "", "Say whether a cache pays, and what to buy, without moving any data",
       cli::StoreSwitch(settings.simulate)},
      {"--target-hit-rate", "X", "With --simulate: the smallest tiers that reach it, as 0.8 or 80%",
       StoreHitRate(settings.target_hit_rate)},
      {"--scale-users", "N",
       "With --simulate: sizes are for N users who behave like the workload's",
       cli::StoreNumber(settings.scale_users, 1.0, 1e11)},
      {"--replicas", "N", "With --simulate: users are hashed to N caches; sizes are for each [1]",
       cli::StoreNumber(settings.replicas, 1, 10'000)},
      {cli::FlagOf(kRemoteSize), "LIST", "With --simulate: GiB in a remote tier [0]",
       StoreRemoteSizes(settings)},
      {"--costs", "LIST", "As in tflops=100,fixed_ms=1,bus_gb_per_s=25,ssd_gb_per_s=3 [measure]",
       StoreCosts(settings.costs)}};
}

// Warns of the flags that this kind of run ignores.
void WarnOfIdleFlags(const WorkloadSettings& settings, const std::set<std::string>& given) {
  const auto warn = [&](std::initializer_list<const char*> flags, const char* when) {
    for (const char* flag : flags) {
      if (given.contains(flag)) LogWarning("%s has no effect %s", flag, when);
    }
  };
  if (settings.trace.empty()) {
    warn({"--columns", "--time-format", "--session-gap-s", "--request-events", "--fold-ids",
          "--skip-bad-rows"},
         "without --trace");
  }
  // Against a server, it sets the pace of a warm-up.
  const bool remote = settings.server.wanted();
  if (!remote || settings.warmup_requests == 0) {
    if (settings.slo_ms > 0) {
      warn({"--concurrency"}, "with --slo-ms");
    } else if (remote && settings.rate > 0) {
      warn({"--concurrency"}, "with --url and --rate");
    }
  }
  if (settings.slo_ms > 0 && settings.release_hours == 0) warn({"--rate"}, "with --slo-ms");
  if (settings.simulate) warn({"--concurrency", "--check-requests"}, "with --simulate");
  if (!settings.simulate && !given.contains("--html")) warn({"--costs"}, "without --simulate");
}

}  // namespace

void AddWorkloadFlags(cli::Command& command, WorkloadSettings& settings,
                      cli::OptionFlags& options) {
  for (cli::Flag& flag : WorkloadFlags(settings)) {
    flag.group = "Workloads, in place of the scenarios";
    command.flags.push_back(std::move(flag));
  }
  for (const OptionInfo& option : DescribeOptions({})) {
    if (option.name.ends_with("_cache_gb") || option.name == "eviction") {
      command.flags.push_back(SweepFlag(option, settings, options));
    }
  }
}

Status CheckWorkloadFlags(const WorkloadSettings& settings, const std::set<std::string>& given) {
  constexpr size_t kMaxPoints = 1024;
  WorkloadSettings unused;
  for (const cli::Flag& flag : WorkloadFlags(unused)) {
    if (!settings.wanted() && given.contains(flag.names)) {
      return InvalidArgument("%s needs a workload; add --data or --trace", flag.names);
    }
  }
  if (!settings.data.empty() && !settings.trace.empty()) {
    return InvalidArgument("--data and --trace are both given; keep one");
  }
  if (settings.slo_ms > 0 && settings.simulate)
    return InvalidArgument("--slo-ms measures, and --simulate does not; keep one");
  if (settings.replicas > 1 && settings.sweeps.contains(kRemoteSize)) {
    return InvalidArgument(
        "--replicas is %d, but replicas would share the store of --remote-cache-gb; leave out "
        "--replicas, and give the sizes of the whole fleet",
        settings.replicas);
  }
  for (const char* flag :
       {"--target-hit-rate", "--scale-users", "--replicas", "--remote-cache-gb"}) {
    if (given.contains(flag) && !settings.simulate)
      return InvalidArgument("%s is for a simulation; add --simulate", flag);
  }
  size_t points = 1;
  for (const auto& [name, words] : settings.sweeps) {
    if (words.size() > 1 && !settings.simulate) {
      return InvalidArgument("%s has %d values; give one, or add --simulate to sweep them",
                             cli::FlagOf(name), words.size());
    }
    if ((points *= words.size()) > kMaxPoints) {
      return InvalidArgument("with %s the sweep is over the limit of %d points; shorten the lists",
                             cli::FlagOf(name), kMaxPoints);
    }
  }
  WarnOfIdleFlags(settings, given);
  return {};
}

}  // namespace reckv::bench
