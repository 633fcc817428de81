#include "runtime/cpu/cpu_device.h"

#include <utility>

#include "base/status.h"
#include "runtime/cpu/codec_kernels.h"
#include "storage/arena.h"

namespace reckv {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(const PoolShape& shape, Arena memory)
      : shape_(shape),
        memory_(std::move(memory)),
        pool_{.data = memory_.data(),
              .layer_stride_bytes = shape.layer_stride_bytes(),
              .pages = shape.pages,
              .page_size = shape.page_size} {}

  const PagePool& pool() const override { return pool_; }
  Status PinHost(std::span<std::byte> /*memory*/) override { return {}; }

  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    for (const HostCopy& copy : copies) {
      if (shape_.codec == OffloadCodec::kNone) {
        codec_.copy(copy.host, shape_.page_layer_bytes(), Page(copy));
      } else {
        codec_.decode(shape_.encoded(), shape_.layout.dtype, copy.host, Page(copy));
      }
    }
    return FencePtr();
  }

  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    for (const HostCopy& copy : copies) {
      if (shape_.codec == OffloadCodec::kNone) {
        codec_.copy(Page(copy), shape_.page_layer_bytes(), copy.host);
      } else {
        codec_.encode(shape_.encoded(), shape_.layout.dtype, Page(copy), copy.host);
      }
    }
    return FencePtr();
  }

  bool ReachesPeers() const override { return false; }
  Result<FencePtr> CopyFromPeer(Device& /*peer*/, std::span<const PeerCopy> /*copies*/) override {
    return Unavailable("the CPU device has no peers");
  }

  Result<FencePtr> Mark(Stream /*stream*/) override { return FencePtr(); }

 private:
  std::byte* Page(const HostCopy& copy) const {
    return pool_.layer(copy.layer) + copy.page * shape_.page_layer_bytes();
  }

  const PoolShape shape_;
  const Arena memory_;
  const PagePool pool_;
  const cpu::CodecKernels& codec_ = *cpu::SupportedCodecKernels().front();
};

}  // namespace

Result<std::unique_ptr<Device>> OpenCpuDevice(const PoolShape& shape) {
  RECKV_ASSIGN_OR_RETURN(Arena memory, Arena::Map(shape.pool_bytes()));
  return {std::make_unique<CpuDevice>(shape, std::move(memory))};
}

}  // namespace reckv
