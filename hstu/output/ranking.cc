#include "hstu/output/ranking.h"

#include <algorithm>
#include <charconv>
#include <limits>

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
    return rule.Accepts(value) ? Status() : rule.Refuse(Formatted("%g", value));
  }));
  if (resolved.task >= num_outputs) {
    return InvalidArgument("task is %d, but the model has %d output%s; give at most %d",
                           resolved.task.value(), num_outputs, num_outputs == 1 ? "" : "s",
                           num_outputs - 1);
  }
  return resolved;
}

Result<std::vector<RankedItem>> Rank(const Request& request, std::span<const float> logits,
                                     int num_outputs, const RankingOptions& resolved,
                                     Pacer& pacer) {
  const RankingShape shape = RankingShape::Of(request, resolved);
  absl::flat_hash_set<int64_t> seen;
  seen.reserve(shape.history);
  RECKV_RETURN_IF_ERROR(pacer.For(shape.history, [&](size_t begin, size_t end) {
    seen.insert(request.items.data() + begin, request.items.data() + end);
  }));

  Shortlist shortlist(shape, resolved);
  std::vector<RankedItem> piece;
  for (size_t first = 0; first < shape.offered; first += piece.size()) {
    piece.resize(std::min(Shortlist::kPieceItems, shape.offered - first));
    const float* const scores = &logits[first * num_outputs + *resolved.task];
    for (size_t i = 0; i < piece.size(); ++i)
      piece[i] = {request.candidates[first + i], scores[i * num_outputs]};
    if (!seen.empty()) {
      for (auto& [item, score] : piece) {
        if (seen.contains(item)) score = Penalized(score, resolved);
      }
    }
    RECKV_RETURN_IF_ERROR(shortlist.Add(shortlist.Sift(piece), pacer));
    RECKV_RETURN_IF_ERROR(pacer.Count(piece.size()));
  }
  return std::move(shortlist).Finish(pacer);
}

uint64_t RankPeakBytes(const RankingShape& shape) {
  // A hash set has a byte beside each slot, and is at least 7/16 full.
  return shape.history * (sizeof(int64_t) + 1) * 16 / 7 +
         std::min(Shortlist::kPieceItems, shape.offered) * sizeof(RankedItem) +
         Shortlist::PeakBytes(shape);
}

}  // namespace reckv
