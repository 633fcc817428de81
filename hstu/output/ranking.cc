#include "hstu/output/ranking.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "base/config/nearest_name.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

template <typename Number>
struct Rule {
  using Limits = std::numeric_limits<Number>;

  const char* name;
  std::optional<Number> RankingOptions::*field;
  Number neutral;
  const char* wanted;
  Number min = 0;
  Number max = Limits::max();

  bool Accepts(Number value) const { return value >= min && value <= max; }  // Never a NaN.
  Status Refuse(const std::string& seen) const {
    return InvalidArgument("%s is %s; give %s", name, seen, wanted);
  }
};

// Stops at the first error that `visit` gives.
template <typename Visit>
Status ForEachRule(const Visit& visit) {
  using Whole = Rule<int64_t>;
  using Real = Rule<double>;
  using Fields = RankingOptions;
  Status status;
  [&](const auto&... rules) { (void)((status = visit(rules)).ok() && ...); }(
      Whole{"task", &Fields::task, 0, "the index of one of the model's outputs, from 0"},
      Real{"repetition_penalty", &Fields::repetition_penalty, 1, "a number above 0; 1 is none",
           Real::Limits::denorm_min()},
      Real{"presence_penalty", &Fields::presence_penalty, 0, "a finite number; 0 is none",
           Real::Limits::lowest()},
      Real{"temperature", &Fields::temperature, 1, "a finite number of 0 or more"},
      Whole{"top_k", &Fields::top_k, 0, "a whole number of 0 or more; 0 keeps all"},
      Real{"top_p", &Fields::top_p, 1, "a number from 0 to 1; 1 keeps all", 0, 1},
      Real{"min_p", &Fields::min_p, 0, "a number from 0 to 1; 0 keeps all", 0, 1});
  return status;
}

void Penalize(std::span<const int64_t> history, double repetition, double presence,
              std::span<RankedItem> ranked) {
  if (repetition == 1 && presence == 0) return;
  const absl::flat_hash_set<int64_t> seen(history.begin(), history.end());
  for (auto& [item, score] : ranked) {
    if (!seen.contains(item)) continue;
    score = (score > 0 ? score / repetition : score * repetition) - presence;
  }
}

// Each item's probability over the best one's. Items that tie with the best, even at infinity,
// count as much as it does.
std::vector<double> RelativeOdds(std::span<const RankedItem> sorted, double temperature) {
  const double best = sorted.front().score;
  std::vector<double> odds;
  odds.reserve(sorted.size());
  for (const auto& [item, score] : sorted) {
    if (score == best || std::isnan(best)) {
      odds.push_back(1);
    } else {
      odds.push_back(std::isnan(score) ? 0 : std::exp((score - best) / temperature));
    }
  }
  return odds;
}

// Each filter keeps a head of the list, and judges by probabilities over all of it.
size_t ItemsKept(std::span<const RankedItem> sorted, double temperature, size_t top_k, double top_p,
                 double min_p) {
  if (sorted.empty()) return 0;
  if (temperature == 0) return 1;
  const size_t most = top_k == 0 ? sorted.size() : std::min(top_k, sorted.size());
  if (top_p == 1 && min_p == 0) return most;
  const std::vector<double> odds = RelativeOdds(sorted, temperature);
  // A sum reaches its total early when the last terms are too small to add.
  const double enough =
      top_p == 1 ? INFINITY : top_p * std::accumulate(odds.begin(), odds.end(), 0.0);
  size_t kept = 1;
  for (double sum = odds[0]; kept < most && sum < enough && odds[kept] >= min_p; ++kept) {
    sum += odds[kept];
  }
  return kept;
}

}  // namespace

Status RankingOptions::Set(std::string_view name, std::string_view text) {
  std::vector<std::string_view> others;
  bool found = false;
  RECKV_RETURN_IF_ERROR(ForEachRule([&](const auto& rule) -> Status {
    if (name != rule.name) {
      others.emplace_back(rule.name);
      return {};
    }
    found = true;
    auto value = rule.neutral;
    const char* const end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || stop != end || !rule.Accepts(value)) {
      return rule.Refuse(Quote(text));
    }
    this->*rule.field = value;
    return {};
  }));
  if (found) return {};
  return UnknownName("ranking option", name, others);
}

Result<RankingOptions> ResolveRanking(const RankingOptions& request, const RankingOptions& defaults,
                                      int num_outputs) {
  RankingOptions resolved;
  RECKV_RETURN_IF_ERROR(ForEachRule([&](const auto& rule) {
    const auto field = rule.field;
    const auto value = (request.*field).value_or((defaults.*field).value_or(rule.neutral));
    resolved.*field = value;
    return rule.Accepts(value) ? Status() : rule.Refuse(absl::StrFormat("%g", value));
  }));
  if (resolved.task >= num_outputs) {
    return InvalidArgument("task is %d, but the model has %d output%s; give at most %d",
                           resolved.task.value(), num_outputs, num_outputs == 1 ? "" : "s",
                           num_outputs - 1);
  }
  return resolved;
}

std::vector<RankedItem> Rank(const Request& request, std::span<const float> logits, int num_outputs,
                             const RankingOptions& resolved) {
  std::vector<RankedItem> ranked(request.candidates.size());
  for (size_t i = 0; i < ranked.size(); ++i) {
    ranked[i] = {request.candidates[i], logits[i * num_outputs + resolved.task.value()]};
  }
  Penalize(request.items, resolved.repetition_penalty.value(), resolved.presence_penalty.value(),
           ranked);
  std::stable_sort(ranked.begin(), ranked.end(), [](const RankedItem& a, const RankedItem& b) {
    return a.score > b.score || (std::isnan(b.score) && !std::isnan(a.score));
  });
  ranked.resize(ItemsKept(ranked, resolved.temperature.value(), resolved.top_k.value(),
                          resolved.top_p.value(), resolved.min_p.value()));
  return ranked;
}

}  // namespace reckv
