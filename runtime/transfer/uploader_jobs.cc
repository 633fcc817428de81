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

}  // namespace

void Uploader::Advance(Time now) {
  FenceMemo fences;
  for (Lane& lane : lanes_) {
    for (; !lane.in_flight.empty() && fences.Over(lane.in_flight.front().fence);
         lane.in_flight.pop_front()) {
      lane.meter.Ended(lane.in_flight.front().bytes, now);
      context_.NoteProgress();
    }
    lane.meter.Sample();
  }
  SettlePeerCopies();
  for (const FetchPtr& fetch : reader_.TakeChanged()) ReviewFetch(fetch);
  for (size_t gpu = 0; gpu < lanes_.size(); ++gpu) StartCopies(gpu, now);
  StartVerifying();
}

Duration Uploader::Rest() const {
  const bool has_room = WorkersHaveRoom(0);
  bool polling = !peer_batches_.empty();
  for (size_t gpu = 0; gpu < lanes_.size(); ++gpu) {
    if (!lanes_[gpu].ready.empty() && (has_room || !CopiesWithCpu(gpu))) return Duration::zero();
    polling |= !lanes_[gpu].in_flight.empty() || !lanes_[gpu].landing.empty();
  }
  if (!unverified_.empty() && has_room) return Duration::zero();
  return polling ? kFencePoll : kIdle;
}

bool Uploader::WorkersHaveRoom(size_t pieces) const {
  return pieces < kMaxPiecesPerRound && worker_bytes_ < kQueuedBytesPerWorker * context_.workers;
}

void Uploader::ReviewFetch(const FetchPtr& fetch) {
  // Either call may take the upload off the list.
  for (Upload* const upload : decltype(fetch->uploads)(fetch->uploads)) {
    fetch->failed ? Fail(*upload, fetch->timed_out) : Review(*upload);
  }
  if (!fetch->ended && fetch->layers_verified < fetch->layers_arrived &&
      !std::exchange(fetch->verifying, true)) {
    unverified_.push_back(fetch);
  }
}

void Uploader::AimAt(Upload& upload, LoadPiece& piece) {
  upload.busy = true;
  piece.copied = upload.shared_from_this();
  piece.device = tiers_.gpus[upload.gpu].device.get();
  piece.page = PageOf(upload.page);
}

void Uploader::StartVerifying() {
  std::vector<LoadPiece> pieces;
  for (; !unverified_.empty() && WorkersHaveRoom(pieces.size()); unverified_.pop_front()) {
    const FetchPtr& fetch = unverified_.front();
    if (fetch->ended) continue;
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
      return upload->layers_sent == first && !upload->busy && !upload->retired &&
             CopiesWithCpu(upload->gpu);
    });
    if (in_step != fetch->uploads.end()) AimAt(**in_step, piece);
    worker_bytes_ += LayersIn(piece) * context_.image().layer_bytes();
  }
  PostPieces(Job::Kind::kVerify, std::move(pieces));
}

