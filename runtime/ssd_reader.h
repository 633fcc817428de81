// Fetches blocks from the SSD tier. Each folder is a lane.
#pragma once

#include <optional>
#include <vector>

#include "runtime/fetcher.h"
#include "runtime/token_bucket.h"

namespace reckv {

class SsdReader final : public Fetcher {
 public:
  SsdReader(Tiers& tiers, const Options& options);

  // Times each folder whose estimate is missing or old.
  void Probe(Time now);
  LinkCost Cost(Time now) const;

  Duration Rest(Time now) const override;

 private:
  void Read(const Fetch& fetch, uint64_t begin, uint64_t end, ReadDone done) override;
  void Watch(Time now) override;
  bool MayRead(uint64_t bytes, Time now) override;
  bool MayReadAhead() const override;

  const Duration patience_;
  const double limit_seconds_per_byte_;
  std::vector<Time> last_complaints_;  // By folder.

  // Under ssd_read_mb_per_s a read is paid for before it starts, so none can exceed the burst.
  std::optional<TokenBucket> limit_;
  uint64_t prepaid_bytes_ = 0;
  Time paid_at_;
};

}  // namespace reckv
