#include <algorithm>
#include <utility>

#include "base/units.h"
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

int LayersIn(const LoadPiece& piece) { return piece.end_layer - piece.first_layer; }

// Each layer is copied first, which overlaps its reads from memory with its writes, and is then
// checked in the processor's cache. A layer that fails never counts as sent, so no kernel reads it.
// The devices must copy with the CPU.
void RunLoadPieces(const ImageLayout& layout, std::vector<LoadPiece>& pieces) {
  for (LoadPiece& piece : pieces) {
    for (piece.reached = piece.first_layer; piece.reached < piece.end_layer; ++piece.reached) {
      if (piece.copied && piece.copy_failure.ok()) {
        const HostCopy copy = {piece.page, piece.reached,
                               piece.image + layout.LayerOffset(piece.reached)};
        piece.copy_failure = piece.device->Upload({&copy, 1}).status();
      }
      if (piece.verified && !layout.Verify(piece.image, piece.key, piece.reached)) break;
    }
  }
}

}  // namespace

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
        std::min(fetch->step ? fetch->step->schedule.EndOf(first) : layers_, fetch->layers_arrived);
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

void Uploader::StartCopies(size_t gpu, Time now) {
  GpuUploads& uploads = by_gpu_[gpu];
  std::vector<LoadPiece> pieces;
  for (size_t taken = 0; !uploads.for_workers.empty() && WorkersHaveRoom(taken);
       uploads.for_workers.pop_front(), ++taken) {
    Upload& upload = *uploads.for_workers.front();
    if (upload.retired()) continue;  // It failed while it was in line.
    LoadPiece& piece = pieces.emplace_back(LoadPiece{
        .first_layer = upload.layers_sent,
        .end_layer = std::min(upload.layers_sent + layers_per_piece_, LayersAvailable(upload)),
        .image = tiers_.host.ImageOf(HostPageOf(upload))});
    AttachUpload(upload, piece);
    const uint64_t bytes = LayersIn(piece) * context_.image().layer_bytes();
    worker_bytes_ += bytes;
    uploads.meter.Started(bytes, now);
  }
  PostPieces(Job::Kind::kCopy, std::move(pieces));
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

}  // namespace reckv
