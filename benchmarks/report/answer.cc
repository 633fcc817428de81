// A simulation's answer: what to buy, and what that rests on.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmarks/report/conclusion.h"
#include "benchmarks/report/table.h"
#include "device/codec.h"

namespace reckv::bench {
namespace {

std::string CodecName(const Options& options) { return WordOf(options, "offload_codec"); }

// Without a GPU, the gpu tier is a pool in host memory.
double MemoryGiB(const Options& options, const Costs& costs) {
  return options.cpu_cache_gb + (costs.on_cpu() ? options.gpu_cache_gb : 0);
}

std::string Machines(double count, const Costs& costs) {
  return absl::StrCat(Figure(count), " ", costs.Noun(), count == 1 ? "" : "s");
}

std::string Rate(double per_second) {
  if (per_second < 0.01) return Figure(86400 * per_second) + " requests a day";
  return Figure(per_second) + " requests a second";
}

class AnswerWriter {
 public:
  AnswerWriter(const WorkloadSettings& settings, const Simulation& simulation)
      : settings_(settings),
        simulation_(simulation),
        costs_(simulation.costs),
        advice_(simulation.advice.front()),
        point_(advice_.choice.point) {}

  Conclusion Write() const {
    Conclusion conclusion = {Assumption() + Verdict() + DailyVerdict(),
                             {Saving(), Headroom(), Target(), Wear(), Prefetches(), Replicas(),
                              Reach(), Pace(), Basis()},
                             Next()};
    std::erase(conclusion.findings, "");
    return conclusion;
  }

 private:
  std::string Assumption() const {
    if (advice_.facts.releases > 0)
      return "With new weights every " + TimeSpan(3600 * advice_.facts.release_hours) + ", ";
    return advice_.facts.release_hours > 0 ? "Until the first release, "
                                           : "If the weights never change, ";
  }

  std::string Verdict() const {
    const std::string rate = Rate(simulation_.rate);
    const std::string without = Machines(advice_.uncached_machines, costs_);
    if (!advice_.pays && simulation_.sizes_chosen)
      return absl::StrFormat("a cache will not pay: %s take %s without one, before headroom.", rate,
                             without);
    if (!advice_.pays) {
      return absl::StrFormat(
          "these tiers will not pay: %s take %s with them and %s without, before headroom.", rate,
          Machines(advice_.machines, costs_), Figure(advice_.uncached_machines));
    }
    if (advice_.machines == advice_.uncached_machines) {
      return absl::StrFormat(
                 "%s take %s with RecKV or without, before headroom, but it cuts a request from %s "
                 "to %s. ",
                 rate, without, Latency(point_.uncached_mean_ms), Latency(point_.latency.mean_ms)) +
             Equipment();
    }
    return absl::StrFormat("%s take %s with RecKV and %s without, before headroom. %s", rate,
                           Machines(advice_.machines, costs_), Figure(advice_.uncached_machines),
                           Equipment());
  }

  std::string Equipment() const {
    const Options& each = advice_.each;
    std::vector<std::string> parts;
    if (!costs_.on_cpu()) parts.push_back(Bytes(each.gpu_cache_gb) + " of its own memory");
    if (const double gib = MemoryGiB(each, costs_); gib > 0)
      parts.push_back(Bytes(gib) + (costs_.on_cpu() ? " of memory" : " of host memory"));
    if (advice_.flash_gb > 0) parts.push_back(Bytes(advice_.flash_gb) + " of flash");
    if (point_.remote_gb > 0) parts.push_back("a shared store of " + Bytes(point_.remote_gb));
    return absl::StrCat(advice_.machines > 1 ? "Each" : "It",
                        simulation_.sizes_chosen ? " needs " : " has ", ListOf(parts),
                        " for the cache",
                        simulation_.sizes_chosen && advice_.flash_gb == 0 ? "; buy no SSD." : ".");
  }

  // Few keep their weights for good, so the headline also gives the commonest other case.
  std::string DailyVerdict() const {
    if (simulation_.advice.size() == 1 || !advice_.pays) return "";
    const Advice& daily = *std::ranges::find(
        simulation_.advice, 24, [](const Advice& advice) { return advice.facts.release_hours; });
    if (daily.facts.releases == 0) return "";
    if (!daily.pays) return " With daily releases, it will not pay.";
    if (advice_.machines == advice_.uncached_machines) {
      return " With daily releases, a request takes " +
             Latency(daily.choice.point.latency.mean_ms) + ".";
    }
    return " With daily releases, it takes " + Machines(daily.machines, costs_) + ".";
  }

