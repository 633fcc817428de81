#include "runtime/transfer/downloader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/index/ascending_slots.h"

namespace reckv {
namespace {

// A load may have to wait while a worker makes a call, but not while a copy engine does. The
// engine needs a copy for each layer of a call, however many neighbouring blocks that has.
constexpr uint64_t kWorkerCallBytes = kMiB;
constexpr uint64_t kEngineCallBytes = 16 * kMiB;
constexpr size_t kMaxCallBlocks = 128;
constexpr size_t kMinCallsInFlight = 4;
constexpr Duration kLongestWithoutPage = std::chrono::milliseconds(2);

}  // namespace

Downloader::Downloader(Context& context, Tiers& tiers, Writer& writer)
    : context_(context),
      tiers_(tiers),
      writer_(writer),
      placement_(tiers.host.index.retains() ? tiers.host.index.capacity() : 0,
                 tiers.gpus.size() * context.shape.pages) {
  for (GpuTier& gpu : tiers.gpus) {
    by_gpu_.push_back({{gpu.write_back_source(), context.stats.skipped_write_backs,
                        gpu.inputs ? PoolShape::kInputSlotsPerWriteBack : 2}});
  }
}

bool Downloader::IsStarved(Time now) const {
  return without_page_since_ && now - *without_page_since_ >= kLongestWithoutPage;
}

void Downloader::NoteUse(size_t gpu, SlotId page, Use use, Time now) {
  const BlockInfo& info = tiers_.gpus[gpu].index.info(page);
  if (const std::optional<Location> below = tiers_.FindBelow(info.key, /*asked=*/false))
    below->link->index.Touch(below->slot, use);
  if (const std::optional<SlotId> on_host = tiers_.host.index.Find(info.key)) {
    tiers_.host.index.Touch(*on_host, use);
    writer_.Offer(*on_host, /*counts_refusals=*/false, now);
  } else {
    Offer(gpu, page, /*fill_vacancy=*/false, now);
  }
}

void Downloader::Offer(size_t gpu, SlotId page, bool fill_vacancy, Time now) {
  GpuTier& tier = tiers_.gpus[gpu];
  const BlockInfo& info = tier.index.info(page);
  const Standing standing = tier.index.standing(page);
  const bool spare = writer_.IsSpare(standing);
  const bool wanted_below = writer_.AnyWants(info, spare, now);
  if (const std::optional<SlotId> source = tier.inputs ? tier.inputs->Find(info.key) : page) {
    if (!placement_.ShouldDownload(tier.write_back_source().origin(*source), wanted_below,
                                   fill_vacancy))
      return;
    // The copies below take after the inputs, so a request that claims the page claims those too.
    if (tier.inputs && tier.inputs->standing(*source).spare && !standing.spare)
      tier.inputs->Touch(*source);
    spare ? by_gpu_[gpu].queue.Defer(*source) : by_gpu_[gpu].queue.Offer(*source);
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
  context_.ForEachSlot(host, [&](SlotId slot) RECKV_MAY_YIELD {
    if (!host.listed(slot)) return;
    writer_.Offer(slot, /*counts_refusals=*/true, now);
    context_.lock.Checkpoint();
  });
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) {
    const PoolIndex& pool = tiers_.gpus[gpu].index;
    context_.ForEachSlot(pool, [&](SlotId page) RECKV_MAY_YIELD {
      if (!pool.listed(page)) return;
      if (!host.Find(pool.info(page).key)) {
        Offer(gpu, page, /*fill_vacancy=*/host.blocks() < host.capacity(), now);
      }
      context_.lock.Checkpoint();
    });
  }
}

void Downloader::Advance(Time now) {
  bool wants_page = false;
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) {
    const size_t workers = tiers_.gpus[gpu].device->copies_with_cpu() ? context_.workers : 0;
    const size_t most_calls = std::max(kMinCallsInFlight, 2 * workers);
    GpuDownloads& downloads = by_gpu_[gpu];
    while (downloads.queue.has_waiting() && downloads.calls.size() < most_calls && StartCall(gpu)) {
      without_page_since_.reset();
    }
    wants_page |= downloads.queue.has_waiting() && tiers_.host.index.available() == 0;
  }
  without_page_since_ =
      wants_page ? std::optional(without_page_since_.value_or(now)) : std::nullopt;
}

