#include "runtime/transfer/uploader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/index/ascending_slots.h"

namespace reckv {
namespace {

constexpr uint64_t kBusProbeBytes = 16 * kMiB;
// Waking the control thread, a worker, and then the step.
constexpr double kHandOffSeconds = 50e-6;
// A smaller copy costs more to hand to a worker than to make.
constexpr uint64_t kMinPieceBytes = 32 * kKiB;
// A request that arrives waits behind at most so much of the spare steps' copies, or one turn.
constexpr uint64_t kSpareBytesAtOnce = 4 * kMiB;

void CountLoad(Source source, uint64_t bytes, CacheStats& stats) {
  if (source == Source::kCompute || source == Source::kGpu) return;  // A probe, or a peer.
  stats.bytes_loaded += bytes;
  ByteCounts& from = stats.bytes_loaded_from;
  (source == Source::kSsd ? from.ssd : source == Source::kRemote ? from.remote : from.cpu) += bytes;
}

// The step at whose priority an upload goes: its oldest request, if it has one. Null for a probe.
const LoadProgress* LeaderOf(const Upload& upload) {
  const auto leader = std::ranges::min_element(upload.waiters, {}, &LoadProgress::spare);
  return leader == upload.waiters.end() ? nullptr : *leader;
}

}  // namespace

Uploader::Uploader(Context& context, Tiers& tiers, Reader& reader)
    : context_(context),
      tiers_(tiers),
      reader_(reader),
      layers_(context.image().layers()),
      layers_per_piece_(static_cast<int>(DivCeil(kMinPieceBytes, context.image().layer_bytes()))),
      by_gpu_(tiers.gpus.size()) {}

Origin Uploader::Locate(size_t gpu, const BlockInfo& block, const BlockInfo* former,
                        bool asked) const {
  const BlockKey& key = block.key;
  if (const auto entry = by_gpu_[gpu].joinable.find(key); entry != by_gpu_[gpu].joinable.end()) {
    Upload& upload = *entry->second;
    if (SourceOf(upload).listed() && (!upload.fetch || upload.fetch->error == LoadError::kNone)) {
      return {
          .route = upload.fetch ? RouteFromTier(tiers_.RankOf(*upload.fetch->link)) : Route::kBus,
          .source = upload.source,
          .owner = SourceOf(upload).info().owner,
          .standing = upload.standing,
          .under_way = &upload};
    }
  }
  for (size_t peer = 0; peer < tiers_.gpus.size(); ++peer) {
    const PoolIndex& pool = tiers_.gpus[peer].index;
    if (peer == gpu || !(context_.options.share_prefixes || pool.MayListBlocksOf(block.owner)))
      continue;
    if (const std::optional<SlotId> page = pool.Find(key);
        page && tiers_.gpus[gpu].device->ReachesPeers()) {
      return {Route::kBus, Source::kGpu, pool.info(*page).owner, pool.standing(*page),
              nullptr,     peer,         {.slot = *page}};
    }
  }
  return LocateBelow(key, former, asked);
}

Origin Uploader::LocateBelow(const BlockKey& key, const BlockInfo* former, bool asked) const {
  if (const std::optional<SlotId> page = tiers_.host.Find(key)) {
    return {.route = Route::kBus,
            .source = Source::kCpu,
            .owner = tiers_.host.index.info(*page).owner,
            .standing = tiers_.host.index.standing(*page),
            .at = {.slot = *page}};
  }
  const std::optional<Location> at = tiers_.FindBelow(key, asked, former);
  if (!at) return {};
  return {.route = RouteFromTier(tiers_.RankOf(*at->link)),
          .source = at->link->tier.traits().source,
          .owner = at->link->index.info(at->slot).owner,
          .standing = at->link->index.standing(at->slot),
          .at = *at};
}

UploadPtr Uploader::Start(size_t gpu, Lease page, bool spare) {
  auto upload = std::make_shared<Upload>();
  upload->gpu = gpu;
  upload->page = std::move(page);
  upload->spare = spare;
  if (!spare) by_gpu_[gpu].unsent_layers += layers_;
  context_.lock.WakeControl();
  return upload;
}

UploadPtr Uploader::Join(size_t gpu, const BlockInfo& block, const Origin& origin, Lease page,
                         Standing standing, LoadProgress& step) {
  UploadPtr upload = origin.under_way != nullptr ? origin.under_way->shared_from_this()
                                                 : Start(gpu, std::move(page), step.spare);
  upload->waiters.push_back(&step);
  ++step.blocks;
  ++step.unfinished;
  for (int layer = upload->layers_sent; layer < layers_; ++layer) ++step.missing[layer];
  if (const UploadCalls& on_bus = by_gpu_[gpu].on_bus; upload->running_calls > 0 && !on_bus.empty())
    std::fill_n(step.fences.begin(), upload->layers_sent, *on_bus.back().outcome);
  if (upload->spare && !step.spare) TakeOver(*upload, step);
  if (origin.under_way == nullptr) {
    const BlockKey& key = upload->key = block.key;
    upload->standing = standing;
    upload->owner = origin.owner;
    Connect(*upload, block, origin);
    if (context_.shape.stores_inputs() && origin.source != Source::kGpu) {
      upload->restores = InfoOf(*upload);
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

void Uploader::TakeOver(Upload& upload, const LoadProgress& step) {
  upload.spare = false;
  by_gpu_[upload.gpu].unsent_layers += layers_ - upload.layers_sent;
  if (upload.fetch) reader_.Urge(upload.fetch, step);
  if (upload.state == Upload::State::kHeldBack) Enqueue(upload);
  context_.lock.WakeControl();
}

void Uploader::Connect(Upload& upload, const BlockInfo& block, const Origin& origin) {
  upload.source = origin.source;
  if (origin.at.link != nullptr) {
    upload.fetch = reader_.Demand(origin.at, block, upload.standing, *LeaderOf(upload));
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
  step.unfinished -= upload.state != Upload::State::kFinished ? 1 : 0;
  step.failed -= upload.failed() ? 1 : 0;
  step.timed_out -= upload.error == LoadError::kTimedOut ? 1 : 0;
  if (upload.retired() || !upload.waiters.empty()) return;
  Reschedule(upload);
  context_.lock.WakeControl();
}

void Uploader::FallBackFromPeer(Upload& upload, const Status& error) {
  context_.NoteDeviceError(error);
  const Origin origin = LocateBelow(upload.key, /*former=*/nullptr, /*asked=*/false);
  // Its steps were promised K and V, so inputs cannot stand in.
  if (origin.route == Route::kCompute || upload.waiters.empty() || context_.shape.stores_inputs()) {
    return Fail(upload);
  }
  const BlockInfo block = std::exchange(upload.from, {}).info();
  for (LoadProgress* step : upload.waiters) step->rerouted = true;
  Connect(upload, block, origin);
}

void Uploader::NoteSent(Upload& upload, int layers, const FencePtr& fence) {
  if (!upload.spare) by_gpu_[upload.gpu].unsent_layers -= layers - upload.layers_sent;
  CountLoad(upload.source, (layers - upload.layers_sent) * context_.image().layer_bytes(),
            context_.stats);
  for (; upload.layers_sent < layers; ++upload.layers_sent) {
    const int layer = upload.layers_sent;
    for (LoadProgress* step : upload.waiters) {
      if (fence && step->fences[layer] != fence) step->fences[layer] = fence;
      --step->missing[layer];
      if (layer == step->awaited_layer && step->HasOutcome(layer)) step->changed.notify_one();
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
  if (upload.state == Upload::State::kCopying || upload.retired()) return;
  if (upload.layers_sent < layers_ && !upload.failed()) {
    if (!IsWanted(upload)) return Fail(upload);
    if (upload.layers_sent >= LayersAvailable(upload) || upload.state != Upload::State::kWaiting)
      return;
    if (!upload.spare) return Enqueue(upload);
    upload.state = Upload::State::kHeldBack;
    by_gpu_[upload.gpu].held_back.push_back(upload.shared_from_this());
    return;
  }
  upload.state = Upload::State::kRetired;
  if (upload.running_calls == 0) Finish(upload);
}

void Uploader::Enqueue(Upload& upload) {
  GpuUploads& uploads = by_gpu_[upload.gpu];
  // A probe starts only when nothing else is unsent, so it is older than any step.
  const uint64_t step = upload.waiters.empty() ? 0 : LeaderOf(upload)->step;
  std::deque<UploadPtr>& queue = upload.source == Source::kGpu ? uploads.for_peers
                                 : CopiesWithCpu(upload.gpu)
                                     ? uploads.for_workers
                                     : uploads.for_bus[{step, upload.layers_sent}];
  upload.state = Upload::State::kQueued;
  queue.push_back(upload.shared_from_this());
}

bool Uploader::MayRelease(size_t gpu) const {
  const GpuUploads& uploads = by_gpu_[gpu];
  if (uploads.held_back.empty()) return false;
  if (CopiesWithCpu(gpu) && !(worker_jobs_.empty() && unverified_.empty())) return false;
  return uploads.for_workers.empty() && uploads.for_bus.empty() && uploads.for_peers.empty() &&
         uploads.on_bus.empty() && std::ranges::count(calls_, gpu, &UploadCall::gpu) == 0 &&
         std::ranges::count(peer_calls_, gpu, &UploadCall::gpu) == 0;
}

void Uploader::ReleaseHeldBack(size_t gpu) {
  GpuUploads& uploads = by_gpu_[gpu];
  const bool idle = MayRelease(gpu);
  uint64_t bytes = 0;
  for (size_t turns = 0; !uploads.held_back.empty(); uploads.held_back.pop_front()) {
    Upload& upload = *uploads.held_back.front();
    if (upload.state != Upload::State::kHeldBack) continue;
    if (!idle || bytes >= kSpareBytesAtOnce || ++turns > kMaxPiecesPerRound) return;
    const int layers =
        upload.source == Source::kGpu ? layers_ : std::min(layers_per_piece_, layers_);
    bytes += layers * context_.image().layer_bytes();
    Enqueue(upload);
  }
}

void Uploader::Finish(Upload& upload) {
  GpuUploads& uploads = by_gpu_[upload.gpu];
  if (const Lease& source = SourceOf(upload);
      !upload.failed() && !upload.restores && context_.MayCopy(source)) {
    const PageOrigin origin = upload.source == Source::kGpu
                                  ? tiers_.gpus[upload.peer].index.origin(source.slot())
                                  : OriginOfLoad(context_.shape.codec);
    tiers_.gpus[upload.gpu].index.PublishLoaded(upload.page, InfoOf(upload), origin,
                                                upload.standing);
  }
  if (!upload.spare) uploads.unsent_layers -= layers_ - upload.layers_sent;
  Unlist(upload);
  if (const FetchPtr fetch = std::exchange(upload.fetch, nullptr)) {
    fetch->uploads.erase(std::ranges::find(fetch->uploads, &upload));
    if (fetch->uploads.empty()) reader_.Leave(*fetch);
  }
  upload.from = {};
  upload.page = {};
  upload.state = Upload::State::kFinished;
  for (LoadProgress* step : upload.waiters) {
    --step->unfinished;
    step->AnnounceIfLoaded();
  }
}

bool Uploader::WaitsForThread(const Upload& upload) const {
  if (upload.source == Source::kGpu) return false;
  return upload.state == Upload::State::kCopying ||
         (upload.state == Upload::State::kQueued && CopiesWithCpu(upload.gpu)) ||
         (upload.fetch && upload.fetch->state == Fetch::State::kVerifying);
}

void Uploader::Advance(Time now) {
  for (const FetchPtr& fetch : reader_.TakeChanged()) RescheduleFetch(fetch);
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) {
    by_gpu_[gpu].meter.Sample();
    ReleaseHeldBack(gpu);
    StartCopies(gpu, now);
    StartBusCall(gpu, now);
    StartPeerCalls(gpu);
  }
  StartVerifying();
}

Duration Uploader::NextWakeup() const {
  const bool has_room = WorkersHaveRoom(0);
  bool polling = !peer_calls_.empty();
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) {
    const GpuUploads& uploads = by_gpu_[gpu];
    if (MayRelease(gpu) || !uploads.for_peers.empty() || (!uploads.for_workers.empty() && has_room))
      return Duration::zero();
    polling |= !uploads.on_bus.empty();
  }
  if (!unverified_.empty() && has_room) return Duration::zero();
  return polling ? kUrgentPoll : kIdle;
}

void Uploader::Probe(size_t gpu, Time now) {
  if (by_gpu_[gpu].unsent_layers > 0 || !by_gpu_[gpu].meter.IsStale(now)) return;
  const uint64_t blocks = std::min<uint64_t>(
      {DivCeil(kBusProbeBytes, context_.image().image_bytes()),
       tiers_.gpus[gpu].index.available() / 8, tiers_.host.index.available() / 8, 256});
  AscendingSlots pages(tiers_.gpus[gpu].index, blocks);
  AscendingSlots host_pages(tiers_.host.index, blocks, tiers_.host.ZoneNear(gpu));
  for (uint64_t i = 0; i < blocks; ++i) {
    const UploadPtr upload = Start(gpu, pages.Take(), /*spare=*/false);
    upload->source = Source::kCompute;
    upload->from = host_pages.Take();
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
