// Predicts how long it takes to turn a request's outputs into its answer.
#pragma once

#include <atomic>
#include <cmath>

#include "base/time.h"
#include "hstu/input/prepared_request.h"
#include "hstu/output/catalogue.h"
#include "hstu/output/scan.h"

namespace reckv {

// The time that ModelCore::Finish takes for a request.
struct FinishCost {
  double shared_seconds = 0;  // A batch pays this once, however many of its requests have it.
  double seconds = 0;         // The request adds this.
};

// A cost is the sum of its stages, each at a rate of its own. Any number of threads may share it.
class FinishMeter {
 public:
  // Measures the rates, which takes milliseconds. It borrows `catalogue`, which is null unless the
  // model retrieves.
  explicit FinishMeter(const Catalogue* catalogue);

  FinishCost CostOf(const PreparedRequest& request, Time now = Time::clock::now()) const;
  // Moves the rates of scans toward what this one took.
  void Record(const ScanWork& work, Time now);

 private:
  // Seconds for each item of the catalogue. Of two updates at once, one may be lost.
  struct ScanRate {
    void Scale(double factor);

    std::atomic<double> recent = 0;
    std::atomic<double> lowest =
        INFINITY;  // It is the least that real scans have left `recent` at.
  };

  double ThreadsFor(double items) const;
  double Current(const ScanRate& rate, Time now) const;
  double LocateSeconds(size_t ids) const;
  double ScoreSeconds(std::span<const int64_t> ids, Time now) const;

  const Catalogue* const catalogue_;
  double locate_seconds_ = 0;  // For each id.
  ScanRate read_;              // A scan pays this once.
  ScanRate multiply_;          // It pays this for each user, while it reads.
  ScanRate softmax_;           // It pays this for each user with a top_p.
  std::atomic<Time> last_scan_ = Time();
};

}  // namespace reckv
