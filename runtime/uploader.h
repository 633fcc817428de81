// Fills gpu pages, layer by layer, from host pages, from fetches as they arrive, or from a peer.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/fence_memo.h"
#include "runtime/fetcher.h"
#include "runtime/link_meter.h"
#include "runtime/stage.h"
#include "runtime/tiers.h"

namespace reckv {

// One block on its way to one device. Every step that wants the block meanwhile shares it.
struct Upload {
  Source source = Source::kCpu;  // kGpu: a peer. kCompute: nothing, it only times the bus.
  bool failed = false;
  // fences[l] follows the copy of layer l. A step may order its stream after it only once it
  // exists, because waiting for a CUDA event that is not recorded yet waits for nothing.
  std::vector<FencePtr> fences;

  int layers_sent() const { return static_cast<int>(fences.size()); }

  // The rest is the uploader's own.
  BlockKey key;
  size_t gpu = 0;
  int waiters = 0;
  Lease page;
  Lease from;      // The host's or the peer's page,
  FetchPtr fetch;  // or else this.
  size_t peer = 0;
  std::optional<FencePtr> peer_fence;
  bool in_batch = false;
};

using UploadPtr = std::shared_ptr<Upload>;

// Where a block that a device lacks can come from.
struct Origin {
  Source source = Source::kCompute;  // Nowhere.
  size_t place = 0;                  // The peer, or the SSD folder.
  SlotId slot{};
  bool under_way = false;  // An upload exists, so no page is needed.
};

class Uploader final : public Stage {
 public:
  Uploader(Tiers& tiers, Fetcher& ssd, Fetcher& remote);

  // Looks only on this machine, and among the uploads under way.
  Origin Locate(size_t gpu, const BlockKey& key) const;
  // Starts or joins the upload of a block just located. Starting takes a page, which must be
  // available. Each call is matched by one Leave.
  UploadPtr Join(size_t gpu, const BlockKey& key, const Origin& origin);
  static void Leave(Upload& upload) { --upload.waiters; }
  // Times the bus, if the estimate is missing or old, by copying a little that nobody waits for.
  void Probe(size_t gpu, Time now);

  // Publishes the pages that have arrived, and ends uploads that have failed or been abandoned.
  void Settle();
  LinkCost Cost(size_t gpu) const;

  bool Prepare(Time now) override;
  void Run() override;
  void Finish(Time now) override;
  Duration Rest(Time now) const override;

 private:
  struct InFlight {
    FencePtr fence;
    uint64_t bytes;
  };
  struct Lane {
    absl::flat_hash_map<BlockKey, UploadPtr, BlockKeyHash> uploads;
    LinkMeter meter{/*bytes_per_second=*/10e9, /*latency_seconds=*/10e-6};
    std::deque<InFlight> in_flight;
    uint64_t unsent_layers = 0;
  };
  // One call to a device.
  struct Batch {
    size_t gpu;
    std::optional<size_t> peer;
    std::vector<UploadPtr> uploads;
    std::vector<HostCopy> copies;
    std::vector<PeerCopy> peer_copies;
    Result<FencePtr> outcome = FencePtr();
  };

  static const Lease& SourceOf(const Upload& upload);
  const UploadPtr* Joinable(size_t gpu, const BlockKey& key) const;
  Origin LocateBelow(const BlockKey& key) const;
  UploadPtr Start(size_t gpu);
  void Connect(Upload& upload, const Origin& origin);
  void FallBackFromPeer(Upload& upload, const Status& error);
  bool SettleOne(Upload& upload, FenceMemo& fences);
  Batch& BatchFor(size_t gpu, std::optional<size_t> peer);

  Tiers& tiers_;
  Fetcher& ssd_;
  Fetcher& remote_;
  const int layers_;
  std::vector<Lane> lanes_;
  std::vector<UploadPtr> active_;
  std::vector<Batch> batches_;
};

}  // namespace reckv
