#include "benchmarks/report/conclusion.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmarks/report/words.h"

namespace reckv::bench {
namespace {

// `row` has a cached history.
std::string WhatWasReused(const Settings& settings, const Row& row) {
  const SweepPoint& point = row.point;
  std::string text = absl::StrFormat("The cache held %s of each user's %s history tokens.",
                                     Count(point.cached_tokens), Count(point.request_tokens));
  if (settings.append_history_len > 0) {
    return text + absl::StrFormat(
                      " The %s that a request appends are new, so they are computed with or "
                      "without a cache, as are its candidates.",
                      Count(settings.append_history_len, "event"));
  }
  return text + " The candidates are computed with or without a cache.";
}

std::string WhatItSaved(const Report& report, const Row& best) {
  std::vector<std::string> times;
  for (const Row& row : report.rows) {
    if (row.point != best.point || !row.scenario.tier) continue;
    times.push_back(absl::StrCat(Latency(row.median_ms()), " from ",
                                 InfoOf(*row.scenario.tier).in_words,
                                 row.restore == "auto" ? " under restore auto" : ""));
  }
  const double error = std::ranges::max(report.rows, {}, &Row::max_abs_error).max_abs_error;
  return absl::StrFormat(
      "A request took %s, against %s with no cache. %s", ListOf(times), Latency(best.uncached_ms),
      error == 0 ? "The logits were the same."
                 : absl::StrFormat("The logits differed by %.2g at most.", error));
}

void AddCaveats(const Report& report, std::vector<std::string>& findings) {
  std::vector<std::string> losers;
  for (const Row& row : report.rows) {
    const std::string note =
        absl::StrFormat("At history %d, %s.", row.point.history_len, row.note());
    if (!row.note().empty() && std::ranges::count(findings, note) == 0) findings.push_back(note);
    if (row.is_hit() && row.restore == "load" && row.speed_up() < 1) {
      const std::string loser = absl::StrFormat("%s at history %d", std::string(row.scenario.name),
                                                row.point.history_len);
      if (std::ranges::count(losers, loser) == 0) losers.push_back(loser);
    }
  }
  if (losers.empty()) return;
  findings.push_back("Loading was slower than recomputing for " + ListOf(losers) +
                     ". The library's default, restore auto, recomputes in such a case.");
}

std::string WhatToTry(const Settings& settings) {
  if (settings.append_history_len > 0) {
    return "Most returning users bring few new events. Add --only-onboard to time a request with "
           "none, and --scenarios no_cache,gpu_hit,cpu_hit,ssd_hit to compare the tiers.";
  }
  return "To see how often your own users would hit, and what to buy, run with --trace YOUR_LOG "
         "--simulate.";
}

}  // namespace

std::string Compared(double speed_up) {
  if (speed_up > 0.95 && speed_up < 1.05) return "about as fast as";
  return absl::StrFormat("%.1f times as %s as", std::max(speed_up, 1 / speed_up),
                         speed_up > 1 ? "fast" : "slow");
}

// It speaks of the longest history, at the first batch size.
Conclusion Conclude(const Report& report) {
  if (report.workload) return Conclude(report, *report.workload);
  const Row& best = *std::ranges::max_element(report.rows, {}, [&](const Row& row) {
    return std::tuple(row.is_hit(), row.point.history_len,
                      row.point.batch_size == report.settings.batch_sizes.front(),
                      -row.median_ms());
  });
  Conclusion conclusion = {.next = WhatToTry(report.settings)};
  if (best.is_hit()) {
    conclusion.headline =
        absl::StrFormat("With %s cached in %s, a request was %s with no cache.",
                        Count(best.point.history_len, "event"),
                        InfoOf(*best.scenario.tier).in_words, Compared(best.speed_up()));
    conclusion.findings = {WhatWasReused(report.settings, best), WhatItSaved(report, best)};
  } else {
    conclusion.headline =
        absl::StrFormat("With a history of %s and nothing reused, a request took %s.",
                        Count(best.point.history_len, "event"), Latency(best.median_ms()));
    conclusion.next =
        "To time a hit, run --scenarios no_cache,cpu_hit --history-len 1024 --only-onboard.";
  }
  AddCaveats(report, conclusion.findings);
  return conclusion;
}

}  // namespace reckv::bench
