#include "hstu/output/ranking_rates.h"

#include <sys/mman.h>

#include <random>
#include <vector>

#include "base/units.h"
#include "hstu/output/ranking.h"

namespace reckv {
namespace {

// A few milliseconds cannot measure these ratios. They are fitted to the `finish` benchmarks.
constexpr double kColdSlowdown = 1.2;       // What a pass over memory adds to one over the cache.
constexpr double kSetMissInInserts = 11;    // Reaching a slot of a set that no cache holds.
constexpr double kPenalizedSlowdown = 1.4;  // A penalized score may have twice the digits to sort.

// Times Rank, with other scores in every call so that the processor cannot learn its branches.
double TimeRank(size_t candidates, size_t history, const RankingOptions& options) {
  const size_t calls = DivCeil<size_t>(256, candidates + history + 8);
  std::minstd_rand random;
  Request request = {.items = std::vector<int64_t>(history),
                     .candidates = std::vector<int64_t>(candidates)};
  for (int64_t& id : request.items) id = static_cast<int64_t>(random());
  for (int64_t& id : request.candidates) id = static_cast<int64_t>(random());
  std::vector<float> logits(kTimingAttempts * calls * candidates);
  for (float& logit : logits) logit = std::uniform_real_distribution<float>(-3, 3)(random);
  const RankingOptions resolved = *ResolveRanking(options, {}, 1);
  const double seconds = QuickestSeconds([&](size_t attempt) {
    for (size_t call = attempt * calls; call < (attempt + 1) * calls; ++call) {
      Pacer pacer;
      std::vector<Answer> answers(1);
      const auto own = std::span(logits).subspan(call * candidates, candidates);
      answers[0].ranked = *Rank(request, own, 1, resolved, pacer);
    }
  });
  return seconds / calls;
}

double TimeFreshByte() {
  constexpr size_t kBytes = 256 * kKiB;
  const double seconds = QuickestSeconds([](size_t) {
    void* const memory =
        mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return;
    for (size_t at = 0; at < kBytes; at += 4 * kKiB) static_cast<volatile char*>(memory)[at] = 1;
    munmap(memory, kBytes);
  });
  return seconds / kBytes;
}

// It rises from 0 to 1 as an array outgrows the processor's caches, and what the allocator keeps
// for reuse.
double Coldness(double bytes) { return bytes / (bytes + 32 * kMiB); }

// Gives how many items a shortlist's selections go over, if the scores come in no order. The items
// offered grow by a like factor between any two selections.
double ItemsSelected(const RankingShape& shape) {
  if (shape.kept == shape.offered) return 0;
  const size_t held = RoundUp(shape.prune_at(), Shortlist::kPieceItems);
  if (shape.offered <= held) return shape.offered;
  const double kept = shape.kept;
  const double later = std::log(1.0 * shape.offered / held) / std::log(shape.prune_at() / kept);
  return held + (later + 0.25) * shape.prune_at();
}

}  // namespace

const RankingRates& RankingRates::OfThisMachine() {
  static const RankingRates rates;
  return rates;
}

// Each rate is what the rates before it leave unexplained of a request that is mostly its stage.
RankingRates::RankingRates() : fresh_byte_(TimeFreshByte()) {
  for (size_t i = 0; i < kSortSizes.size(); ++i) sort_[i] = TimeRank(kSortSizes[i], 0, {});
  const auto unexplained = [&](size_t candidates, size_t history, const RankingOptions& options) {
    const Request request = {.items = std::vector<int64_t>(history),
                             .candidates = std::vector<int64_t>(candidates)};
    const auto shape = RankingShape::Of(request, *ResolveRanking(options, {}, 1));
    return std::max(TimeRank(candidates, history, options) - RankSeconds(shape), 0.0);
  };
  constexpr size_t kItems = 2048;
  select_ = unexplained(kItems, 0, {.top_k = kItems / 4}) /
            ItemsSelected({.offered = kItems, .kept = kItems / 4});
  sift_ = unexplained(8 * kItems, 0, {.top_k = 1}) / (8 * kItems);
  softmax_ = unexplained(kItems, 0, {.top_k = 2, .top_p = 0.5}) / kItems;
  remember_ = unexplained(1, kItems, {.presence_penalty = 1}) / kItems;
  look_up_ = unexplained(kItems, 100, {.presence_penalty = 1, .top_k = 1}) / kItems;
}

double RankingRates::AtSize(double seconds, double bytes) const {
  return seconds + Coldness(bytes) * (kColdSlowdown * seconds + fresh_byte_ * bytes);
}

double RankingRates::SortSeconds(size_t items) const {
  size_t above = 1;
  while (above + 1 < kSortSizes.size() && kSortSizes[above] < items) ++above;
  const double slope =
      (sort_[above] - sort_[above - 1]) / (kSortSizes[above] - kSortSizes[above - 1]);
  return sort_[above - 1] + slope * (items - kSortSizes[above - 1]);
}

double RankingRates::ShortlistSeconds(const RankingShape& shape) const {
  double seconds = SortSeconds(shape.kept) * (shape.history > 0 ? kPenalizedSlowdown : 1) +
                   select_ * ItemsSelected(shape);
  if (shape.needs_softmax) seconds += softmax_ * shape.kept / 2;  // Finding the head's end.
  return AtSize(seconds, Shortlist::PeakBytes(shape));
}

double RankingRates::KeepSeconds(const RankingShape& shape) const {
  const double passed =
      std::max<double>(shape.kept, ItemsSelected(shape)) + 2 * Shortlist::kPieceItems;
  return ShortlistSeconds(shape) + kSiftsInScan * sift_ * std::min<double>(passed, shape.offered);
}

double RankingRates::RankSeconds(const RankingShape& shape) const {
  double seconds = ShortlistSeconds(shape) + sift_ * (shape.offered - shape.kept);
  if (shape.needs_softmax) seconds += softmax_ * shape.offered;
  if (shape.history == 0) return seconds;
  const double miss = kSetMissInInserts * remember_ * Coldness(16.0 * shape.history);
  return seconds + (remember_ + miss) * shape.history + (look_up_ + miss) * shape.offered;
}

}  // namespace reckv
