#include "runtime/transfer/uploader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/transfer/fence_poller.h"

namespace reckv {
namespace {

constexpr uint64_t kBusProbeBytes = 16 * kMiB;
// Waking the control thread, a worker, and then the step.
constexpr double kHandOffSeconds = 50e-6;
// A smaller copy costs more to hand to a worker than to make.
constexpr uint64_t kMinPieceBytes = 32 * kKiB;

void CountLoad(Source source, uint64_t bytes, CacheStats& stats) {
  if (source == Source::kCompute || source == Source::kGpu) return;  // A probe, or a peer.
  stats.bytes_loaded += bytes;
  ByteCounts& from = stats.bytes_loaded_from;
  (source == Source::kSsd ? from.ssd : source == Source::kRemote ? from.remote : from.cpu) += bytes;
}

}  // namespace

Uploader::Uploader(Context& context, Tiers& tiers, Reader& reader)
    : context_(context),
      tiers_(tiers),
      reader_(reader),
      layers_(context.image().layers()),
      layers_per_piece_(static_cast<int>(DivCeil(kMinPieceBytes, context.image().layer_bytes()))),
      by_gpu_(tiers.gpus.size()) {}

Origin Uploader::Locate(size_t gpu, const BlockKey& key, bool asked) const {
  if (const auto entry = by_gpu_[gpu].joinable.find(key); entry != by_gpu_[gpu].joinable.end()) {
    Upload& upload = *entry->second;
    if (SourceOf(upload).listed() && (!upload.fetch || upload.fetch->error == LoadError::kNone)) {
      return {
          .route = upload.fetch ? RouteFromTier(tiers_.RankOf(*upload.fetch->link)) : Route::kBus,
          .source = upload.source,
          .owner = SourceOf(upload).info().owner,
          .under_way = &upload};
    }
  }
  if (tiers_.gpus.size() > 1 && tiers_.gpus[gpu].device->ReachesPeers()) {
    for (size_t peer = 0; peer < tiers_.gpus.size(); ++peer) {
      const PoolIndex& pool = tiers_.gpus[peer].index;
      if (const std::optional<SlotId> page = pool.Find(key)) {
        return {Route::kBus, Source::kGpu, pool.info(*page).owner, nullptr, peer, {.slot = *page}};
      }
    }
  }
  return LocateBelow(key, asked);
}

Origin Uploader::LocateBelow(const BlockKey& key, bool asked) const {
  if (const std::optional<SlotId> page = tiers_.host.Find(key)) {
    return {.route = Route::kBus,
            .source = Source::kCpu,
            .owner = tiers_.host.index.info(*page).owner,
            .at = {.slot = *page}};
  }
  const std::optional<Location> at = tiers_.FindBelow(key, asked);
  if (!at) return {};
  return {.route = RouteFromTier(tiers_.RankOf(*at->link)),
          .source = at->link->tier.traits().source,
          .owner = at->link->index.info(at->slot).owner,
          .at = *at};
}

UploadPtr Uploader::Start(size_t gpu) {
  auto upload = std::make_shared<Upload>();
  upload->gpu = gpu;
  upload->page = tiers_.gpus[gpu].index.Allocate();
  by_gpu_[gpu].unsent_layers += layers_;
  context_.lock.WakeControl();
  return upload;
}

UploadPtr Uploader::Join(size_t gpu, const BlockKey& key, const Origin& origin,
                         LoadProgress& step) {
  UploadPtr upload =
      origin.under_way != nullptr ? origin.under_way->shared_from_this() : Start(gpu);
  upload->waiters.push_back(&step);
  ++step.blocks;
  for (int layer = upload->layers_sent; layer < layers_; ++layer) ++step.missing[layer];
  if (upload->last_fence)
    std::fill_n(step.fences.begin(), upload->layers_sent, by_gpu_[gpu].newest_fence);
  if (origin.under_way == nullptr) {
    upload->key = key;
    upload->owner = origin.owner;
    Connect(*upload, origin);
    if (context_.shape.stores_inputs() && origin.source != Source::kGpu) {
      upload->restores = SourceOf(*upload).info();
    } else {
      GpuUploads& uploads = by_gpu_[gpu];
      if (const auto stale = uploads.joinable.find(key); stale != uploads.joinable.end())
        Unlist(*stale->second);
      uploads.joinable[key] = upload.get();
      ++uploads.joinable_by_owner[upload->owner];
    }
  }
  step.from_peers |= upload->source == Source::kGpu;
  return upload;
}

void Uploader::Connect(Upload& upload, const Origin& origin) {
  upload.source = origin.source;
  if (origin.at.link != nullptr) {
    const LoadProgress& step = *upload.waiters.front();
    upload.fetch = reader_.Demand(origin.at, step.step, step.asked);
    upload.fetch->uploads.push_back(&upload);
  } else if (origin.source == Source::kGpu) {
    upload.peer = origin.peer;
    upload.from = tiers_.gpus[origin.peer].index.Acquire(origin.at.slot);
  } else {
    upload.from = tiers_.host.index.Acquire(origin.at.slot);
  }
  Reschedule(upload);
}

void Uploader::Leave(Upload& upload, LoadProgress& step) {
  upload.waiters.erase(std::ranges::find(upload.waiters, &step));
  for (int layer = upload.layers_sent; layer < layers_; ++layer) --step.missing[layer];
  step.failed -= upload.failed() ? 1 : 0;
  step.timed_out -= upload.error == LoadError::kTimedOut ? 1 : 0;
  if (upload.state == Upload::State::kRetired || !upload.waiters.empty()) return;
  Reschedule(upload);
  context_.lock.WakeControl();
}

void Uploader::FallBackFromPeer(Upload& upload, const Status& error) {
  context_.NoteDeviceError(error);
  const Origin origin = LocateBelow(upload.key, /*asked=*/false);
  // Its steps were promised K and V, so inputs cannot stand in.
  if (origin.route == Route::kCompute || upload.waiters.empty() || context_.shape.stores_inputs()) {
    return Fail(upload);
  }
  upload.from = {};
  for (LoadProgress* step : upload.waiters) step->rerouted = true;
  Connect(upload, origin);
}

void Uploader::NoteSent(Upload& upload, int layers, const FencePtr& fence) {
  by_gpu_[upload.gpu].unsent_layers -= layers - upload.layers_sent;
  CountLoad(upload.source, (layers - upload.layers_sent) * context_.image().layer_bytes(),
            context_.stats);
  if (fence) upload.last_fence = fence;
  for (; upload.layers_sent < layers; ++upload.layers_sent) {
    const int layer = upload.layers_sent;
    for (LoadProgress* step : upload.waiters) {
      if (fence && step->fences[layer] != fence) step->fences[layer] = fence;
      --step->missing[layer];
      if (layer == step->awaited_layer && step->HasOutcome(layer)) step->changed.notify_one();
      step->AnnounceIfLoaded();
    }
  }
}

void Uploader::Fail(Upload& upload, LoadError error) {
  if (!upload.failed()) {
    upload.error = error;
    Unlist(upload);
    for (LoadProgress* step : upload.waiters) {
      step->timed_out += error == LoadError::kTimedOut ? 1 : 0;
      ++step->failed;
      if (step->awaited_layer >= 0 && step->HasOutcome(step->awaited_layer))
        step->changed.notify_one();
      step->AnnounceIfLoaded();
    }
  }
  Reschedule(upload);
}

void Uploader::Unlist(const Upload& upload) {
  GpuUploads& uploads = by_gpu_[upload.gpu];
  const auto entry = uploads.joinable.find(upload.key);
  if (entry == uploads.joinable.end() || entry->second != &upload) return;
  uploads.joinable.erase(entry);
  if (--uploads.joinable_by_owner[upload.owner] == 0) uploads.joinable_by_owner.erase(upload.owner);
}

void Uploader::Reschedule(Upload& upload) {
  if (upload.state == Upload::State::kCopying || upload.state == Upload::State::kRetired) return;
  GpuUploads& uploads = by_gpu_[upload.gpu];
  if (upload.layers_sent < layers_ && !upload.failed()) {
    if (!IsWanted(upload)) return Fail(upload);
    if (upload.layers_sent < LayersAvailable(upload) && upload.state == Upload::State::kWaiting) {
      upload.state = Upload::State::kQueued;
      uploads.ready.push_back(upload.shared_from_this());
    }
    return;
  }
  upload.state = Upload::State::kRetired;
  upload.last_fence ? uploads.awaiting_fence.push_back(upload.shared_from_this()) : Finish(upload);
}

void Uploader::Finish(Upload& upload) {
  GpuUploads& uploads = by_gpu_[upload.gpu];
  if (const Lease& source = SourceOf(upload);
      !upload.failed() && !upload.restores && context_.MayCopy(source)) {
    const PageOrigin origin = upload.source == Source::kGpu
                                  ? tiers_.gpus[upload.peer].index.origin(source.slot())
                                  : OriginOfLoad(context_.shape.codec);
    tiers_.gpus[upload.gpu].index.PublishLoaded(upload.page, source.info(), origin);
  }
  uploads.unsent_layers -= layers_ - upload.layers_sent;
  Unlist(upload);
  if (const FetchPtr fetch = std::exchange(upload.fetch, nullptr)) {
    fetch->uploads.erase(std::ranges::find(fetch->uploads, &upload));
    if (fetch->uploads.empty()) reader_.Leave(*fetch);
  }
  upload.from = {};
  upload.page = {};
  upload.last_fence = nullptr;
}

void Uploader::ReapCompleted() {
  FencePoller fences;
  for (GpuUploads& uploads : by_gpu_) {
    while (!uploads.awaiting_fence.empty() &&
           fences.Over(uploads.awaiting_fence.front()->last_fence)) {
      const UploadPtr upload = std::move(uploads.awaiting_fence.front());
      uploads.awaiting_fence.pop_front();
      if (const Result<bool>& arrived = fences.Reached(upload->last_fence); !arrived.ok()) {
        context_.NoteDeviceError(arrived.status());
        Fail(*upload);
      }
      Finish(*upload);
      context_.lock.WakeControl();  // A read may have been waiting for its host page.
      context_.lock.Checkpoint();
    }
  }
}

void Uploader::Probe(size_t gpu, Time now) {
  if (by_gpu_[gpu].unsent_layers > 0 || !by_gpu_[gpu].meter.IsStale(now)) return;
  const uint64_t blocks = std::min<uint64_t>(
      {DivCeil(kBusProbeBytes, context_.image().image_bytes()),
       tiers_.gpus[gpu].index.available() / 8, tiers_.host.index.available() / 8, 256});
  for (uint64_t i = 0; i < blocks; ++i) {
    const UploadPtr upload = Start(gpu);
    upload->source = Source::kCompute;
    upload->from = tiers_.host.index.Allocate(tiers_.host.ZoneNear(gpu));
    Reschedule(*upload);
  }
}

LinkCost Uploader::Cost(size_t gpu) const {
  const GpuUploads& uploads = by_gpu_[gpu];
  const double seconds_per_layer =
      uploads.meter.seconds_per_byte() * static_cast<double>(context_.image().layer_bytes());
  // What workers have in hand is among the unsent layers.
  const uint64_t bytes_in_flight = CopiesWithCpu(gpu) ? 0 : uploads.meter.bytes_in_flight();
  return {.delay_seconds = kHandOffSeconds + uploads.meter.latency_seconds() +
                           seconds_per_layer * static_cast<double>(uploads.unsent_layers) +
                           uploads.meter.seconds_per_byte() * static_cast<double>(bytes_in_flight),
          .seconds_per_block = seconds_per_layer * layers_,
          .layers_per_transfer = CopiesWithCpu(gpu) ? layers_per_piece_ : 1};
}

}  // namespace reckv
