#pragma once

#include "device/device.h"

namespace reckv {

// One device, whose pool is in host memory for the CPU kernels. Copies run on the calling thread.
Result<Devices> OpenCpuDevice(const PoolShape& shape);

}  // namespace reckv