  std::string Saving() const {
    if (!advice_.pays && simulation_.sizes_chosen) {
      return absl::StrFormat(
          "A request takes %s with no cache. No tier that fits in the %ss saves enough, so buy no "
          "SSD and no more memory.",
          Latency(point_.uncached_mean_ms), costs_.Noun());
    }
    std::string text = absl::StrFormat(
        "The cache reuses %s of the history tokens. A request takes %s on average, against %s with "
        "no cache.",
        Percent(HitRate(point_.tokens, advice_.demand)), Latency(point_.latency.mean_ms),
        Latency(point_.uncached_mean_ms));
    if (RoundingOf(point_.options.offload_codec) != OffloadCodec::kNone) {
      absl::StrAppend(&text, " That is with offload_codec ", CodecName(point_.options),
                      ", which changes scores slightly.");
    }
    return text;
  }

  // Those that hold a large tier may have time to spare already.
  std::string Headroom() const {
    constexpr double kLoad = 0.7;
    const auto needed = [&](double machines, double ms) {
      return std::max(machines, std::ceil(simulation_.rate * ms / 1000 / kLoad));
    };
    std::string text = absl::StrFormat(
        "The counts let a %s be busy all the time, and the times leave out queueing. To be at most "
        "%g%% busy takes %s without a cache",
        costs_.Noun(), 100 * kLoad,
        Machines(needed(advice_.uncached_machines, point_.uncached_mean_ms), costs_));
    if (advice_.pays)
      absl::StrAppend(&text, ", and ", Figure(needed(advice_.machines, point_.work_ms)),
                      " with it");
    return text + ".";
  }

  std::string Target() const {
    if (settings_.target_hit_rate == 0 || (advice_.choice.reaches && advice_.pays)) return "";
    const bool can =
        advice_.choice.reaches || std::ranges::any_of(advice_.plans, &TierChoice::reaches);
    return absl::StrFormat(
        "A hit rate of %s%% %s.", Figure(100 * settings_.target_hit_rate),
        can ? "can be had, but the tiers for it would not pay" : "is out of reach");
  }

  std::string Wear() const {
    if (advice_.flash_gb == 0 || !advice_.pays) return "";
    return absl::StrFormat(
        "Each drive takes %s of writes a day, so it must be rated for %s a day. "
        "--ssd-write-gb-per-day trades hits for less wear.",
        Bytes(advice_.flash_gb_per_day),
        Count(std::llround(std::max(1.0, std::ceil(advice_.flash_gb_per_day / advice_.flash_gb))),
              "drive write"));
  }

  std::string Prefetches() const {
    if (settings_.prefetch_lead_ms == 0) return "";
    return absl::StrFormat(
        "On idle %ss, prefetches compute %s of the history tokens ahead. That shortens the wait, "
        "but it is not reuse and saves no work.",
        costs_.Noun(), Percent(Share(point_.computed_ahead, advice_.demand.tokens)));
  }

  std::string Replicas() const {
    if (settings_.replicas >= advice_.machines) return "";
    if (settings_.replicas > 1) {
      return absl::StrFormat("The %d replicas cannot keep up, so their tiers are divided among %s.",
                             settings_.replicas, Machines(advice_.machines, costs_));
    }
    return !simulation_.sizes_given ? ""
                                    : "The sizes that you gave are the whole fleet's. With "
                                      "--replicas they are each one's.";
  }

  std::string Reach() const {
    return Ceiling(advice_.facts, advice_.demand) +
           (settings_.warmup_requests == 0
                ? " The cache starts empty; --warmup-requests shows a steady state."
                : "");
  }

  std::string Pace() const {
    const std::string users = Count(std::llround(advice_.facts.users * simulation_.scale), "user");
    if (simulation_.log_rate == 0) {
      return absl::StrFormat("This is for %s. The workload has no times, so %s.", users,
                             settings_.rate > 0 ? "--rate dates its requests"
                                                : "the rate is assumed; give yours with --rate");
    }
    if (settings_.rate == 0) {
      return absl::StrFormat(
          "This is for %s, at the log's average pace. Give %s--rate for their peak.", users,
          settings_.scale_users > 0 ? "" : "--scale-users for all your users, and ");
    }
    return absl::StrFormat(
        "At the log's pace, %s send %s. --rate scales the work and the writes, "
        "but users return and releases fall as in the log. If your rate comes from more users or "
        "more calls, give --scale-users or --calls-per-visit.",
        users, Rate(simulation_.log_rate));
  }

