#include "runtime/uploader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

constexpr uint64_t kBusProbeBytes = 16 * kMiB;
// Waking the transfer thread, and then the step.
constexpr double kHandOffSeconds = 50e-6;

void CountLoad(Source source, uint64_t bytes, CacheStats& stats) {
  if (source == Source::kCompute) return;  // A probe.
  stats.bytes_loaded += bytes;
  ByteCounts& from = stats.bytes_loaded_from;
  (source == Source::kSsd ? from.ssd : source == Source::kRemote ? from.remote : from.cpu) += bytes;
}

}  // namespace

Uploader::Uploader(Tiers& tiers, Fetcher& ssd, Fetcher& remote)
    : tiers_(tiers),
      ssd_(ssd),
      remote_(remote),
      layers_(tiers.image().layers()),
      lanes_(tiers.gpus.size()) {}

const Lease& Uploader::SourceOf(const Upload& upload) {
  return upload.fetch ? upload.fetch->slot : upload.from;
}

const UploadPtr* Uploader::Joinable(size_t gpu, const BlockKey& key) const {
  const auto entry = lanes_[gpu].uploads.find(key);
  if (entry == lanes_[gpu].uploads.end()) return nullptr;
  const Upload& upload = *entry->second;
  const bool doomed = upload.failed || (upload.fetch && upload.fetch->failed);
  return !doomed && SourceOf(upload).listed() ? &entry->second : nullptr;
}

Origin Uploader::Locate(size_t gpu, const BlockKey& key) const {
  if (const UploadPtr* upload = Joinable(gpu, key)) {
    return {.source = (*upload)->source, .under_way = true};
  }
  if (tiers_.gpus.size() > 1 && tiers_.gpus[gpu].device->ReachesPeers()) {
    for (size_t peer = 0; peer < tiers_.gpus.size(); ++peer) {
      if (const auto page = tiers_.gpus[peer].index.Find(key)) return {Source::kGpu, peer, *page};
    }
  }
  return LocateBelow(key);
}

Origin Uploader::LocateBelow(const BlockKey& key) const {
  if (const auto page = tiers_.FindOnHost(key)) return {Source::kCpu, 0, *page};
  if (const auto block = tiers_.FindOnSsd(key)) return {Source::kSsd, block->folder, block->slot};
  return {};
}

UploadPtr Uploader::Start(size_t gpu) {
  UploadPtr upload = active_.emplace_back(std::make_shared<Upload>());
  upload->fences.reserve(layers_);
  upload->gpu = gpu;
  upload->waiters = 1;
  upload->page = tiers_.gpus[gpu].index.Allocate();
  lanes_[gpu].unsent_layers += layers_;
  return upload;
}

UploadPtr Uploader::Join(size_t gpu, const BlockKey& key, const Origin& origin) {
  if (const UploadPtr* upload = Joinable(gpu, key)) {
    ++(*upload)->waiters;
    return *upload;
  }
  UploadPtr upload = Start(gpu);
  upload->key = key;
  Connect(*upload, origin);
  return lanes_[gpu].uploads[key] = upload;
}

void Uploader::Connect(Upload& upload, const Origin& origin) {
  upload.source = origin.source;
  if (origin.source == Source::kSsd || origin.source == Source::kRemote) {
    upload.fetch =
        (origin.source == Source::kSsd ? ssd_ : remote_).Demand(origin.place, origin.slot);
  } else if (origin.source == Source::kGpu) {
    upload.peer = origin.place;
    upload.from = tiers_.gpus[origin.place].index.Acquire(origin.slot);
  } else {
    upload.from = tiers_.host.index.Acquire(origin.slot);
  }
}

void Uploader::FallBackFromPeer(Upload& upload, const Status& error) {
  tiers_.NoteDeviceError(error);
  upload.from = {};
  upload.peer_fence.reset();
  const Origin origin = LocateBelow(upload.key);
  upload.failed = origin.source == Source::kCompute;
  if (!upload.failed) Connect(upload, origin);
}

void Uploader::Probe(size_t gpu, Time now) {
  if (lanes_[gpu].unsent_layers > 0 || !lanes_[gpu].meter.IsStale(now)) return;
  const uint64_t blocks = std::min<uint64_t>({DivCeil(kBusProbeBytes, tiers_.image().image_bytes()),
                                              tiers_.gpus[gpu].index.available() / 8,
                                              tiers_.host.index.available() / 8});
  for (uint64_t i = 0; i < blocks; ++i) {
    const UploadPtr upload = Start(gpu);
    upload->source = Source::kCompute;
    upload->from = tiers_.host.index.Allocate();
  }
}

LinkCost Uploader::Cost(size_t gpu) const {
  const Lane& lane = lanes_[gpu];
  const double seconds_per_layer =
      lane.meter.seconds_per_byte() * static_cast<double>(tiers_.image().layer_bytes());
  return {.delay_seconds =
              kHandOffSeconds + lane.meter.latency_seconds() +
              seconds_per_layer * static_cast<double>(lane.unsent_layers) +
              lane.meter.seconds_per_byte() * static_cast<double>(lane.meter.bytes_in_flight()),
          .seconds_per_block = seconds_per_layer * layers_};
}

void Uploader::Settle() {
  if (active_.empty()) return;
  FenceMemo fences;
  std::erase_if(active_, [&](const UploadPtr& upload) { return SettleOne(*upload, fences); });
}

