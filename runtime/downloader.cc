#include "runtime/downloader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/fence_memo.h"

namespace reckv {
namespace {

// Small, because on the CPU device a load waits while the transfer thread copies a batch.
constexpr uint64_t kBatchBytes = 4 * kMiB;
constexpr size_t kBatchesInFlightPerGpu = 4;

}  // namespace

Downloader::Downloader(Tiers& tiers, SsdWriter& writer, RemoteWriter& remote_writer)
    : tiers_(tiers), writer_(writer), remote_writer_(remote_writer) {
  for (GpuTier& gpu : tiers.gpus)
    backlogs_.emplace_back(gpu.index, tiers.stats.skipped_write_backs);
}

// A host tier no larger than the pool above it cannot keep a copy of everything there. It is then
// mostly the way to the SSD.
bool Downloader::HostAddsRoom() const {
  return tiers_.host.index.retains() &&
         tiers_.host.index.capacity() > tiers_.gpus.size() * tiers_.gpus.front().index.capacity();
}

bool Downloader::NoteUse(size_t gpu, SlotId page, Time now) {
  const BlockInfo& info = tiers_.gpus[gpu].index.info(page);
  const PageOrigin origin = tiers_.gpus[gpu].origins[Index(page)];
  const std::optional<SsdSlot> on_ssd = tiers_.FindOnSsd(info.key);
  if (on_ssd) tiers_.ssds[on_ssd->folder].index.Touch(on_ssd->slot);
  const bool ssd_wants = !on_ssd && writer_.Wants(info.owner, now);
  const bool remote_wants = remote_writer_.Wants(info.key, now);

  if (const std::optional<SlotId> on_host = tiers_.host.index.Find(info.key)) {
    tiers_.host.index.Touch(*on_host);
    if (ssd_wants) writer_.Offer(*on_host);
    if (remote_wants) remote_writer_.Offer(*on_host);
    return ssd_wants || remote_wants;
  }
  const bool host_wants =
      origin == PageOrigin::kComputed ? tiers_.host.index.retains() : HostAddsRoom();
  if (origin == PageOrigin::kDecoded || (!host_wants && !ssd_wants && !remote_wants)) return false;
  backlogs_[gpu].Offer(page);
  return true;
}

void Downloader::BeginFlush(Time now) {
  ++flushes_;
  const TierIndex& host = tiers_.host.index;
  for (uint32_t slot = 0; slot < host.capacity(); ++slot) {
    if (host.listed(SlotId{slot})) OfferBelow(SlotId{slot}, now);
  }
  for (size_t i = 0; i < tiers_.gpus.size(); ++i) {
    const GpuTier& gpu = tiers_.gpus[i];
    for (uint32_t page = 0; page < gpu.index.capacity(); ++page) {
      if (!gpu.index.listed(SlotId{page}) || gpu.origins[page] == PageOrigin::kDecoded) continue;
      const BlockInfo& info = gpu.index.info(SlotId{page});
      // A small host tier would only trade one block for another, unless it has room to spare.
      const bool host_wants = host.retains() && (gpu.origins[page] == PageOrigin::kComputed ||
                                                 HostAddsRoom() || host.blocks() < host.capacity());
      if (!host.Find(info.key) &&
          (host_wants || remote_writer_.Wants(info.key, now) ||
           (!tiers_.FindOnSsd(info.key) && writer_.Wants(info.owner, now)))) {
        backlogs_[i].Offer(SlotId{page});
      }
    }
  }
}

void Downloader::OfferBelow(SlotId host_slot, Time now) {
  const BlockInfo& info = tiers_.host.index.info(host_slot);
  if (remote_writer_.Wants(info.key, now)) remote_writer_.Offer(host_slot);
  if (!tiers_.AnySsdInService() || tiers_.FindOnSsd(info.key)) return;
  if (writer_.Wants(info.owner, now)) {
    writer_.Offer(host_slot);
  } else {
    ++tiers_.stats.ssd_blocks_refused;
  }
}

// Otherwise a slow tier misses some blocks rather than keep them from the host tier too.
bool Downloader::MustWaitForWriters() const {
  if (flushes_ == 0 && HostAddsRoom()) return false;
  return (tiers_.AnySsdInService() && !writer_.backlog().HasRoomFor(downloads_ + 1)) ||
         (tiers_.remote && !remote_writer_.backlog().HasRoomFor(downloads_ + 1));
}

bool Downloader::Prepare(Time now) {
  Settle(now);
  for (size_t gpu = 0; gpu < backlogs_.size(); ++gpu) {
    if (backlogs_[gpu].has_waiting() &&
        std::ranges::count(in_flight_, gpu, &Batch::gpu) < int{kBatchesInFlightPerGpu}) {
      PrepareBatch(gpu);
    }
  }
  return !unsent_.empty();
}

void Downloader::PrepareBatch(size_t gpu) {
  Backlog& backlog = backlogs_[gpu];
  Batch batch = {.gpu = gpu};
  while (backlog.has_waiting() &&
         batch.downloads.size() * tiers_.image().image_bytes() < kBatchBytes) {
    if (MustWaitForWriters() || tiers_.host.index.available() == 0) {
      backlog.Stall();
      break;
    }
    std::optional<Backlog::Job> job = backlog.Take();
    if (!job) break;
    if (!job->source.listed() || tiers_.host.index.Find(job->source.info().key)) {
      backlog.Done(*std::move(job));
      continue;
    }
    Lease host_page = tiers_.host.index.Allocate();
    for (int layer = 0; layer < tiers_.image().layers(); ++layer) {
      batch.copies.push_back(tiers_.LayerCopy(job->source, host_page, layer));
    }
    batch.downloads.push_back({*std::move(job), std::move(host_page)});
    ++downloads_;
  }
  if (!batch.downloads.empty()) unsent_.push_back(std::move(batch));
}

void Downloader::Run() {
  for (Batch& batch : unsent_)
    batch.outcome = tiers_.gpus[batch.gpu].device->Download(batch.copies);
}

void Downloader::Finish(Time now) {
  std::ranges::move(unsent_, std::back_inserter(in_flight_));
  unsent_.clear();
  Settle(now);
}

void Downloader::Settle(Time now) {
  FenceMemo fences;
  std::erase_if(in_flight_, [&](Batch& batch) {
    if (batch.outcome.ok() && !fences.Over(*batch.outcome)) return false;
    const Status status =
        batch.outcome.ok() ? fences.Reached(*batch.outcome).status() : batch.outcome.status();
    if (!status.ok()) tiers_.NoteDeviceError(status);
    for (auto& [job, host_page] : batch.downloads) {
      if (status.ok() && job.source.listed()) {
        tiers_.gpus[batch.gpu].origins[PageOf(job.source)] = PageOrigin::kCopied;
        if (tiers_.host.Publish(host_page, job.source.info(), job.source.reused())) {
          OfferBelow(host_page.slot(), now);
        }
      }
      backlogs_[batch.gpu].Done(std::move(job));
    }
    downloads_ -= batch.downloads.size();
    return true;
  });
}

Duration Downloader::Rest(Time /*now*/) const { return in_flight_.empty() ? kIdle : kFencePoll; }

}  // namespace reckv
