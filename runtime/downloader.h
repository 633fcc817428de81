// Copies gpu pages to the host in the background, and passes them on to the writers below. With
// every block written through like this, evicting one is only a drop.
#pragma once

#include <deque>
#include <vector>

#include "runtime/backlog.h"
#include "runtime/remote_writer.h"
#include "runtime/ssd_writer.h"
#include "runtime/stage.h"
#include "runtime/tiers.h"

namespace reckv {

class Downloader final : public Stage {
 public:
  Downloader(Tiers& tiers, SsdWriter& writer, RemoteWriter& remote_writer);

  const Backlog& backlog(size_t gpu) const { return backlogs_[gpu]; }

  // A step has used this listed page. Renews the block's copies below, and queues the ones that it
  // lacks. True if that leaves work for the transfer thread.
  bool NoteUse(size_t gpu, SlotId page, Time now);

  // Queues every missing copy of every block in memory, and until the matching EndFlush lets the
  // writers set the pace, so that none is skipped.
  void BeginFlush(Time now);
  void EndFlush() { --flushes_; }

  bool Prepare(Time now) override;
  void Run() override;
  void Finish(Time now) override;
  Duration Rest(Time now) const override;

 private:
  struct Download {
    Backlog::Job job;
    Lease host_page;
  };
  struct Batch {
    size_t gpu;
    std::vector<Download> downloads;
    std::vector<HostCopy> copies;
    Result<FencePtr> outcome = FencePtr();
  };

  bool HostAddsRoom() const;
  bool MustWaitForWriters() const;
  void PrepareBatch(size_t gpu);
  void Settle(Time now);
  void OfferBelow(SlotId host_slot, Time now);

  Tiers& tiers_;
  SsdWriter& writer_;
  RemoteWriter& remote_writer_;
  std::deque<Backlog> backlogs_;
  std::vector<Batch> unsent_;
  std::vector<Batch> in_flight_;
  size_t downloads_ = 0;  // In those two.
  int flushes_ = 0;
};

}  // namespace reckv
