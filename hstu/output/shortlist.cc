#include "hstu/output/shortlist.h"

#include <algorithm>
#include <bit>

#include "hstu/output/radix.h"

namespace reckv {
namespace {

constexpr uint64_t kSignBit = uint64_t{1} << 63;

// A better score has a lesser key. The two zeros share one, and every NaN has the greatest. The low
// bits that are 0 in a score stay so, which saves the sort their digits.
constexpr auto kKeyOfScore = [](const RankedItem& item) {
  constexpr auto kInfinity = std::bit_cast<uint64_t>(double{INFINITY});
  constexpr uint64_t kKeyOfNan = uint64_t{0xFFF8} << 48;
  const auto bits = std::bit_cast<uint64_t>(item.score);
  const uint64_t magnitude = bits & ~kSignBit;
  const uint64_t positive = (bits >> 63) - 1;  // A mask, since a branch would be a coin toss.
  return magnitude > kInfinity ? kKeyOfNan : kSignBit + ((magnitude ^ positive) - positive);
};

double ScoreOfKey(uint64_t key) {
  return key > kSignBit ? -std::bit_cast<double>(key - kSignBit)
                        : std::bit_cast<double>(kSignBit - key);
}

size_t CapacityFor(const RankingShape& shape) {
  return std::min(shape.offered, shape.prune_at() + Shortlist::kPieceItems);
}

}  // namespace

RankingShape RankingShape::Of(const Request& request, const RankingOptions& resolved,
                              size_t catalogue_items) {
  const size_t offered = request.retrieve > 0 ? catalogue_items : request.candidates.size();
  size_t kept = offered;
  for (const int64_t most :
       {request.retrieve, *resolved.top_k, int64_t{resolved.temperature == 0 ? 1 : 0}}) {
    if (most > 0) kept = std::min<size_t>(kept, most);
  }
  const bool reads_history =
      request.exclude_seen || resolved.repetition_penalty != 1 || resolved.presence_penalty != 0;
  return {.offered = offered,
          .kept = kept,
          .history = reads_history && offered > 0 ? request.items.size() : 0,
          .needs_softmax = resolved.top_p != 1 && kept > 1};
}

// Beside the items there are, in turn, the selection's keys, the sort's copy and the result.
uint64_t Shortlist::PeakBytes(const RankingShape& shape) {
  const size_t capacity = CapacityFor(shape);
  return capacity * sizeof(RankedItem) +
         std::max(capacity * sizeof(uint64_t), shape.kept * sizeof(RankedItem));
}

Shortlist::Shortlist(const RankingShape& shape, const RankingOptions& resolved)
    : shape_(shape), options_(&resolved) {
  items_.reserve(CapacityFor(shape));
}

// Gives an item's probability over the best one's. Items that tie with the best, even at infinity,
// count as much as it does.
double Shortlist::Odds(double score, double best) const {
  if (score == best || std::isnan(best)) return 1;
  return std::isnan(score) ? 0 : std::exp((score - best) / *options_->temperature);
}

Shortlist::Sifted Shortlist::Sift(std::span<RankedItem> piece) const {
  Softmax softmax;
  if (shape_.needs_softmax) {
    uint64_t best = kKeyOfScore({.score = NAN});
    for (const RankedItem& item : piece) best = std::min(best, kKeyOfScore(item));
    softmax.best = ScoreOfKey(best);
    for (const RankedItem& item : piece) softmax.total += Odds(item.score, softmax.best);
  }
  const uint64_t bar = bar_;
  if (bar == UINT64_MAX) return {piece, softmax};
  size_t size = 0;
  for (const RankedItem item : piece) {
    piece[size] = item;
    size += kKeyOfScore(item) < bar ? 1 : 0;
  }
  return {piece.first(size), softmax};
}

Status Shortlist::Add(const Sifted& piece, Pacer& pacer) {
  if (shape_.needs_softmax) {
    const double best = std::fmax(softmax_.best, piece.softmax.best);
    softmax_ = {best, softmax_.total * Odds(softmax_.best, best) +
                          piece.softmax.total * Odds(piece.softmax.best, best)};
  }
  items_.insert(items_.end(), piece.items.begin(), piece.items.end());
  return items_.size() >= shape_.prune_at() ? Prune(pacer) : pacer.Count(piece.items.size());
}

Status Shortlist::Prune(Pacer& pacer) {
  RECKV_ASSIGN_OR_RETURN(bar_, radix::Select(items_, shape_.kept, kKeyOfScore, pacer));
  if (!shape_.needs_softmax) floor_ = static_cast<float>(ScoreOfKey(bar_));
  return {};
}

// top_p and min_p each keep a head of the sorted items, and judge by probabilities over all that
// were offered.
Result<size_t> Shortlist::LengthOfHead(Pacer& pacer) const {
  const double min_p = *options_->min_p;
  if (items_.empty() || (!shape_.needs_softmax && min_p == 0)) return items_.size();
  // With a top_p of 1 every item stays, even one that is too small to add to the sum.
  const double enough = shape_.needs_softmax ? *options_->top_p * softmax_.total : INFINITY;
  size_t length = 1;
  double sum = 1;
  RECKV_RETURN_IF_ERROR(pacer.For(items_.size(), [&](size_t, size_t end) {
    for (; length < end && sum < enough; ++length) {
      const double odds = Odds(items_[length].score, items_[0].score);
      if (odds < min_p) break;
      sum += odds;
    }
  }));
  return length;
}

Result<std::vector<RankedItem>> Shortlist::Finish(Pacer& pacer) && {
  if (items_.size() > shape_.kept) RECKV_RETURN_IF_ERROR(Prune(pacer));
  RECKV_RETURN_IF_ERROR(radix::Sort(items_, kKeyOfScore, pacer));
  RECKV_ASSIGN_OR_RETURN(const size_t length, LengthOfHead(pacer));
  std::vector<RankedItem> sorted = std::move(items_);
  if (length == sorted.capacity()) return sorted;
  std::vector<RankedItem> head;
  head.reserve(length);
  RECKV_RETURN_IF_ERROR(pacer.For(length, [&](size_t begin, size_t end) {
    head.insert(head.end(), sorted.data() + begin, sorted.data() + end);
  }));
  return head;
}

}  // namespace reckv
