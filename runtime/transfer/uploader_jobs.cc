#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/transfer/fence_poller.h"
#include "runtime/transfer/uploader.h"

namespace reckv {
namespace {

// Large enough that handing a job over costs little, and small enough to share a layer out.
constexpr uint64_t kMinJobBytes = 128 * kKiB;
constexpr uint64_t kMaxJobBytes = 2 * kMiB;
// A step that loads no more than this has it done before a worker would have woken and answered.
constexpr uint64_t kInlineStepBytes = kMiB;
// Enough that no worker runs dry while the control thread sleeps.
constexpr uint64_t kQueuedBytesPerWorker = 16 * kMiB;
// A round holds the lock for some tenths of a microsecond a piece.
constexpr size_t kMaxPiecesPerRound = 512;

int LayersIn(const LoadPiece& piece) { return piece.end_layer - piece.first_layer; }

// Each layer is copied straight after its checksum, while it is in the processor's cache. The
// devices must copy with the CPU.
void RunLoadPieces(const ImageLayout& layout, std::vector<LoadPiece>& pieces) {
  for (LoadPiece& piece : pieces) {
    for (piece.reached = piece.first_layer; piece.reached < piece.end_layer; ++piece.reached) {
      if (piece.verified && !layout.Verify(piece.image, piece.key, piece.reached)) break;
      if (!piece.copied || !piece.copy_failure.ok()) continue;
      const HostCopy copy = {piece.page, piece.reached,
                             piece.image + layout.LayerOffset(piece.reached)};
      piece.copy_failure = piece.device->Upload({&copy, 1}).status();
    }
  }
}

}  // namespace

void Uploader::Advance(Time now) {
  FencePoller fences;
  for (GpuUploads& uploads : by_gpu_) {
    for (; !uploads.in_flight.empty() && fences.Over(uploads.in_flight.front().fence);
         uploads.in_flight.pop_front()) {
      uploads.meter.Ended(uploads.in_flight.front().bytes, now);
      context_.NoteProgress();
    }
    uploads.meter.Sample();
  }
  ReapPeerCopies();
  for (const FetchPtr& fetch : reader_.TakeChanged()) RescheduleFetch(fetch);
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) StartCopies(gpu, now);
  StartVerifying();
}

Duration Uploader::NextWakeup() const {
  const bool has_room = WorkersHaveRoom(0);
  bool polling = !peer_calls_.empty();
  for (size_t gpu = 0; gpu < by_gpu_.size(); ++gpu) {
    if (!by_gpu_[gpu].ready.empty() && (has_room || !CopiesWithCpu(gpu))) return Duration::zero();
    polling |= !by_gpu_[gpu].in_flight.empty() || !by_gpu_[gpu].awaiting_fence.empty();
  }
  if (!unverified_.empty() && has_room) return Duration::zero();
  return polling ? kFencePoll : kIdle;
}

bool Uploader::WorkersHaveRoom(size_t pieces) const {
  return pieces < kMaxPiecesPerRound && worker_bytes_ < kQueuedBytesPerWorker * context_.workers;
}

void Uploader::RescheduleFetch(const FetchPtr& fetch) {
  // Either call may take the upload off the list.
  for (Upload* const upload : decltype(fetch->uploads)(fetch->uploads)) {
    fetch->error == LoadError::kNone ? Reschedule(*upload) : Fail(*upload, fetch->error);
  }
  if (fetch->state == Fetch::State::kReading && fetch->layers_verified < fetch->layers_arrived) {
    fetch->state = Fetch::State::kVerifying;
    unverified_.push_back(fetch);
  }
}

void Uploader::AttachUpload(Upload& upload, LoadPiece& piece) {
  upload.state = Upload::State::kCopying;
  piece.copied = upload.shared_from_this();
  piece.device = tiers_.gpus[upload.gpu].device.get();
  piece.page = PageOf(upload.page);
}

