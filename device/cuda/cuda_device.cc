// The Device of one GPU: the pool in its memory, and a stream for each direction of the bus.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/mutex.h"
#include "device/copy_planner.h"
#include "device/cuda/api.h"
#include "device/cuda/codec_kernels.h"
#include "device/cuda/copy_list.h"
#include "device/cuda/event_pool.h"
#include "device/cuda/gpus.h"
#include "device/cuda/peer_links.h"

namespace reckv::cuda {
namespace {

// Enough for a fence per layer of some dozens of steps in flight.
constexpr int kReservedEvents = 512;
static_assert(CopyPlanner::kMaxStagedLayers <= kMaxCodecPieces);

// What the GPUs of one cache have in common. It goes with the last of them.
struct Shared {
  std::unique_ptr<PeerLinks> links;  // Null with one GPU, or without NCCL.

  Mutex mutex;
  std::vector<PinnedRange> pinned ABSL_GUARDED_BY(mutex);  // In ascending order.

  std::vector<const std::byte*> PinnedStarts() {
    const MutexLock lock(mutex);
    std::vector<const std::byte*> starts(pinned.size());
    std::ranges::transform(pinned, starts.begin(), &PinnedRange::get);
    return starts;
  }
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const GpuTraits& gpu, int rank, const PoolShape& shape, std::shared_ptr<Shared> shared)
      : ordinal_(gpu.ordinal),
        rank_(rank),
        numa_node_(NumaNodeOf(gpu.ordinal)),
        shape_(shape),
        planner_(shape, gpu.max_pitch),
        shared_(std::move(shared)),
        events_(gpu.ordinal),
        copies_(gpu.uses_host_pointers != 0 ? CopyList::Route::kBus
                                            : CopyList::Route::kBusOneByOne) {}

  ~CudaDevice() override {
    if (shared_->links != nullptr) shared_->links->Close();
    Drain(up_.stream);
    Drain(down_.stream);
  }

  Status Open() {
    RECKV_ASSIGN_OR_RETURN(memory_, AllocateDevice(ordinal_, shape_.device_bytes()));
    pool_ = shape_.PoolAt(memory_.get(), ordinal_);
    for (Direction* direction : {&up_, &down_}) {
      RECKV_ASSIGN_OR_RETURN(direction->stream, MakeStream(ordinal_));
      if (shape_.encodes_kv()) RECKV_RETURN_IF_ERROR(OpenStage(*direction));
    }
    return events_.Reserve(kReservedEvents);
  }

  const PagePool& pool() const override { return pool_; }
  int numa_node() const override { return numa_node_; }

