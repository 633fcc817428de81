// Turns the `device` option into hardware. The model and the cache both ask here, so they agree.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/device.h"
#include "reckv/status.h"

namespace reckv {

struct DeviceChoice {
  std::vector<int> cuda_ordinals;  // Empty for the CPU.

  static DeviceChoice FirstGpus(size_t count);

  bool is_cpu() const { return cuda_ordinals.empty(); }
  // "cpu", or "cuda:" and the ordinals.
  std::string name() const;
};

// Fails with kInvalidArgument if `option` asks for a GPU that cannot be used.
Result<DeviceChoice> ChooseDevice(std::string_view option);

// One device for each GPU chosen, or the one CPU device.
Result<Devices> OpenDevices(const DeviceChoice& choice, const PoolShape& shape);

}  // namespace reckv