void Uploader::StartVerifying() {
  std::vector<LoadPiece> pieces;
  for (; !unverified_.empty() && WorkersHaveRoom(pieces.size()); unverified_.pop_front()) {
    const FetchPtr& fetch = unverified_.front();
    if (fetch->ended()) continue;
    const int first = fetch->layers_verified;
    // A step's blocks take turns, so that its first layers are ready first.
    const int end =
        std::min(fetch->step ? first + fetch->layers_per_read : layers_, fetch->layers_arrived);
    LoadPiece& piece =
        pieces.emplace_back(LoadPiece{.verified = fetch,
                                      .first_layer = first,
                                      .end_layer = end,
                                      .key = context_.ToStored(fetch->slot.info()).key,
                                      .image = tiers_.host.ImageOf(fetch->page)});
    const auto in_step = std::ranges::find_if(fetch->uploads, [&](const Upload* upload) {
      return upload->layers_sent == first && upload->state == Upload::State::kWaiting &&
             CopiesWithCpu(upload->gpu);
    });
    if (in_step != fetch->uploads.end()) AttachUpload(**in_step, piece);
    worker_bytes_ += LayersIn(piece) * context_.image().layer_bytes();
  }
  PostPieces(Job::Kind::kVerify, std::move(pieces));
}

// A device with a copy engine gets the next layer of every upload that has it in one call.
void Uploader::StartCopies(size_t gpu, Time now) {
  GpuUploads& uploads = by_gpu_[gpu];
  const bool with_cpu = CopiesWithCpu(gpu);
  const uint64_t layer_bytes = context_.image().layer_bytes();
  std::vector<LoadPiece> pieces;
  UploadCalls calls;
  for (size_t taken = 0;
       !uploads.ready.empty() && (with_cpu ? WorkersHaveRoom(taken) : taken < kMaxPiecesPerRound);
       uploads.ready.pop_front(), ++taken) {
    Upload& upload = *uploads.ready.front();
    if (upload.state == Upload::State::kRetired) continue;  // It failed while it was in line.
    const int first = upload.layers_sent;
    const auto peer = upload.source == Source::kGpu ? std::optional(upload.peer) : std::nullopt;
    if (with_cpu && !peer) {
      LoadPiece& piece = pieces.emplace_back(
          LoadPiece{.first_layer = first,
                    .end_layer = std::min(first + layers_per_piece_, LayersAvailable(upload)),
                    .image = tiers_.host.ImageOf(HostPageOf(upload))});
      AttachUpload(upload, piece);
      worker_bytes_ += LayersIn(piece) * layer_bytes;
      uploads.meter.Started(LayersIn(piece) * layer_bytes, now);
      continue;
    }
    auto call = std::ranges::find(calls, peer, &UploadCall::peer);
    if (call == calls.end()) call = calls.insert(call, {gpu, peer});
    upload.state = Upload::State::kCopying;
    call->uploads.push_back(uploads.ready.front());
    if (peer) {
      for (int layer = 0; layer < context_.shape.layout.num_layers; ++layer) {
        call->peer_copies.push_back({PageOf(upload.from), PageOf(upload.page), layer});
      }
    } else {
      call->copies.push_back(tiers_.host.LayerCopy(upload.page, HostPageOf(upload), first));
      uploads.meter.Started(layer_bytes, now);
    }
  }
  PostPieces(Job::Kind::kCopy, std::move(pieces));

  for (auto call = calls.begin(); call != calls.end(); ++call) {
    const auto run = [this, call] {
      Device& device = *tiers_.gpus[call->gpu].device;
      call->outcome = call->peer
                          ? device.CopyFromPeer(*tiers_.gpus[*call->peer].device, call->peer_copies)
                          : device.Upload(call->copies);
    };
    context_.scheduler.Post(
        {Job::Kind::kInline, run, [this, call]() RECKV_NEEDS_LOCK { CallReturned(call); }});
  }
  calls_.splice(calls_.end(), calls);
}