  Status PinHost(std::span<std::byte> memory) override {
    if (memory.empty()) return {};
    RECKV_ASSIGN_OR_RETURN(PinnedRange range, Pin(ordinal_, memory));
    const MutexLock lock(shared_->mutex);
    shared_->pinned.insert(std::ranges::upper_bound(shared_->pinned, range), std::move(range));
    return {};
  }

  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    const TraceRange range("reckv upload");
    return Transfer(up_, copies);
  }

  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    const TraceRange range("reckv download");
    return Transfer(down_, copies);
  }

  bool ReachesPeers() const override {
    return shared_->links != nullptr && shared_->links->is_open();
  }

  Result<FencePtr> CopyFromPeer(Device& peer, std::span<const PeerCopy> copies) override {
    if (shared_->links == nullptr) return Unavailable("GPU %d has no link to another", ordinal_);
    const TraceRange range("reckv peer copy");
    const auto& source = static_cast<const CudaDevice&>(peer);
    peer_pieces_.clear();
    for (const PeerCopy& copy : copies) {
      peer_pieces_.push_back({shape_.PageLayer(pool_, copy.to_page, copy.layer),
                              shape_.PageLayer(source.pool_, copy.from_page, copy.layer)});
    }
    return shared_->links->Copy(source.rank_, rank_, peer_pieces_);
  }

  Result<FencePtr> Mark(Stream stream) override {
    return events_.Record(static_cast<cudaStream_t>(stream));
  }

 private:
  struct Direction {
    bool up;
    OwnedStream stream;
    // Under int8 and int4, the stage holds encoded layers between the bus and the pool. The order
    // of `stream` keeps each use from overwriting the one before.
    DeviceMemory stage;
  };

  Status OpenStage(Direction& direction) {
    RECKV_ON_GPU(ordinal_);
    RECKV_ASSIGN_OR_RETURN(
        direction.stage,
        AllocateDevice(ordinal_, planner_.stage_layers() * planner_.stage_stride_bytes()));
    // A kernel's first launch may stop the whole GPU to load it, so that happens here, on a free
    // page.
    const HostCopy first = {.page = 0, .layer = 0, .host = nullptr};
    RECKV_RETURN_IF_ERROR(QueueCodec(direction, {&first, 1}, /*encode=*/true));
    RECKV_RETURN_IF_ERROR(QueueCodec(direction, {&first, 1}, /*encode=*/false));
    return Check(cudaStreamSynchronize(direction.stream.get()), "cudaStreamSynchronize");
  }

  // Converts between layer i of the stage and the pool's side of copies[i].
  Status QueueCodec(const Direction& direction, std::span<const HostCopy> copies, bool encode) {
    const EncodedLayer layer = shape_.encoded();
    CodecArgs args = {.stage = direction.stage.get(),
                      .stride_bytes = planner_.stage_stride_bytes(),
                      .rows = static_cast<int32_t>(layer.rows),
                      .head_dim = layer.head_dim,
                      .code_bytes = layer.code_bytes(),
                      .max_code = layer.max_code()};
    for (size_t i = 0; i < copies.size(); ++i)
      args.pieces[i] = shape_.UploadTarget(pool_, copies[i]);
    RECKV_CUDA_TRY(LaunchCodec(args, static_cast<int>(copies.size()), shape_.layout.dtype, encode,
                               direction.stream.get()));
    return {};
  }

  // Between the host and the pool, or under a codec the stage.
  Status QueueCopies(const Direction& direction, std::span<const StridedCopy> copies) {
    for (const StridedCopy& copy : copies) {
      std::byte* const gpu =
          (direction.stage ? direction.stage.get() : pool_.data) + copy.device_offset;
      CopyList::Rows rows = {
          gpu, copy.device_pitch, copy.host, copy.host_pitch, copy.row_bytes, copy.rows};
      if (!direction.up) {
        std::swap(rows.to, rows.from);
        std::swap(rows.to_pitch, rows.from_pitch);
      }
      copies_.Add(rows);
    }
    return copies_.Submit(direction.stream.get());
  }

  Status Queue(const Direction& direction, std::span<const HostCopy> copies) {
    for (const CopyPlanner::Batch& batch :
         planner_.Plan(direction.up, copies, shared_->PinnedStarts())) {
      if (direction.stage && !direction.up)
        RECKV_RETURN_IF_ERROR(QueueCodec(direction, batch.layers, /*encode=*/true));
      RECKV_RETURN_IF_ERROR(QueueCopies(direction, batch.copies));
      if (direction.stage && direction.up)
        RECKV_RETURN_IF_ERROR(QueueCodec(direction, batch.layers, /*encode=*/false));
    }
    return {};
  }

  Result<FencePtr> Transfer(const Direction& direction, std::span<const HostCopy> copies) {
    RECKV_ON_GPU(ordinal_);
    cudaStream_t stream = direction.stream.get();
    const Status queued = Queue(direction, copies);
    Result<FencePtr> fence = queued.ok() ? events_.Record(stream) : queued;
    // The caller will reuse the memory of a failed call, part of which may have been queued. If the
    // wait fails too, the GPU is lost and runs nothing more.
    if (!fence.ok()) RECKV_CUDA_TRY(cudaStreamSynchronize(stream));
    return fence;
  }

  const int ordinal_;
  const int rank_;
  const int numa_node_;
  const PoolShape shape_;
  const CopyPlanner planner_;
  const std::shared_ptr<Shared> shared_;
  DeviceMemory memory_;
  PagePool pool_;
  Direction up_ = {.up = true};
  Direction down_ = {.up = false};
  EventPool events_;
  CopyList copies_;
  std::vector<PeerLinks::Piece> peer_pieces_;
};

}  // namespace

Result<Devices> OpenGpus(std::span<const int> ordinals, const PoolShape& shape,
                         std::chrono::milliseconds peer_deadline) {
  const auto shared = std::make_shared<Shared>();
  Devices devices;
  for (const int ordinal : ordinals) {
    RECKV_ASSIGN_OR_RETURN(const GpuTraits gpu, ReadTraits(ordinal));
    auto device =
        std::make_unique<CudaDevice>(gpu, static_cast<int>(devices.size()), shape, shared);
    RECKV_RETURN_IF_ERROR(device->Open());
    devices.push_back(std::move(device));
  }
  if (ordinals.size() > 1) {
    Result<std::unique_ptr<PeerLinks>> links = OpenNcclLinks(ordinals, shape, peer_deadline);
    if (links.ok()) {
      shared->links = *std::move(links);
    } else {
      LogWarning("blocks on another GPU will come from the lower tiers: %s",
                 links.status().message());
    }
  }
  return devices;
}

}  // namespace reckv::cuda
