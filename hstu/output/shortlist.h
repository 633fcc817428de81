// Ranks a stream of scored items by RankingOptions, and holds only those that may yet come first.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "hstu/output/pacer.h"
#include "reckv/hstu.h"

namespace reckv {

// The sizes that decide the time and the memory that ranking takes for a request.
struct RankingShape {
  // `resolved` has every option set. The items offered are the request's candidates, or with
  // `retrieve` those of the catalogue.
  static RankingShape Of(const Request& request, const RankingOptions& resolved,
                         size_t catalogue_items = 0);

  // A shortlist drops its worse items when it has so many.
  size_t prune_at() const { return 2 * kept + 64; }

  size_t offered = 0;
  size_t kept = 0;     // It is the most that the answer can have.
  size_t history = 0;  // It is 0 unless the history's items are penalized or left out.
  bool needs_softmax = false;
};

// The score of an item that is in the history.
inline double Penalized(double score, const RankingOptions& resolved) {
  const double repetition = *resolved.repetition_penalty;
  return (score > 0 ? score / repetition : score * repetition) - *resolved.presence_penalty;
}

// Items come in pieces, in the order that breaks ties. Each piece is sifted and then added. The
// result depends on where the pieces begin, through rounding, but not on when they were sifted.
class Shortlist {
 public:
  static constexpr size_t kPieceItems = 512;  // No piece has more.

  // The denominator of a softmax, in units of its greatest term.
  struct Softmax {
    double best = NAN;
    double total = 0;
  };
  struct Sifted {
    std::span<const RankedItem> items;
    Softmax softmax;  // It covers the whole piece.
  };

  // The most memory that one holds, with its result.
  static uint64_t PeakBytes(const RankingShape& shape);

  // It borrows `resolved`.
  Shortlist(const RankingShape& shape, const RankingOptions& resolved);

  // A piece may leave out the items whose scores are less than this, which may be NaN.
  float floor() const { return floor_; }
  // Drops, in place, the items that cannot come first. It allocates nothing.
  Sifted Sift(std::span<RankedItem> piece) const;
  Status Add(const Sifted& piece, Pacer& pacer);
  // Gives the answer's `ranked`, with no spare capacity.
  Result<std::vector<RankedItem>> Finish(Pacer& pacer) &&;

 private:
  double Odds(double score, double best) const;
  Status Prune(Pacer& pacer);
  Result<size_t> LengthOfHead(Pacer& pacer) const;

  RankingShape shape_;
  const RankingOptions* options_;
  std::vector<RankedItem> items_;
  uint64_t bar_ = UINT64_MAX;  // A new item needs a lesser key than this.
  float floor_ = NAN;
  Softmax softmax_;
};

}  // namespace reckv
