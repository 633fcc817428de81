// Fills gpu pages, layer by layer: from host pages, from fetches as they arrive, or from a peer.
// uploader.cc keeps the uploads. uploader_jobs.cc hands their layers to workers, and
// uploader_calls.cc to copy engines.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "runtime/plan/link_meter.h"
#include "runtime/transfer/fence_poller.h"
#include "runtime/transfer/reader.h"
#include "runtime/transfer/upload.h"

namespace reckv {

// Where a block that a device lacks can come from.
struct Origin {
  Route route = Route::kCompute;  // kCompute means that no tier has the block.
  Source source = Source::kCompute;
  UserId owner = 0;
  Standing standing;            // That of the copy that was found.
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
  Origin Locate(size_t gpu, const BlockInfo& block, const BlockInfo* former,
                bool asked) const RECKV_NEEDS_LOCK;
  // Whether a step on `gpu` could join an upload of the block.
  bool IsLoading(size_t gpu, const BlockKey& key) const RECKV_NEEDS_LOCK {
    return by_gpu_[gpu].joinable.contains(key);
  }
  // False only if IsLoading is false for every block of `owner`.
  bool MayBeLoadingFor(size_t gpu, UserId owner) const RECKV_NEEDS_LOCK {
    return by_gpu_[gpu].joinable_by_owner.contains(owner);
  }
  // Starts the upload of a block just located into `page`, or with an empty one joins that which is
  // under way. New copies get `standing`. Each call is matched by one Leave.
  UploadPtr Join(size_t gpu, const BlockInfo& block, const Origin& origin, Lease page,
                 Standing standing, LoadProgress& step) RECKV_NEEDS_LOCK;
  void Leave(Upload& upload, LoadProgress& step) RECKV_NEEDS_LOCK;

  // Times the bus, if the estimate is missing or old, by copying a little that nobody waits for.
  void Probe(size_t gpu, Time now) RECKV_NEEDS_LOCK;
  LinkCost Cost(size_t gpu) const RECKV_NEEDS_LOCK;

  // Whether the upload is waiting for one of the cache's threads, and not for a link.
  bool WaitsForThread(const Upload& upload) const RECKV_NEEDS_LOCK;

  // These two add the fences of the copies under way: over one device's bus, and from peers.
  void Watch(size_t gpu, FencePoller& fences) const RECKV_NEEDS_LOCK;
  void WatchPeers(FencePoller& fences) const RECKV_NEEDS_LOCK;
  // Publishes the pages whose copies have ended, as far as `fences` know.
  void Reap(const FencePoller& fences) RECKV_MAY_YIELD;
  // Starts the jobs that may start.
  void Advance(Time now) RECKV_NEEDS_LOCK;
  Duration NextWakeup() const RECKV_NEEDS_LOCK;

 private:
  // One call to a device that has a copy engine.
  struct UploadCall {
    struct Part {
      UploadPtr upload;
      int end_layer;  // The call sends the upload's layers up to this one.
    };
    size_t gpu;
    std::optional<size_t> peer;
    std::vector<Part> parts = {};
    std::vector<HostCopy> copies = {};
    std::vector<PeerCopy> peer_copies = {};
    Result<FencePtr> outcome = FencePtr();
  };
  using UploadCalls = std::list<UploadCall>;
  // The uploads to one device.
  struct GpuUploads {
    absl::flat_hash_map<BlockKey, Upload*, BlockKeyHash> joinable;
    absl::flat_hash_map<UserId, int> joinable_by_owner;  // The number in `joinable`, unless 0.
    // The queued uploads. Those for workers take turns, and so go layer by layer. Those for the bus
    // are ordered by their oldest step, and then by their next layer.
    std::deque<UploadPtr> for_workers;
    absl::btree_map<std::pair<uint64_t, int>, std::deque<UploadPtr>> for_bus;
    std::deque<UploadPtr> for_peers;
    std::deque<UploadPtr> held_back;  // Some of these may have left State::kHeldBack since.
    bool is_calling = false;          // A call for the bus has yet to return.
    UploadCalls on_bus;               // The calls whose copies are running, oldest first.
    LinkMeter meter{/*bytes_per_second=*/10e9, /*latency_seconds=*/10e-6};
    uint64_t unsent_layers = 0;  // Those of spare uploads delay nobody, and are left out.
  };
  using WorkerJobs = std::list<std::vector<LoadPiece>>;

  // A round holds the lock for some tenths of a microsecond a piece.
  static constexpr size_t kMaxPiecesPerRound = 512;

  static const Lease& SourceOf(const Upload& upload) {
    return upload.fetch ? upload.fetch->slot : upload.from;
  }
  static const BlockInfo& InfoOf(const Upload& upload) {
    return upload.fetch ? upload.fetch->info : upload.from.info();
  }
  static const Lease& HostPageOf(const Upload& upload) {
    return upload.fetch ? upload.fetch->page : upload.from;
  }
  static bool IsWanted(const Upload& upload) {
    return !upload.waiters.empty() || upload.source == Source::kCompute;
  }
  Origin LocateBelow(const BlockKey& key, const BlockInfo* former,
                     bool asked) const RECKV_NEEDS_LOCK;
  UploadPtr Start(size_t gpu, Lease page, bool spare) RECKV_NEEDS_LOCK;
  void Connect(Upload& upload, const BlockInfo& block, const Origin& origin) RECKV_NEEDS_LOCK;
  // Gives a spare upload the priority of `step`, for good.
  void TakeOver(Upload& upload, const LoadProgress& step) RECKV_NEEDS_LOCK;
  void FallBackFromPeer(Upload& upload, const Status& error) RECKV_NEEDS_LOCK;
  void NoteSent(Upload& upload, int layers, const FencePtr& fence) RECKV_NEEDS_LOCK;
  void Fail(Upload& upload, LoadError error = LoadError::kFailed) RECKV_NEEDS_LOCK;
  void Unlist(const Upload& upload) RECKV_NEEDS_LOCK;
  // Puts the upload in line for its next job, or retires it, unless a job is copying for it.
  void Reschedule(Upload& upload) RECKV_NEEDS_LOCK;
  void Enqueue(Upload& upload) RECKV_NEEDS_LOCK;
  // Whether uploads are held back although the device is copying nothing else.
  bool MayRelease(size_t gpu) const RECKV_NEEDS_LOCK;
  // If so, gives a few of them a turn.
  void ReleaseHeldBack(size_t gpu) RECKV_NEEDS_LOCK;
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

  bool BusHasRoom(const GpuUploads& uploads) const RECKV_NEEDS_LOCK;
  void StartBusCall(size_t gpu, Time now) RECKV_NEEDS_LOCK;
  void StartPeerCalls(size_t gpu) RECKV_NEEDS_LOCK;
  void PostCall(UploadCall call) RECKV_NEEDS_LOCK;
  void BusCallReturned(UploadCalls::iterator call) RECKV_NEEDS_LOCK;
  void BusCallEnded(const UploadCall& call, const Status& outcome) RECKV_MAY_YIELD;
  void PeerCallEnded(const UploadCall& call, const Status& outcome) RECKV_NEEDS_LOCK;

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