// True once the upload has ended and holds nothing.
bool Uploader::SettleOne(Upload& upload, FenceMemo& fences) {
  if (upload.in_batch) return false;
  if (upload.peer_fence) {
    if (!fences.Over(*upload.peer_fence)) return false;
    if (const Result<bool>& arrived = fences.Reached(*upload.peer_fence); arrived.ok()) {
      lanes_[upload.gpu].unsent_layers -= layers_;
      upload.fences.resize(layers_);
      ++tiers_.stats.peer_blocks;
    } else {
      FallBackFromPeer(upload, arrived.status());
    }
  }
  const bool sent = upload.layers_sent() == layers_;
  if (upload.fetch && upload.fetch->failed && !sent) upload.failed = true;
  if (!sent && !upload.failed && upload.waiters > 0) return false;

  const FencePtr last = upload.fences.empty() ? nullptr : upload.fences.back();
  if (!fences.Over(last)) return false;
  if (const Result<bool>& arrived = fences.Reached(last); !arrived.ok()) {
    tiers_.NoteDeviceError(arrived.status());
    upload.failed = true;
  }
  if (const Lease& source = SourceOf(upload); sent && !upload.failed && source.listed()) {
    GpuTier& gpu = tiers_.gpus[upload.gpu];
    gpu.index.Publish(upload.page, source.info(), /*reused=*/true);
    gpu.origins[PageOf(upload.page)] =
        upload.source == Source::kGpu ? tiers_.gpus[upload.peer].origins[PageOf(source)]
        : tiers_.shape.codec == OffloadCodec::kNone ? PageOrigin::kCopied
                                                    : PageOrigin::kDecoded;
  }

  Lane& lane = lanes_[upload.gpu];
  lane.unsent_layers -= layers_ - upload.layers_sent();
  const auto entry = lane.uploads.find(upload.key);
  if (entry != lane.uploads.end() && entry->second.get() == &upload) lane.uploads.erase(entry);
  if (upload.fetch) upload.fetch->fetcher->Leave(*upload.fetch);
  upload.fetch.reset();
  upload.from = {};
  upload.page = {};
  return true;
}

Uploader::Batch& Uploader::BatchFor(size_t gpu, std::optional<size_t> peer) {
  for (Batch& batch : batches_) {
    if (batch.gpu == gpu && batch.peer == peer) return batch;
  }
  return batches_.emplace_back(Batch{.gpu = gpu, .peer = peer});
}

// Each round sends the next layer of every upload that has it, so a step's layer is one batch.
bool Uploader::Prepare(Time now) {
  FenceMemo fences;
  for (Lane& lane : lanes_) {
    for (; !lane.in_flight.empty() && fences.Over(lane.in_flight.front().fence);
         lane.in_flight.pop_front()) {
      lane.meter.Ended(lane.in_flight.front().bytes, now);
    }
  }
  Settle();

  for (const UploadPtr& upload : active_) {
    const int layer = upload->layers_sent();
    const int available = upload->fetch ? upload->fetch->layers_verified : layers_;
    if (layer >= available || upload->failed || upload->waiters == 0 || upload->peer_fence) {
      continue;
    }
    const bool from_peer = upload->source == Source::kGpu;
    Batch& batch = BatchFor(upload->gpu, from_peer ? std::optional(upload->peer) : std::nullopt);
    upload->in_batch = true;
    batch.uploads.push_back(upload);
    if (from_peer) {
      for (int each = 0; each < layers_; ++each) {
        batch.peer_copies.push_back({PageOf(upload->from), PageOf(upload->page), each});
      }
    } else {
      const Lease& host = upload->fetch ? upload->fetch->page : upload->from;
      batch.copies.push_back(tiers_.LayerCopy(upload->page, host, layer));
    }
  }
  for (const Batch& batch : batches_) {
    if (batch.peer) continue;
    lanes_[batch.gpu].meter.Started(batch.copies.size() * tiers_.image().layer_bytes(), now);
  }
  return !batches_.empty();
}

void Uploader::Run() {
  for (Batch& batch : batches_) {
    Device& device = *tiers_.gpus[batch.gpu].device;
    batch.outcome = batch.peer
                        ? device.CopyFromPeer(*tiers_.gpus[*batch.peer].device, batch.peer_copies)
                        : device.Upload(batch.copies);
  }
}

void Uploader::Finish(Time now) {
  const uint64_t layer_bytes = tiers_.image().layer_bytes();
  for (Batch& batch : batches_) {
    Lane& lane = lanes_[batch.gpu];
    const FencePtr fence = batch.outcome.ok() ? *batch.outcome : nullptr;
    if (!batch.peer) {
      const uint64_t bytes = batch.copies.size() * layer_bytes;
      fence ? lane.in_flight.push_back({fence, bytes}) : lane.meter.Ended(bytes, now);
      if (!batch.outcome.ok()) tiers_.NoteDeviceError(batch.outcome.status());
    }
    for (const UploadPtr& upload : batch.uploads) {
      upload->in_batch = false;
      if (batch.peer && batch.outcome.ok()) {
        upload->peer_fence = fence;
      } else if (batch.peer) {
        FallBackFromPeer(*upload, batch.outcome.status());
      } else if (batch.outcome.ok()) {
        upload->fences.push_back(fence);
        --lane.unsent_layers;
        CountLoad(upload->source, layer_bytes, tiers_.stats);
      } else {
        upload->failed = true;
      }
    }
  }
  batches_.clear();
  Settle();
}

Duration Uploader::Rest(Time /*now*/) const {
  const bool polling =
      std::ranges::any_of(lanes_, [](const Lane& lane) { return !lane.in_flight.empty(); }) ||
      std::ranges::any_of(active_,
                          [](const UploadPtr& one) { return one->peer_fence.has_value(); });
  return polling ? kFencePoll : kIdle;
}

}  // namespace reckv