// A device with a copy engine gets the next layer of every upload that has it as one batch.
void Uploader::StartCopies(size_t gpu, Time now) {
  Lane& lane = lanes_[gpu];
  const bool with_cpu = CopiesWithCpu(gpu);
  const uint64_t layer_bytes = context_.image().layer_bytes();
  std::vector<LoadPiece> pieces;
  Batches batches;
  for (size_t taken = 0;
       !lane.ready.empty() && (with_cpu ? WorkersHaveRoom(taken) : taken < kMaxPiecesPerRound);
       lane.ready.pop_front(), ++taken) {
    Upload& upload = *lane.ready.front();
    upload.queued = false;
    const int first = upload.layers_sent;
    if (upload.busy || upload.retired || first >= LayersAvailable(upload)) continue;
    const auto peer = upload.source == Source::kGpu ? std::optional(upload.peer) : std::nullopt;
    if (with_cpu && !peer) {
      LoadPiece& piece = pieces.emplace_back(
          LoadPiece{.first_layer = first,
                    .end_layer = std::min(first + layers_per_piece_, LayersAvailable(upload)),
                    .image = tiers_.host.ImageOf(HostPageOf(upload))});
      AimAt(upload, piece);
      worker_bytes_ += LayersIn(piece) * layer_bytes;
      lane.meter.Started(LayersIn(piece) * layer_bytes, now);
      continue;
    }
    auto batch = std::ranges::find(batches, peer, &Batch::peer);
    if (batch == batches.end()) batch = batches.insert(batch, {gpu, peer});
    upload.busy = true;
    batch->uploads.push_back(lane.ready.front());
    if (peer) {
      for (int layer = 0; layer < context_.shape.layout.num_layers; ++layer) {
        batch->peer_copies.push_back({PageOf(upload.from), PageOf(upload.page), layer});
      }
    } else {
      batch->copies.push_back(tiers_.host.LayerCopy(upload.page, HostPageOf(upload), first));
      lane.meter.Started(layer_bytes, now);
    }
  }
  PostPieces(Job::Kind::kCopy, std::move(pieces));

  for (auto batch = batches.begin(); batch != batches.end(); ++batch) {
    const auto run = [this, batch] {
      Device& device = *tiers_.gpus[batch->gpu].device;
      batch->outcome =
          batch->peer ? device.CopyFromPeer(*tiers_.gpus[*batch->peer].device, batch->peer_copies)
                      : device.Upload(batch->copies);
    };
    context_.scheduler.Post({Job::Kind::kInline, run, [this, batch] { BatchQueued(batch); }});
  }
  batches_.splice(batches_.end(), batches);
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
                             [this, job] { PiecesEnded(job); }});
  }
}

void Uploader::PiecesEnded(WorkerJobs::iterator job) {
  context_.NoteProgress();
  for (const LoadPiece& piece : *job) {
    const uint64_t bytes = LayersIn(piece) * context_.image().layer_bytes();
    worker_bytes_ -= bytes;
    if (piece.verified) {
      piece.verified->verifying = false;
      reader_.NoteVerified(*piece.verified, piece.reached,
                           /*corrupt=*/piece.reached < piece.end_layer);
    }
    if (Upload* const upload = piece.copied.get()) {
      upload->busy = false;
      // The pace of the others is their tier's, and says nothing of the bus.
      if (!piece.verified) lanes_[upload->gpu].meter.Ended(bytes, context_.awake.last_look());
      if (piece.copy_failure.ok()) {
        NoteSent(*upload, piece.reached, nullptr);
        Review(*upload);
      } else {
        context_.NoteDeviceError(piece.copy_failure);
        Fail(*upload);
      }
    }
    if (piece.verified) ReviewFetch(piece.verified);
  }
  worker_jobs_.erase(job);
}

void Uploader::BatchQueued(Batches::iterator batch) {
  context_.NoteProgress();
  if (batch->peer) return peer_batches_.splice(peer_batches_.end(), batches_, batch);
  Lane& lane = lanes_[batch->gpu];
  const FencePtr fence = batch->outcome.ok() ? *batch->outcome : nullptr;
  lane.in_flight.push_back({fence, batch->copies.size() * context_.image().layer_bytes()});
  if (fence) lane.newest_fence = fence;
  if (!batch->outcome.ok()) context_.NoteDeviceError(batch->outcome.status());
  for (const UploadPtr& upload : batch->uploads) {
    upload->busy = false;
    if (batch->outcome.ok()) NoteSent(*upload, upload->layers_sent + 1, fence);
    batch->outcome.ok() ? Review(*upload) : Fail(*upload);
  }
  batches_.erase(batch);
}

// A peer's copy may fail half-way, so its layers count as sent only once all have arrived.
void Uploader::SettlePeerCopies() {
  FenceMemo fences;
  peer_batches_.remove_if([&](const Batch& batch) {
    if (batch.outcome.ok() && !fences.Over(*batch.outcome)) return false;
    const Status status =
        batch.outcome.ok() ? fences.Reached(*batch.outcome).status() : batch.outcome.status();
    for (const UploadPtr& upload : batch.uploads) {
      upload->busy = false;
      if (!status.ok()) {
        FallBackFromPeer(*upload, status);
        continue;
      }
      ++context_.stats.peer_blocks;
      NoteSent(*upload, layers_, nullptr);
      Review(*upload);
    }
    context_.lock.WakeControl();  // A fall-back leaves the reader work.
    return true;
  });
}

}  // namespace reckv