bool Downloader::StartCall(size_t gpu) {
  GpuDownloads& downloads = by_gpu_[gpu];
  Device& device = *tiers_.gpus[gpu].device;
  TierIndex& host = tiers_.host.index;
  const uint64_t call_bytes = device.copies_with_cpu() ? kWorkerCallBytes : kEngineCallBytes;
  // Outside a Flush, a slow tier misses some blocks rather than keep them from a large host tier.
  const bool waits_for_writer = writer_.flushing() || !placement_.host_adds_room();
  DownloadCall filled;
  while (downloads.queue.has_waiting() && filled.downloads.size() < kMaxCallBlocks &&
         filled.downloads.size() * context_.image().image_bytes() < call_bytes) {
    if (host.available() == filled.downloads.size() ||
        (waits_for_writer && !writer_.HasRoomFor(downloads_ + 1))) {
      downloads.queue.Stall();
      break;
    }
    std::optional<WriteQueue::Entry> entry = downloads.queue.Take();
    if (!entry) break;
    if (!entry->source.listed() || host.Find(entry->source.info().key)) {
      downloads.queue.Done(*std::move(entry));
      continue;
    }
    filled.downloads.push_back({*std::move(entry)});
    ++downloads_;
  }
  if (filled.downloads.empty()) return false;

  const bool spare = std::ranges::all_of(filled.downloads, [](const Download& download) {
    return download.entry.source.standing().spare;
  });
  AscendingSlots host_pages(host, filled.downloads.size(), tiers_.host.ZoneNear(gpu), spare);
  for (auto& [entry, host_page] : filled.downloads) {
    host_page = host_pages.Take();
    for (int layer = 0; layer < context_.image().layers(); ++layer)
      filled.copies.push_back(tiers_.host.LayerCopy(entry.source, host_page, layer));
  }
  DownloadCall& call = downloads.calls.emplace_back(std::move(filled));
  context_.scheduler.Post({device.copies_with_cpu() ? Job::Kind::kWriteBack : Job::Kind::kDevice,
                           [&call, &device] { call.outcome = device.Download(call.copies); },
                           [&call] { call.returned = true; }, gpu});
  return true;
}

void Downloader::Watch(FencePoller& fences) const {
  for (const GpuDownloads& downloads : by_gpu_) {
    for (const DownloadCall& call : downloads.calls) {
      if (call.returned && call.outcome.ok()) fences.Add(*call.outcome, &downloads);
    }
  }
}

void Downloader::Reap(const FencePoller& fences, Time now) {
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) {
    for (std::list<DownloadCall>& calls = by_gpu_[gpu].calls;
         !calls.empty() && calls.front().returned; calls.pop_front()) {
      const std::optional<Status> outcome = fences.OutcomeOfCall(calls.front().outcome);
      if (!outcome) break;
      Publish(gpu, calls.front(), *outcome, now);
    }
  }
}

void Downloader::Publish(size_t gpu, DownloadCall& call, const Status& outcome, Time now) {
  if (!outcome.ok()) context_.NoteDeviceError(outcome);
  for (auto& [entry, host_page] : call.downloads) {
    if (outcome.ok() && context_.MayCopy(entry.source)) {
      tiers_.gpus[gpu].write_back_source().NoteDownload(entry.source);
      if (tiers_.host.Publish(host_page, entry.source.info(), entry.source.standing())) {
        writer_.Offer(host_page.slot(), /*counts_refusals=*/true, now);
      }
    }
    by_gpu_[gpu].queue.Done(std::move(entry));
  }
  downloads_ -= call.downloads.size();
  context_.NoteProgress();
}

Duration Downloader::NextWakeup() const {
  const bool polling = std::ranges::any_of(by_gpu_, [](const GpuDownloads& downloads) {
    return !downloads.calls.empty() && downloads.calls.front().returned;
  });
  return polling ? kBackgroundPoll : kIdle;
}

}  // namespace reckv
