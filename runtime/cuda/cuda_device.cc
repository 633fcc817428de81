// The Device of one GPU: the pool in its memory, and a stream for each direction of the bus.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/mutex.h"
#include "runtime/cuda/api.h"
#include "runtime/cuda/copy_list.h"
#include "runtime/cuda/event_pool.h"
#include "runtime/cuda/gpus.h"
#include "runtime/cuda/peer_links.h"

namespace reckv::cuda {
namespace {

// Enough for a fence per layer of some dozens of steps in flight.
constexpr int kReservedEvents = 512;

// What the GPUs of one cache have in common. It goes with the last of them.
struct Shared {
  std::unique_ptr<PeerLinks> links;  // Null with one GPU, or without NCCL.

  Mutex mutex;
  // The start of each pinned range.
  std::vector<Owned<std::byte*, cudaHostUnregister>> pinned ABSL_GUARDED_BY(mutex);

  bool StartsPinnedRange(const std::byte* host) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return std::any_of(pinned.begin(), pinned.end(),
                       [&](const auto& start) { return start.get() == host; });
  }
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, int rank, const PoolShape& shape, std::shared_ptr<Shared> shared)
      : ordinal_(ordinal),
        rank_(rank),
        piece_bytes_(shape.page_layer_bytes()),
        shared_(std::move(shared)),
        events_(ordinal) {}

  ~CudaDevice() override {
    if (shared_->links != nullptr) shared_->links->Close();
    const GpuScope scope(ordinal_);
    for (cudaStream_t stream : {upload_stream_.get(), download_stream_.get()}) {
      if (stream != nullptr) WarnIfFailed(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    }
  }

  Status Open(const PoolShape& shape) {
    RECKV_ASSIGN_OR_RETURN(memory_, AllocateDevice(ordinal_, shape.pool_bytes()));
    pool_ = {.data = memory_.get(),
             .layer_stride_bytes = shape.layer_stride_bytes(),
             .pages = shape.pages,
             .page_size = shape.page_size,
             .cuda_device = ordinal_};
    RECKV_ASSIGN_OR_RETURN(upload_stream_, MakeStream(ordinal_));
    RECKV_ASSIGN_OR_RETURN(download_stream_, MakeStream(ordinal_));
    return events_.Reserve(kReservedEvents);
  }

  const PagePool& pool() const override { return pool_; }

  Status PinHost(std::span<std::byte> memory) override {
    if (memory.empty()) return {};
    RECKV_ON_GPU(ordinal_);
    RECKV_CUDA_TRY(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable));
    const MutexLock lock(shared_->mutex);
    shared_->pinned.emplace_back(memory.data(), ReleaseOnGpu<cudaHostUnregister>{ordinal_});
    return {};
  }

  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    const TraceRange range("reckv upload");
    {
      const MutexLock lock(shared_->mutex);
      for (const HostCopy& copy : copies) {
        copies_.Add(Piece(copy.page, copy.layer), copy.host, piece_bytes_,
                    shared_->StartsPinnedRange(copy.host));
      }
    }
    return Submit(upload_stream_.get());
  }

  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    const TraceRange range("reckv download");
    {
      const MutexLock lock(shared_->mutex);
      for (const HostCopy& copy : copies) {
        copies_.Add(copy.host, Piece(copy.page, copy.layer), piece_bytes_,
                    shared_->StartsPinnedRange(copy.host));
      }
    }
    return Submit(download_stream_.get());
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
  std::byte* Piece(int32_t page, int32_t layer) const {
    return pool_.layer(layer) + page * piece_bytes_;
  }

  Result<FencePtr> Submit(cudaStream_t stream) {
    const GpuScope scope(ordinal_);  // If this fails so does the copy, which empties the list.
    const Status queued = copies_.Submit(stream);
    Result<FencePtr> fence = queued.ok() ? events_.Record(stream) : queued;
    // The caller will reuse the memory of a failed call, part of which may have been queued. If the
    // wait fails too, the GPU is lost and runs nothing more.
    if (!fence.ok()) RECKV_CUDA_TRY(cudaStreamSynchronize(stream));
    return fence;
  }

  const int ordinal_;
  const int rank_;
  const size_t piece_bytes_;
  const std::shared_ptr<Shared> shared_;
  DeviceMemory memory_;
  PagePool pool_;
  OwnedStream upload_stream_;
  OwnedStream download_stream_;
  EventPool events_;
  CopyList copies_;
  std::vector<PeerLinks::Piece> peer_pieces_;
};

}  // namespace

Result<Devices> OpenGpus(std::span<const int> ordinals, const PoolShape& shape,
                         std::chrono::milliseconds peer_deadline) {
  if (shape.codec != OffloadCodec::kNone) {
    return InvalidArgument("offload_codec needs device cpu; set it to none");
  }
  const auto shared = std::make_shared<Shared>();
  Devices devices;
  for (const int ordinal : ordinals) {
    auto device =
        std::make_unique<CudaDevice>(ordinal, static_cast<int>(devices.size()), shape, shared);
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