void Uploader::PostPieces(Job::Kind kind, std::vector<LoadPiece> pieces) {
  const uint64_t layer_bytes = context_.image().layer_bytes();
  uint64_t bytes = 0;
  for (const LoadPiece& piece : pieces) bytes += LayersIn(piece) * layer_bytes;
  uint64_t job_bytes = std::clamp(bytes / context_.workers, kMinJobBytes, kMaxJobBytes);
  const auto of_small_step = [&](const LoadPiece& piece) {
    const Upload* const upload = piece.copied ? piece.copied.get()
                                 : piece.verified->uploads.empty()
                                     ? nullptr
                                     : piece.verified->uploads.front();
    return upload != nullptr && !upload->waiters.empty() &&
           upload->waiters.front()->blocks * layers_ * layer_bytes <= kInlineStepBytes;
  };
  if (bytes <= kInlineStepBytes && std::ranges::all_of(pieces, of_small_step)) {
    kind = Job::Kind::kInline;
    job_bytes = bytes;
  }

  for (auto first = pieces.begin(), end = first; first != pieces.end(); first = end) {
    for (bytes = 0; end != pieces.end() && bytes < job_bytes; ++end)
      bytes += LayersIn(*end) * layer_bytes;
    const auto job = worker_jobs_.emplace(worker_jobs_.end(), std::make_move_iterator(first),
                                          std::make_move_iterator(end));
    context_.scheduler.Post({kind, [this, job] { RunLoadPieces(context_.image(), *job); },
                             [this, job]() RECKV_NEEDS_LOCK { PiecesEnded(job); }});
  }
}

void Uploader::PiecesEnded(WorkerJobs::iterator job) {
  context_.NoteProgress();
  for (const LoadPiece& piece : *job) {
    const uint64_t bytes = LayersIn(piece) * context_.image().layer_bytes();
    worker_bytes_ -= bytes;
    if (piece.verified) {
      if (!piece.verified->ended()) piece.verified->state = Fetch::State::kReading;
      reader_.NoteVerified(*piece.verified, piece.reached,
                           /*corrupt=*/piece.reached < piece.end_layer);
    }
    if (Upload* const upload = piece.copied.get()) {
      upload->state = Upload::State::kWaiting;
      // The pace of the others is their tier's, and says nothing of the bus.
      if (!piece.verified) by_gpu_[upload->gpu].meter.Ended(bytes, context_.awake.last_check());
      if (piece.copy_failure.ok()) {
        NoteSent(*upload, piece.reached, nullptr);
        Reschedule(*upload);
      } else {
        context_.NoteDeviceError(piece.copy_failure);
        Fail(*upload);
      }
    }
    if (piece.verified) RescheduleFetch(piece.verified);
  }
  worker_jobs_.erase(job);
}

void Uploader::CallReturned(UploadCalls::iterator call) {
  context_.NoteProgress();
  if (call->peer) return peer_calls_.splice(peer_calls_.end(), calls_, call);
  GpuUploads& uploads = by_gpu_[call->gpu];
  const FencePtr fence = call->outcome.ok() ? *call->outcome : nullptr;
  uploads.in_flight.push_back({fence, call->copies.size() * context_.image().layer_bytes()});
  if (fence) uploads.newest_fence = fence;
  if (!call->outcome.ok()) context_.NoteDeviceError(call->outcome.status());
  for (const UploadPtr& upload : call->uploads) {
    upload->state = Upload::State::kWaiting;
    if (call->outcome.ok()) NoteSent(*upload, upload->layers_sent + 1, fence);
    call->outcome.ok() ? Reschedule(*upload) : Fail(*upload);
  }
  calls_.erase(call);
}

// A peer's copy may fail half-way, so its layers count as sent only once all have arrived.
void Uploader::ReapPeerCopies() {
  FencePoller fences;
  peer_calls_.remove_if([&](const UploadCall& call) RECKV_NEEDS_LOCK {
    const std::optional<Status> status = fences.OutcomeOf(call.outcome);
    if (!status) return false;
    for (const UploadPtr& upload : call.uploads) {
      upload->state = Upload::State::kWaiting;
      if (!status->ok()) {
        FallBackFromPeer(*upload, *status);
        continue;
      }
      ++context_.stats.peer_blocks;
      NoteSent(*upload, layers_, nullptr);
      Reschedule(*upload);
    }
    context_.lock.WakeControl();  // A fall-back leaves the reader work.
    return true;
  });
}

}  // namespace reckv
