#include "device/cpu/cpu_device.h"

#include <utility>

#include "base/status.h"
#include "device/cpu/codec_kernels.h"
#include "storage/arena.h"

namespace reckv {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(const PoolShape& shape, Arena memory)
      : shape_(shape), memory_(std::move(memory)), pool_(shape.PoolAt(memory_.data())) {}

  const PagePool& pool() const override { return pool_; }
  Status PinHost(std::span<std::byte> /*memory*/) override { return {}; }
  bool copies_with_cpu() const override { return true; }

  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    for (const HostCopy& copy : copies) {
      std::byte* const page = shape_.UploadTarget(pool_, copy);
      if (shape_.encodes_kv()) {
        codec_.decode(shape_.encoded(), shape_.layout.dtype, copy.host, page);
      } else {
        codec_.copy(copy.host, shape_.host_layer_bytes(), page);
      }
    }
    return FencePtr();
  }

  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    for (const HostCopy& copy : copies) {
      const std::byte* const page = shape_.DownloadSource(pool_, copy);
      if (shape_.encodes_kv()) {
        codec_.encode(shape_.encoded(), shape_.layout.dtype, page, copy.host);
      } else {
        codec_.copy(page, shape_.host_layer_bytes(), copy.host);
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
  const PoolShape shape_;
  const Arena memory_;
  const PagePool pool_;
  const cpu::CodecKernels& codec_ = *cpu::SupportedCodecKernels().front();
};

}  // namespace

Result<Devices> OpenCpuDevice(const PoolShape& shape) {
  RECKV_ASSIGN_OR_RETURN(Arena memory, Arena::MapForBlocks(shape.device_bytes()));
  Devices devices;
  devices.push_back(std::make_unique<CpuDevice>(shape, std::move(memory)));
  return devices;
}

}  // namespace reckv
