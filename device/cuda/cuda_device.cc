// The Device of one GPU: the pool in its memory, and a stream for each direction of the bus.
#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/mutex.h"
#include "device/cuda/api.h"
#include "device/cuda/codec_stage.h"
#include "device/cuda/copy_list.h"
#include "device/cuda/event_pool.h"
#include "device/cuda/gpus.h"
#include "device/cuda/peer_links.h"

namespace reckv::cuda {
namespace {

// Enough for a fence per layer of some dozens of steps in flight.
constexpr int kReservedEvents = 512;

// What the GPUs of one cache have in common. It goes with the last of them.
struct Shared {
  std::unique_ptr<PeerLinks> links;  // Null with one GPU, or without NCCL.

  Mutex mutex;
  // The start of each pinned range.
  std::vector<PinnedRange> pinned ABSL_GUARDED_BY(mutex);

  bool StartsPinnedRange(const std::byte* host) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return std::any_of(pinned.begin(), pinned.end(),
                       [&](const auto& start) { return start.get() == host; });
  }
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const GpuTraits& gpu, int rank, const PoolShape& shape, std::shared_ptr<Shared> shared)
      : ordinal_(gpu.ordinal),
        rank_(rank),
        shape_(shape),
        shared_(std::move(shared)),
        events_(gpu.ordinal),
        copies_(gpu.uses_host_pointers != 0 ? CopyList::Route::kBus
                                            : CopyList::Route::kBusOneByOne) {}

  ~CudaDevice() override {
    if (shared_->links != nullptr) shared_->links->Close();
    const GpuScope scope(ordinal_);
    for (cudaStream_t stream : {up_.stream.get(), down_.stream.get()}) {
      if (stream != nullptr) WarnIfFailed(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    }
  }

  Status Open(const PoolShape& shape) {
    RECKV_ASSIGN_OR_RETURN(memory_, AllocateDevice(ordinal_, shape.device_bytes()));
    pool_ = {.data = memory_.get(),
             .layer_stride_bytes = shape.layer_stride_bytes(),
             .pages = shape.pages,
             .page_size = shape.page_size,
             .cuda_device = ordinal_};
    for (Direction* direction : {&up_, &down_}) {
      RECKV_ASSIGN_OR_RETURN(direction->stream, MakeStream(ordinal_));
      if (!shape.encodes_kv()) continue;
      RECKV_ASSIGN_OR_RETURN(direction->stage,
                             CodecStage::Open(shape, pool_, direction->stream.get()));
    }
    return events_.Reserve(kReservedEvents);
  }

  const PagePool& pool() const override { return pool_; }

  Status PinHost(std::span<std::byte> memory) override {
    if (memory.empty()) return {};
    RECKV_ASSIGN_OR_RETURN(PinnedRange range, Pin(ordinal_, memory));
    const MutexLock lock(shared_->mutex);
    shared_->pinned.push_back(std::move(range));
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
      peer_pieces_.push_back(
          {Piece(copy.to_page, copy.layer), source.Piece(copy.from_page, copy.layer)});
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
    std::optional<CodecStage> stage;
  };

  std::byte* Piece(int32_t page, int32_t layer) const {
    return pool_.layer(layer) + page * shape_.page_layer_bytes();
  }

  // Between the host and the pool, or under a codec the stage.
  Status QueueCopies(const Direction& direction, std::span<const HostCopy> copies) {
    {
      const MutexLock lock(shared_->mutex);
      for (size_t i = 0; i < copies.size(); ++i) {
        std::byte* const host = copies[i].host;
        std::byte* const gpu = direction.stage ? direction.stage->Place(i)
                               : direction.up  ? shape_.UploadTarget(pool_, copies[i])
                                               : shape_.DownloadSource(pool_, copies[i]);
        copies_.Add(direction.up ? gpu : host, direction.up ? host : gpu, shape_.host_layer_bytes(),
                    shared_->StartsPinnedRange(host));
      }
    }
    return copies_.Submit(direction.stream.get());
  }

  Status QueueThroughStage(const Direction& direction, std::span<const HostCopy> copies) {
    while (!copies.empty()) {
      const auto some = copies.first(std::min(copies.size(), direction.stage->capacity()));
      if (!direction.up) RECKV_RETURN_IF_ERROR(direction.stage->Encode(some));
      RECKV_RETURN_IF_ERROR(QueueCopies(direction, some));
      if (direction.up) RECKV_RETURN_IF_ERROR(direction.stage->Decode(some));
      copies = copies.subspan(some.size());
    }
    return {};
  }

  Result<FencePtr> Transfer(const Direction& direction, std::span<const HostCopy> copies) {
    RECKV_ON_GPU(ordinal_);
    cudaStream_t stream = direction.stream.get();
    const Status queued =
        direction.stage ? QueueThroughStage(direction, copies) : QueueCopies(direction, copies);
    Result<FencePtr> fence = queued.ok() ? events_.Record(stream) : queued;
    // The caller will reuse the memory of a failed call, part of which may have been queued. If the
    // wait fails too, the GPU is lost and runs nothing more.
    if (!fence.ok()) RECKV_CUDA_TRY(cudaStreamSynchronize(stream));
    return fence;
  }

  const int ordinal_;
  const int rank_;
  const PoolShape shape_;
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
    RECKV_RETURN_IF_ERROR(device->Open(shape));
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