  std::string Basis() const {
    const bool stated = costs_.origin == Costs::Origin::kStated;
    return absl::StrFormat(
        "Hit rates are simulated, and times are projected from %s. The verdict knows no prices: a "
        "tier pays if it saves %g%% of the %ss, or halves their work.",
        costs_.origin == Costs::Origin::kMeasured
            ? "costs measured on this machine, on device " + costs_.device
        : stated ? "the stated costs"
                 : "round numbers that describe no machine",
        100 * kLeastSaving, costs_.Noun());
  }

  std::string Next() const {
    if (!simulation_.sizes_chosen) return "Leave out the sizes, and the simulation chooses them.";
    if (!advice_.pays) return "";
    const Options& each = advice_.each;
    std::string flags;
    if (each.gpu_cache_gb > Options().gpu_cache_gb)
      flags = absl::StrFormat("--gpu-cache-gb %.10g ", each.gpu_cache_gb);
    if (each.ssd_cache_gb > 0 && each.ssd_write_gb_per_day > 0)
      absl::StrAppendFormat(&flags, "--ssd-write-gb-per-day %.10g ", each.ssd_write_gb_per_day);
    return absl::StrFormat(
        "Start each replica with %s--cpu-cache-gb %.10g --ssd-cache-gb %.10g --offload-codec %s.%s",
        flags, each.cpu_cache_gb, each.ssd_cache_gb, CodecName(each),
        settings_.states_releases ? "" : " If your weights change, give --release-hours first.");
  }

  const WorkloadSettings& settings_;
  const Simulation& simulation_;
  const Costs& costs_;
  const Advice& advice_;
  const SimulatedPoint& point_;
};

}  // namespace

std::string CadenceName(const Advice& advice) {
  const double hours = advice.facts.release_hours;
  const auto* const found = std::ranges::find(kCadences, hours, &Cadence::hours);
  return found != kCadences.end() ? found->name : "every " + TimeSpan(3600 * hours);
}

std::vector<TableRow> AnswerTable(const Simulation& simulation) {
  const Costs& costs = simulation.costs;
  const Advice& first = simulation.advice.front();
  std::vector<TableRow> lines = {
      {"new weights", "reusable", "hit rate", "*mean ms", absl::StrCat("*", costs.Noun(), "s"),
       costs.has_gpu() ? "GPU + host each" : "memory each", "flash each", "verdict"}};
  for (const Advice& advice : simulation.advice) {
    TableRow& cells = lines.emplace_back(lines.front().size(), "-");
    cells.front() = CadenceName(advice);
    if (&advice != &first && advice.facts.releases == 0) {
      cells.back() = "traffic too short";
      continue;
    }
    const SimulatedPoint& point = advice.choice.point;
    cells[1] = Percent(Share(advice.demand.reusable_tokens, advice.demand.tokens));
    cells.back() = !advice.pays                                      ? "will not pay"
                   : simulation.sizes_chosen && advice.flash_gb == 0 ? "pays; buy no SSD"
                                                                     : "pays";
    if (!advice.pays && simulation.sizes_chosen) continue;
    std::string memory = Bytes(MemoryGiB(advice.each, costs));
    if (costs.has_gpu()) memory.insert(0, Bytes(advice.each.gpu_cache_gb) + " + ");
    std::ranges::copy(
        TableRow{Percent(HitRate(point.tokens, advice.demand)), Milliseconds(point.latency.mean_ms),
                 Figure(advice.machines), memory, Bytes(advice.flash_gb)},
        cells.begin() + 2);
  }
  lines.push_back({"no cache", "-", "-", Milliseconds(first.choice.point.uncached_mean_ms),
                   Figure(first.uncached_machines), "-", "-", "-"});
  return lines;
}

Conclusion ConcludeOfSimulation(const WorkloadSettings& settings, const Simulation& simulation) {
  return AnswerWriter(settings, simulation).Write();
}

}  // namespace reckv::bench
