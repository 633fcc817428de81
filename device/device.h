// The seam between the runtime and the hardware that holds the gpu tier.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/pool_shape.h"
#include "device/topology.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv {

// A point in a device's work. Any thread may use it; it must not outlive its device.
class Fence {
 public:
  virtual ~Fence() = default;
  // Whether the work before the fence has finished. Never blocks. After an error that work no
  // longer touches memory, and what it wrote is not to be trusted.
  virtual Result<bool> Reached() = 0;
  // Orders later work on `stream` after the fence, without blocking the host.
  virtual Status Precede(Stream stream) = 0;
};

// Null stands for work that has already finished.
using FencePtr = std::shared_ptr<Fence>;

// One layer of one page, between the pools of two devices.
struct PeerCopy {
  int32_t from_page;
  int32_t to_page;
  int32_t layer;
};

// Owns one page pool. Unless `copies_with_cpu`, the three kinds of copy are called from one thread
// and may run on after they return; copies of one kind finish in the order of the calls. A call
// that fails leaves nothing running. The destructor waits for all work.
class Device {
 public:
  virtual ~Device() = default;

  virtual const PagePool& pool() const = 0;
  // The NUMA node that the device is attached to.
  virtual int numa_node() const { return kAnyNode; }

  // Makes `memory` fit for copies by every device of the cache, until this device is destroyed.
  virtual Status PinHost(std::span<std::byte> memory) = 0;

  // Whether Upload and Download move the bytes themselves. Any number of threads may then call
  // them, and they give no fence. Otherwise they only queue work for a copy engine.
  virtual bool copies_with_cpu() const { return false; }

  // Under int8 and int4 these decode and encode on the device, so that the bus carries the small
  // form.
  virtual Result<FencePtr> Upload(std::span<const HostCopy> copies) = 0;
  virtual Result<FencePtr> Download(std::span<const HostCopy> copies) = 0;

  // Whether CopyFromPeer is worth trying. Any thread may ask.
  virtual bool ReachesPeers() const = 0;
  // `peer` came from the same OpenDevices call. The fence is reached, or fails, in bounded time.
  virtual Result<FencePtr> CopyFromPeer(Device& peer, std::span<const PeerCopy> copies) = 0;

  // A fence after the work queued on `stream` so far. Any thread may call it.
  virtual Result<FencePtr> Mark(Stream stream) = 0;
};

using Devices = std::vector<std::unique_ptr<Device>>;

}  // namespace reckv
