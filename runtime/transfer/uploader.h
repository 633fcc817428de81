// Fills gpu pages, layer by layer: from host pages, from fetches as they arrive, or from a peer.
// uploader.cc keeps the uploads, and uploader_jobs.cc hands their layers to workers and devices.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/plan/link_meter.h"
#include "runtime/transfer/reader.h"
#include "runtime/transfer/upload.h"

namespace reckv {

// Where a block that a device lacks can come from.
struct Origin {
  Route route = Route::kCompute;  // kCompute means that no tier has the block.
  Source source = Source::kCompute;
  UserId owner = 0;
  Upload* under_way = nullptr;  // An upload to join. With one, `peer` and `at` are unset.
  size_t peer = 0;
  Location at;  // The block's slot, which without a link is in the peer's or the host's index.
};

// Some layers of one block, for a worker to verify, to copy into a pool, or both.
struct LoadPiece {
  FetchPtr verified;  // The fetch to verify, or null if the layers are known to be sound.
  UploadPtr copied;   // The upload to copy for, or null if the layers stay on the host.
  int first_layer = 0;
  int end_layer = 0;

  // A worker reads no index, so it is given the block's stored key and both its places.
  BlockKey key;
  std::byte* image = nullptr;
  Device* device = nullptr;
  int32_t page = 0;

  int reached = 0;  // The worker has done the layers before this one, and any other has failed.
  Status copy_failure;
};

class Uploader {
 public:
  Uploader(Context& context, Tiers& tiers, Reader& reader);

  // Finds the nearest copy of a block. Shared tiers count only if they have just been `asked`.
  Origin Locate(size_t gpu, const BlockKey& key, bool asked) const RECKV_NEEDS_LOCK;
  // Whether a step on `gpu` could join an upload of the block.
  bool IsLoading(size_t gpu, const BlockKey& key) const RECKV_NEEDS_LOCK {
    return by_gpu_[gpu].joinable.contains(key);
  }
  // False only if IsLoading is false for every block of `owner`.
  bool MayBeLoadingFor(size_t gpu, UserId owner) const RECKV_NEEDS_LOCK {
    return by_gpu_[gpu].joinable_by_owner.contains(owner);
  }
  // Starts or joins the upload of a block just located. Starting takes a page, which must be
  // available. Each call is matched by one Leave.
  UploadPtr Join(size_t gpu, const BlockKey& key, const Origin& origin,
                 LoadProgress& step) RECKV_NEEDS_LOCK;
  void Leave(Upload& upload, LoadProgress& step) RECKV_NEEDS_LOCK;

  // Times the bus, if the estimate is missing or old, by copying a little that nobody waits for.
  void Probe(size_t gpu, Time now) RECKV_NEEDS_LOCK;
  LinkCost Cost(size_t gpu) const RECKV_NEEDS_LOCK;

  // Publishes the pages whose copies the devices have finished.
  void ReapCompleted() RECKV_MAY_YIELD;
  // Starts the jobs that may start.
  void Advance(Time now) RECKV_NEEDS_LOCK;
  Duration NextWakeup() const RECKV_NEEDS_LOCK;

 private:
  struct InFlight {
    FencePtr fence;
    uint64_t bytes;
  };
  // The uploads to one device.
  struct GpuUploads {
    absl::flat_hash_map<BlockKey, Upload*, BlockKeyHash> joinable;
    absl::flat_hash_map<UserId, int> joinable_by_owner;  // The number in `joinable`, unless 0.
    std::deque<UploadPtr> ready;  // The queued uploads, which take turns and so go layer by layer.
    std::deque<UploadPtr> awaiting_fence;  // The retired uploads, in the order of their fences.
    std::deque<InFlight> in_flight;
    FencePtr newest_fence;
    LinkMeter meter{/*bytes_per_second=*/10e9, /*latency_seconds=*/10e-6};
    uint64_t unsent_layers = 0;
  };
  // One call to a device that has a copy engine.
  struct UploadCall {
    size_t gpu;
    std::optional<size_t> peer;
    std::vector<UploadPtr> uploads = {};
    std::vector<HostCopy> copies = {};
    std::vector<PeerCopy> peer_copies = {};
    Result<FencePtr> outcome = FencePtr();
  };
  using UploadCalls = std::list<UploadCall>;
  using WorkerJobs = std::list<std::vector<LoadPiece>>;

  static const Lease& SourceOf(const Upload& upload) {
    return upload.fetch ? upload.fetch->slot : upload.from;
  }
  static const Lease& HostPageOf(const Upload& upload) {
    return upload.fetch ? upload.fetch->page : upload.from;
  }
  static bool IsWanted(const Upload& upload) {
    return !upload.waiters.empty() || upload.source == Source::kCompute;
  }
  Origin LocateBelow(const BlockKey& key, bool asked) const RECKV_NEEDS_LOCK;
  UploadPtr Start(size_t gpu) RECKV_NEEDS_LOCK;
  void Connect(Upload& upload, const Origin& origin) RECKV_NEEDS_LOCK;
  void FallBackFromPeer(Upload& upload, const Status& error) RECKV_NEEDS_LOCK;
  void NoteSent(Upload& upload, int layers, const FencePtr& fence) RECKV_NEEDS_LOCK;
  void Fail(Upload& upload, LoadError error = LoadError::kFailed) RECKV_NEEDS_LOCK;
  void Unlist(const Upload& upload) RECKV_NEEDS_LOCK;
  // Puts the upload in line for its next job, or retires it, unless a job is copying for it.
  void Reschedule(Upload& upload) RECKV_NEEDS_LOCK;
  void Finish(Upload& upload) RECKV_NEEDS_LOCK;

  int LayersAvailable(const Upload& upload) const {
    return upload.fetch ? upload.fetch->layers_verified : layers_;
  }
  bool CopiesWithCpu(size_t gpu) const { return tiers_.gpus[gpu].device->copies_with_cpu(); }
  bool WorkersHaveRoom(size_t pieces) const RECKV_NEEDS_LOCK;
  void AttachUpload(Upload& upload, LoadPiece& piece) RECKV_NEEDS_LOCK;
  void RescheduleFetch(const FetchPtr& fetch) RECKV_NEEDS_LOCK;
  void StartVerifying() RECKV_NEEDS_LOCK;
  void StartCopies(size_t gpu, Time now) RECKV_NEEDS_LOCK;
  void PostPieces(Job::Kind kind, std::vector<LoadPiece> pieces) RECKV_NEEDS_LOCK;
  void PiecesEnded(WorkerJobs::iterator job) RECKV_NEEDS_LOCK;
  void CallReturned(UploadCalls::iterator call) RECKV_NEEDS_LOCK;
  void ReapPeerCopies() RECKV_NEEDS_LOCK;

  Context& context_;
  Tiers& tiers_;
  Reader& reader_;
  const int layers_;
  const int layers_per_piece_;  // How many layers a worker copies from the host tier at once.
  std::vector<GpuUploads> by_gpu_;
  std::deque<FetchPtr> unverified_;  // The fetches that wait for a job to verify their layers.
  WorkerJobs worker_jobs_;
  uint64_t worker_bytes_ = 0;  // The bytes of the pieces in `worker_jobs_`.
  UploadCalls calls_;          // The calls that have yet to return from the device.
  UploadCalls peer_calls_;     // The calls whose copies from a peer are still running.
};

}  // namespace reckv
