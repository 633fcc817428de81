// Brings blocks from the SSD into host pages, a few layers at a time, and verifies each layer.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/ledger.h"
#include "runtime/link_meter.h"
#include "runtime/restore_planner.h"
#include "runtime/stage.h"
#include "runtime/tiers.h"
#include "runtime/token_bucket.h"

namespace reckv {

// One block on its way from the SSD. Each read in flight shares it, so an abandoned fetch keeps its
// host page out of use until the kernel has finished with it.
struct Fetch {
  size_t folder = 0;
  Lease slot;
  Lease page;  // On the host. Empty until the first read.
  int layers_verified = 0;
  bool failed = false;

  // The rest is the reader's own.
  int waiters = 0;
  std::optional<uint64_t> prefetch;  // Its number in the ledger, while a prefetch wants it.
  bool probe = false;                // Read only to time the disk.
  bool urgent = false;               // A step has asked for it.
  bool ended = false;
  int layers_requested = 0;
  int reads_in_flight = 0;
  std::vector<bool> arrived;  // By layer.
  bool unchecked = false;     // More has arrived since its last check.
};

using FetchPtr = std::shared_ptr<Fetch>;

class SsdReader final : public Stage {
 public:
  SsdReader(Tiers& tiers, const Options& options);

  // Starts or joins the fetch of a block. Each call is matched by one Leave.
  FetchPtr Demand(SsdSlot block);
  void Leave(Fetch& fetch);
  // Fails a fetch that waits for the disk, so that no later step joins it.
  void GiveUpIfHung(Fetch& fetch);
  // False if too many prefetches are under way already.
  bool Prefetch(SsdSlot block);
  // Times each folder whose estimate is missing or old, by reading a little that nobody waits for.
  void Probe(Time now);
  // Fails every fetch.
  void Abandon();

  const Ledger& prefetches() const { return prefetches_; }
  // Whether a step is waiting for this folder, so that writes should hold back.
  bool HasUrgentWork(size_t folder) const { return lanes_[folder].urgent_fetches > 0; }
  LinkCost Cost(Time now) const;

  bool Prepare(Time now) override;
  void Run() override;
  void Finish(Time now) override;
  Duration Rest(Time now) const override;

 private:
  struct Lane {
    // Urgent fetches take turns, which reads layer 0 of every block before layer 1 of any.
    std::deque<FetchPtr> fresh;
    std::deque<FetchPtr> started;
    std::deque<FetchPtr> background;  // Each is one read.
    LinkMeter meter{/*bytes_per_second=*/2e9, /*latency_seconds=*/200e-6};
    int reads_in_flight = 0;
    int urgent_fetches = 0;     // That have not ended,
    uint64_t urgent_bytes = 0;  // and what they have yet to request.
    Time last_complaint;
  };
  struct Check {
    FetchPtr fetch;
    BlockKey key;
    const std::byte* image;
    int layer;  // Run advances it to `end`, or to the first bad layer.
    int end;
  };

  FetchPtr NewFetch(SsdSlot block);
  FetchPtr FindOrStart(SsdSlot block);
  uint64_t UnrequestedBytes(const Fetch& fetch) const;
  void End(Fetch& fetch, bool failed);
  void WatchFolder(size_t folder, Time now);
  std::deque<FetchPtr>* NextTurn(Lane& lane);
  bool StartRead(size_t folder, Time now);
  bool MayRead(uint64_t bytes, Time now);
  void ReadEnded(const FetchPtr& fetch, int first_layer, int end_layer, int error);

  Tiers& tiers_;
  const Duration patience_;
  const int layers_per_read_;
  const double limit_seconds_per_byte_;
  std::vector<Lane> lanes_;
  absl::flat_hash_map<BlockKey, FetchPtr, BlockKeyHash> fetches_;
  Ledger prefetches_;
  bool has_failed_turns_ = false;
  std::vector<FetchPtr> unchecked_;
  std::vector<Check> checks_;

  // Under ssd_read_mb_per_s a read is paid for before it starts, so none can exceed the burst.
  std::optional<TokenBucket> limit_;
  uint64_t prepaid_bytes_ = 0;
  Time paid_at_;
};

}  // namespace reckv
