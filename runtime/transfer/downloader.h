// Copies gpu pages to the host in the background, and passes them on to the writer.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "runtime/plan/placement.h"
#include "runtime/transfer/fence_poller.h"
#include "runtime/transfer/writer.h"

namespace reckv {

class Downloader {
 public:
  Downloader(Context& context, Tiers& tiers, Writer& writer);

  WriteQueue& queue(size_t gpu) RECKV_NEEDS_LOCK { return by_gpu_[gpu].queue; }
  bool has_copies_in_flight() const RECKV_NEEDS_LOCK { return downloads_ > 0; }
  // Whether loads have been taking every host page for so long that downloads should go first.
  bool IsStarved(Time now) const RECKV_NEEDS_LOCK;

  // For a listed page that a step has used, renews the copies below and queues the missing ones.
  void NoteUse(size_t gpu, SlotId page, Use use, Time now) RECKV_NEEDS_LOCK;

  // Queues every missing copy of every block in memory. While the writer is flushing it sets the
  // pace, so that none is skipped.
  void OfferAll(Time now) RECKV_MAY_YIELD;

  void Watch(FencePoller& fences) const RECKV_NEEDS_LOCK;
  // Publishes the host pages whose copies have ended, as far as `fences` know.
  void Reap(const FencePoller& fences, Time now) RECKV_NEEDS_LOCK;
  // Starts the copies that may start.
  void Advance(Time now) RECKV_NEEDS_LOCK;
  Duration NextWakeup() const RECKV_NEEDS_LOCK;

 private:
  struct Download {
    WriteQueue::Entry entry;
    Lease host_page = {};
  };
  // One call to a device.
  struct DownloadCall {
    std::vector<Download> downloads;
    std::vector<HostCopy> copies;
    Result<FencePtr> outcome = FencePtr();
    bool returned = false;
  };
  struct GpuDownloads {
    WriteQueue queue;
    std::list<DownloadCall> calls = {};  // The calls under way, which are published in order.
  };

  // Queues a listed page whose block the host lacks, if its placement calls for a download.
  void Offer(size_t gpu, SlotId page, bool fill_vacancy, Time now) RECKV_NEEDS_LOCK;
  bool StartCall(size_t gpu) RECKV_NEEDS_LOCK;
  void Publish(size_t gpu, DownloadCall& call, const Status& outcome, Time now) RECKV_NEEDS_LOCK;

  Context& context_;
  Tiers& tiers_;
  Writer& writer_;
  const Placement placement_;
  std::deque<GpuDownloads> by_gpu_;
  size_t downloads_ = 0;  // The number of blocks in all the calls under way.
  std::optional<Time> without_page_since_;
};

}  // namespace reckv
