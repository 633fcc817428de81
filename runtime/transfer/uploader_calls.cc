#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/transfer/uploader.h"

namespace reckv {
namespace {

// A copy that is queued cannot be taken back, and a stream that waits for it waits for all those
// before it. So the bus gets only enough to stay busy until the control thread looks again.
constexpr double kBusQueueSeconds = 400e-6;
constexpr size_t kMinCallsOnBus = 2;
// A call is one layer of one step, unless that is too little to repay the call, or too much to
// wait behind.
constexpr uint64_t kMinBusCallBytes = 4 * kMiB;
constexpr uint64_t kMaxBusCallBytes = 8 * kMiB;

}  // namespace

bool Uploader::BusHasRoom(const GpuUploads& uploads) const {
  const LinkMeter& meter = uploads.meter;
  return uploads.on_bus.size() < kMinCallsOnBus ||
         static_cast<double>(meter.bytes_in_flight()) * meter.seconds_per_byte() < kBusQueueSeconds;
}

// A call's uploads rejoin the line when it returns. Until then no other call is made, since a
// younger step would take their turn.
void Uploader::StartBusCall(size_t gpu, Time now) {
  GpuUploads& uploads = by_gpu_[gpu];
  if (uploads.is_calling || !BusHasRoom(uploads)) return;
  const uint64_t layer_bytes = context_.image().layer_bytes();
  const size_t least = std::min<size_t>(DivCeil(kMinBusCallBytes, layer_bytes), kMaxPiecesPerRound);
  const size_t most = std::clamp<size_t>(kMaxBusCallBytes / layer_bytes, least, kMaxPiecesPerRound);

  UploadCall call = {gpu, std::nullopt};
  while (!uploads.for_bus.empty()) {
    std::deque<UploadPtr>& queue = uploads.for_bus.begin()->second;
    if (!call.copies.empty() && call.copies.size() + queue.size() > least) break;
    const auto layers = static_cast<int>(DivCeil(least - call.copies.size(), queue.size()));
    for (; !queue.empty() && call.copies.size() < most; queue.pop_front()) {
      Upload& upload = *queue.front();
      if (upload.retired()) continue;  // It failed while it was in line.
      upload.state = Upload::State::kCopying;
      const int end = std::min(upload.layers_sent + layers, LayersAvailable(upload));
      for (int layer = upload.layers_sent; layer < end; ++layer)
        call.copies.push_back(tiers_.host.LayerCopy(upload.page, HostPageOf(upload), layer));
      call.parts.push_back({std::move(queue.front()), end});
    }
    if (queue.empty()) uploads.for_bus.erase(uploads.for_bus.begin());
  }
  if (call.copies.empty()) return;
  uploads.is_calling = true;
  uploads.meter.Started(call.copies.size() * layer_bytes, now);
  PostCall(std::move(call));
}

// Each peer gets one call, for whole blocks.
void Uploader::StartPeerCalls(size_t gpu) {
  std::deque<UploadPtr>& queue = by_gpu_[gpu].for_peers;
  std::vector<UploadCall> calls;
  for (size_t taken = 0; !queue.empty() && taken < kMaxPiecesPerRound; queue.pop_front(), ++taken) {
    Upload& upload = *queue.front();
    if (upload.retired()) continue;
    auto call = std::ranges::find(calls, std::optional(upload.peer), &UploadCall::peer);
    if (call == calls.end()) call = calls.insert(call, {gpu, upload.peer});
    upload.state = Upload::State::kCopying;
    for (int layer = 0; layer < context_.shape.layout.num_layers; ++layer)
      call->peer_copies.push_back({PageOf(upload.from), PageOf(upload.page), layer});
    call->parts.push_back({std::move(queue.front()), layers_});
  }
  for (UploadCall& call : calls) PostCall(std::move(call));
}

void Uploader::PostCall(UploadCall filled) {
  const auto call = calls_.insert(calls_.end(), std::move(filled));
  const auto run = [this, call] {
    Device& device = *tiers_.gpus[call->gpu].device;
    call->outcome = call->peer
                        ? device.CopyFromPeer(*tiers_.gpus[*call->peer].device, call->peer_copies)
                        : device.Upload(call->copies);
  };
  const auto returned = [this, call]() RECKV_NEEDS_LOCK {
    context_.NoteProgress();
    call->peer ? peer_calls_.splice(peer_calls_.end(), calls_, call) : BusCallReturned(call);
  };
  context_.scheduler.Post({Job::Kind::kDevice, run, returned, call->gpu});
}

void Uploader::BusCallReturned(UploadCalls::iterator call) {
  GpuUploads& uploads = by_gpu_[call->gpu];
  uploads.is_calling = false;
  for (const auto& [upload, end_layer] : call->parts) {
    upload->state = Upload::State::kWaiting;
    if (!call->outcome.ok()) {
      Fail(*upload);
      continue;
    }
    ++upload->running_calls;
    NoteSent(*upload, end_layer, *call->outcome);
    Reschedule(*upload);
  }
  if (call->outcome.ok()) return uploads.on_bus.splice(uploads.on_bus.end(), calls_, call);
  context_.NoteDeviceError(call->outcome.status());
  uploads.meter.Ended(call->copies.size() * context_.image().layer_bytes(), context_.Now());
  calls_.erase(call);
}

void Uploader::Watch(size_t gpu, FencePoller& fences) const {
  for (const UploadCall& call : by_gpu_[gpu].on_bus)
    fences.Add(*call.outcome, &by_gpu_[gpu].on_bus);
}

void Uploader::WatchPeers(FencePoller& fences) const {
  for (const UploadCall& call : peer_calls_) {
    if (call.outcome.ok()) fences.Add(*call.outcome, &by_gpu_[call.gpu].for_peers);
  }
}

void Uploader::Reap(const FencePoller& fences) {
  peer_calls_.remove_if([&](const UploadCall& call) RECKV_NEEDS_LOCK {
    const std::optional<Status> outcome = fences.OutcomeOfCall(call.outcome);
    if (outcome) PeerCallEnded(call, *outcome);
    return outcome.has_value();
  });
  for (GpuUploads& uploads : by_gpu_) {
    while (!uploads.on_bus.empty()) {
      const std::optional<Status> outcome = fences.OutcomeOfCall(uploads.on_bus.front().outcome);
      if (!outcome) break;
      const UploadCall call = std::move(uploads.on_bus.front());
      uploads.on_bus.pop_front();
      BusCallEnded(call, *outcome);
    }
  }
}

void Uploader::BusCallEnded(const UploadCall& call, const Status& outcome) {
  by_gpu_[call.gpu].meter.Ended(call.copies.size() * context_.image().layer_bytes(),
                                context_.Now());
  context_.NoteProgress();
  if (!outcome.ok()) context_.NoteDeviceError(outcome);
  for (const UploadCall::Part& part : call.parts) {
    Upload& upload = *part.upload;
    if (!outcome.ok()) Fail(upload);
    if (--upload.running_calls == 0 && upload.retired()) Finish(upload);
    context_.lock.Checkpoint();
  }
  context_.lock.WakeControl();  // The bus has room, and a read may have waited for a host page.
}

// A peer's copy may fail half-way, so its layers count as sent only once all have arrived.
void Uploader::PeerCallEnded(const UploadCall& call, const Status& outcome) {
  for (const auto& [upload, end_layer] : call.parts) {
    upload->state = Upload::State::kWaiting;
    if (!outcome.ok()) {
      FallBackFromPeer(*upload, outcome);
      continue;
    }
    ++context_.stats.peer_blocks;
    NoteSent(*upload, end_layer, nullptr);
    Reschedule(*upload);
  }
  context_.lock.WakeControl();  // A fall-back leaves the reader work.
}

}  // namespace reckv
