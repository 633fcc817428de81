// What the stages of ranking take on this machine. They run on one thread, whatever the model.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "base/time.h"
#include "hstu/output/shortlist.h"

namespace reckv {

inline constexpr size_t kTimingAttempts = 4;

// Gives the seconds of the quickest of a few calls of `work(attempt)`, since others may have been
// interrupted.
template <typename Work>
double QuickestSeconds(const Work& work) {
  double seconds = INFINITY;
  for (size_t attempt = 0; attempt < kTimingAttempts; ++attempt) {
    const Time start = Time::clock::now();
    work(attempt);
    seconds = std::min(seconds, ToSeconds(Time::clock::now() - start));
  }
  return seconds;
}

class RankingRates {
 public:
  // The first call measures them, in about two milliseconds.
  static const RankingRates& OfThisMachine();

  // The whole of Rank.
  double RankSeconds(const RankingShape& shape) const;
  // What it takes to keep the best of a scan's scores.
  double KeepSeconds(const RankingShape& shape) const;
  // What a top_p adds for each item of a scan, which must then sift them all.
  double softmax_seconds() const { return softmax_ + kSiftsInScan * sift_; }
  // Gives the time of work on arrays of so many `bytes`, from its `seconds` at small arrays' rates.
  double AtSize(double seconds, double bytes) const;

 private:
  // A scan copies what it sifts from one thread to another.
  static constexpr double kSiftsInScan = 2;
  static constexpr std::array<size_t, 5> kSortSizes = {0, 1, 8, 64, 2048};

  RankingRates();
  double SortSeconds(size_t items) const;
  double ShortlistSeconds(const RankingShape& shape) const;

  std::array<double, kSortSizes.size()> sort_ = {};  // Ranking all of so many candidates.
  // The rest are seconds for each item.
  double sift_ = 0;
  double select_ = 0;
  double softmax_ = 0;
  double remember_ = 0;    // Putting one of the history in a set.
  double look_up_ = 0;     // Looking for a candidate there.
  double fresh_byte_ = 0;  // Mapping, touching and unmapping memory.
};

}  // namespace reckv
