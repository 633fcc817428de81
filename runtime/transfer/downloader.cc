#include "runtime/transfer/downloader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/transfer/fence_poller.h"

namespace reckv {
namespace {

// A load may have to wait while a worker copies a batch, but not while a copy engine does.
constexpr uint64_t kWorkerBatchBytes = kMiB;
constexpr uint64_t kEngineBatchBytes = 4 * kMiB;
constexpr size_t kMaxBatchBlocks = 128;
constexpr size_t kMinBatchesInFlight = 4;
constexpr Duration kLongestWithoutPage = std::chrono::milliseconds(2);

}  // namespace

Downloader::Downloader(Context& context, Tiers& tiers, Writer& writer)
    : context_(context),
      tiers_(tiers),
      writer_(writer),
      placement_(tiers.host.index.retains() ? tiers.host.index.capacity() : 0,
                 tiers.gpus.size() * context.shape.pages) {
  for (GpuTier& gpu : tiers.gpus) {
    lanes_.push_back({{gpu.outbox(), context.stats.skipped_write_backs,
                       gpu.inputs ? PoolShape::kInputSlotsPerWriteBack : 2}});
  }
}

bool Downloader::IsStarved(Time now) const {
  return without_page_since_ && now - *without_page_since_ >= kLongestWithoutPage;
}

void Downloader::NoteUse(size_t gpu, SlotId page, Time now) {
  const BlockInfo& info = tiers_.gpus[gpu].index.info(page);
  writer_.Renew(info.key);
  if (const std::optional<SlotId> on_host = tiers_.host.index.Find(info.key)) {
    tiers_.host.index.Touch(*on_host);
    writer_.Offer(*on_host, /*counts_refusals=*/false, now);
  } else {
    Offer(gpu, page, /*fill_vacancy=*/false, now);
  }
}

void Downloader::Offer(size_t gpu, SlotId page, bool fill_vacancy, Time now) {
  GpuTier& tier = tiers_.gpus[gpu];
  const BlockInfo& info = tier.index.info(page);
  const bool wanted_below = writer_.AnyWants(info, now);
  if (const std::optional<SlotId> source = tier.inputs ? tier.inputs->Find(info.key) : page) {
    if (!placement_.ShouldDownload(tier.outbox().origin(*source), wanted_below, fill_vacancy))
      return;
    lanes_[gpu].queue.Offer(*source);
    context_.lock.WakeControl();
  } else if (placement_.ShouldDownload(tier.index.origin(page), wanted_below) &&
             !tiers_.FindBelow(info.key, /*asked=*/true)) {
    // Only computing it again would give its inputs, and a hit must not cost that.
    ++context_.stats.blocks_without_inputs;
    tier.index.NoteInputsGone(page);
  }
}

void Downloader::OfferAll(Time now) {
  const TierIndex& host = tiers_.host.index;
  context_.ForEachSlot(host, [&](SlotId slot) {
    if (!host.listed(slot)) return;
    writer_.Offer(slot, /*counts_refusals=*/true, now);
    context_.lock.Checkpoint();
  });
  for (size_t gpu = 0; gpu < lanes_.size(); ++gpu) {
    const PoolIndex& pool = tiers_.gpus[gpu].index;
    context_.ForEachSlot(pool, [&](SlotId page) {
      if (!pool.listed(page)) return;
      if (!host.Find(pool.info(page).key)) {
        Offer(gpu, page, /*fill_vacancy=*/host.blocks() < host.capacity(), now);
      }
      context_.lock.Checkpoint();
    });
  }
}

void Downloader::Advance(Time now) {
  const size_t most_batches = std::max<size_t>(kMinBatchesInFlight, size_t{2} * context_.workers);
  bool wants_page = false;
  for (size_t gpu = 0; gpu < lanes_.size(); ++gpu) {
    Settle(gpu, now);
    Lane& lane = lanes_[gpu];
    while (lane.queue.has_waiting() && lane.batches.size() < most_batches && StartBatch(gpu)) {
      without_page_since_.reset();
    }
    wants_page |= lane.queue.has_waiting() && tiers_.host.index.available() == 0;
  }
  without_page_since_ =
      wants_page ? std::optional(without_page_since_.value_or(now)) : std::nullopt;
}

bool Downloader::StartBatch(size_t gpu) {
  Lane& lane = lanes_[gpu];
  Device& device = *tiers_.gpus[gpu].device;
  TierIndex& host = tiers_.host.index;
  const uint64_t batch_bytes = device.copies_with_cpu() ? kWorkerBatchBytes : kEngineBatchBytes;
  // Outside a Flush, a slow tier misses some blocks rather than keep them from a large host tier.
  const bool waits_for_writer = writer_.flushing() || !placement_.host_adds_room();
  Batch filled;
  while (lane.queue.has_waiting() && filled.downloads.size() < kMaxBatchBlocks &&
         filled.downloads.size() * context_.image().image_bytes() < batch_bytes) {
    if (host.available() == 0 || (waits_for_writer && !writer_.HasRoomFor(downloads_ + 1))) {
      lane.queue.Stall();
      break;
    }
    std::optional<WriteQueue::Entry> entry = lane.queue.Take();
    if (!entry) break;
    if (!entry->source.listed() || host.Find(entry->source.info().key)) {
      lane.queue.Done(*std::move(entry));
      continue;
    }
    Lease host_page = host.Allocate();
    for (int layer = 0; layer < context_.image().layers(); ++layer) {
      filled.copies.push_back(tiers_.host.LayerCopy(entry->source, host_page, layer));
    }
    filled.downloads.push_back({*std::move(entry), std::move(host_page)});
    ++downloads_;
  }
  if (filled.downloads.empty()) return false;

  Batch& batch = lane.batches.emplace_back(std::move(filled));
  context_.scheduler.Post({device.copies_with_cpu() ? Job::Kind::kWriteBack : Job::Kind::kInline,
                           [&batch, &device] { batch.outcome = device.Download(batch.copies); },
                           [&batch] { batch.returned = true; }});
  return true;
}

void Downloader::Settle(size_t gpu, Time now) {
  Lane& lane = lanes_[gpu];
  for (FenceMemo fences; !lane.batches.empty() && lane.batches.front().returned;
       lane.batches.pop_front()) {
    Batch& batch = lane.batches.front();
    if (batch.outcome.ok() && !fences.Over(*batch.outcome)) return;
    const Status status =
        batch.outcome.ok() ? fences.Reached(*batch.outcome).status() : batch.outcome.status();
    if (!status.ok()) context_.NoteDeviceError(status);
    for (auto& [entry, host_page] : batch.downloads) {
      if (status.ok() && context_.MayCopy(entry.source)) {
        tiers_.gpus[gpu].outbox().NoteDownload(entry.source);
        if (tiers_.host.Publish(host_page, entry.source.info(), entry.source.reused())) {
          writer_.Offer(host_page.slot(), /*counts_refusals=*/true, now);
        }
      }
      lane.queue.Done(std::move(entry));
    }
    downloads_ -= batch.downloads.size();
    context_.NoteProgress();
  }
}

Duration Downloader::Rest() const {
  const bool polling = std::ranges::any_of(lanes_, [](const Lane& lane) {
    return !lane.batches.empty() && lane.batches.front().returned;
  });
  return polling ? kFencePoll : kIdle;
}

}  // namespace reckv
