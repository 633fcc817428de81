#include "hstu/output/finish_meter.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "hstu/output/ranking.h"
#include "hstu/output/ranking_rates.h"

namespace reckv {
namespace {

// Reading and multiplying overlap, so a scan takes about the hypotenuse of the two. A straight line
// stays closest to that if each user adds this share of its multiplying.
constexpr double kChargedShare = 0.7;

// A slowdown is forgotten when no scan has confirmed it for so long. Otherwise requests that are
// shed for its sake would never correct it.
constexpr Duration kSlowdownMemory = std::chrono::seconds(2);

// Gives the seconds for each item, of a scan of about so many. Each attempt reads other rows, so
// that a large catalogue comes from memory.
double TimeScan(const Catalogue& catalogue, size_t users, size_t items) {
  items = std::min(RoundUp(items, Shortlist::kPieceItems), catalogue.items());
  const Request request = {.retrieve = 1};
  const PreparedRequest prepared = {.given = &request,
                                    .ranking = *ResolveRanking({}, {}, 1),
                                    .outputs = std::vector<float>(catalogue.width(), 1)};
  const std::vector<const PreparedRequest*> requests(users, &prepared);
  Pacer pacer;
  double seconds = INFINITY;
  for (size_t attempt = 0; attempt < kTimingAttempts; ++attempt) {
    const size_t first_row = attempt % (catalogue.items() / items) * items;
    seconds = std::min(seconds, Scan(catalogue, requests, first_row, items, pacer)->work.seconds);
  }
  return seconds / items;
}

double TimeLocate(const Catalogue& catalogue) {
  constexpr size_t kIds = 2048;
  std::minstd_rand random;
  std::vector<int64_t> ids(kTimingAttempts * kIds);
  for (int64_t& id : ids) id = catalogue.ids().IdOfRow(random() % catalogue.items());
  Pacer pacer;
  const double seconds = QuickestSeconds([&](size_t attempt) {
    (void)catalogue.Locate(std::span(ids).subspan(attempt * kIds, kIds), pacer);
  });
  return seconds / kIds;
}

}  // namespace

FinishMeter::FinishMeter(const Catalogue* catalogue) : catalogue_(catalogue) {
  const RankingRates& ranking = RankingRates::OfThisMachine();
  if (catalogue == nullptr) return;
  const size_t threads = catalogue->pool().threads();
  const size_t sample =
      threads * 8 * kMiB / catalogue->panel_bytes() * catalogue->panel_items() + 1;
  constexpr size_t kUsers = 48;  // For so many, reading takes a small part of the time.
  const double alone = TimeScan(*catalogue, 1, sample);
  const double each = TimeScan(*catalogue, kUsers, DivCeil<size_t>(sample, 8)) / kUsers;
  read_.recent = std::sqrt(std::max(alone * alone - each * each, alone * alone / 4));
  multiply_.recent = each;
  softmax_.recent = ranking.softmax_seconds() / ThreadsFor(catalogue->items());
  locate_seconds_ = TimeLocate(*catalogue);
}

// Gives the threads that score so many items for one user.
double FinishMeter::ThreadsFor(double items) const {
  return catalogue_->pool().ThreadsFor(catalogue_->PoolCost(items));
}

void FinishMeter::ScanRate::Scale(double factor) {
  const double scaled = recent * factor;
  recent = scaled;
  lowest = std::min(lowest.load(), scaled);
}

double FinishMeter::Current(const ScanRate& rate, Time now) const {
  const double recent = rate.recent;
  return now - last_scan_.load() < kSlowdownMemory ? recent : std::min(recent, rate.lowest.load());
}

void FinishMeter::Record(const ScanWork& work, Time now) {
  // Such a scan spent its time on what these rates do not cover.
  if (work.singled_out > work.users * work.items / 16) return;
  for (ScanRate* const rate : {&read_, &multiply_, &softmax_}) rate->recent = Current(*rate, now);
  last_scan_ = now;
  const double read = read_.recent;
  const double multiply = multiply_.recent * work.users;
  const double softmax = softmax_.recent * work.softmax_users;
  const double overlapped = std::hypot(read, multiply);
  const double expected = overlapped + softmax;
  // One slow scan may only have been interrupted, whereas a quick one is proof.
  const double ratio = std::clamp(work.seconds / (expected * work.items), 0.25, 2.0);
  const double step = std::log(ratio) * (ratio > 1 ? 0.25 : 0.5);
  if (work.softmax_users > 0) softmax_.Scale(std::exp(step * softmax / expected));
  // Each rate answers for its share of the time.
  read_.Scale(std::exp(step * read * read / (overlapped * expected)));
  multiply_.Scale(std::exp(step * multiply * multiply / (overlapped * expected)));
}

double FinishMeter::LocateSeconds(size_t ids) const {
  constexpr double kWithUse = 1.5;  // The ids are then gone through, in the order of their rows.
  return RankingRates::OfThisMachine().AtSize(kWithUse * locate_seconds_ * ids,
                                              Catalogue::ScorePeakBytes(ids));
}

// The first ids show how often neighbours share a panel. Beyond that, they are taken to be random.
double FinishMeter::ScoreSeconds(std::span<const int64_t> ids, Time now) const {
  const size_t panel_items = catalogue_->panel_items();
  const std::span<const int64_t> sample = ids.first(std::min(ids.size(), 2 * panel_items));
  double runs = 0;
  size_t last_panel = SIZE_MAX;
  for (const int64_t id : sample) {
    const size_t panel = static_cast<size_t>(catalogue_->ids().RowOfId(id)) / panel_items;
    runs += panel != std::exchange(last_panel, panel) ? 1 : 0;
  }
  runs *= 1.0 * ids.size() / sample.size();
  const double all = catalogue_->items();
  const double items = all * -std::expm1(-runs * panel_items / all);
  constexpr double kOutOfOrder = 1.3;  // A scan reads its panels quicker, in two streams.
  const double each = kOutOfOrder * std::hypot(Current(read_, now), Current(multiply_, now));
  return LocateSeconds(ids.size()) + items * each * ThreadsFor(all) / ThreadsFor(items);
}

FinishCost FinishMeter::CostOf(const PreparedRequest& request, Time now) const {
  const RankingRates& ranking = RankingRates::OfThisMachine();
  const Request& given = *request.given;
  if (given.retrieve == 0) {
    const double seconds = ranking.RankSeconds(RankingShape::Of(given, request.ranking));
    const bool scores = catalogue_ != nullptr && !given.candidates.empty();
    return {.seconds = seconds + (scores ? ScoreSeconds(given.candidates, now) : 0)};
  }
  const auto shape = RankingShape::Of(given, request.ranking, catalogue_->items());
  const double multiply = Current(multiply_, now);
  const double own = kChargedShare * multiply + (shape.needs_softmax ? Current(softmax_, now) : 0);
  return {
      .shared_seconds =
          shape.offered * (std::hypot(Current(read_, now), multiply) - kChargedShare * multiply),
      .seconds = shape.offered * own + LocateSeconds(shape.history) + ranking.KeepSeconds(shape)};
}

}  // namespace reckv
