#pragma once

#include <algorithm>
#include <vector>

#include "base/status.h"
#include "python/src/gpu.h"

namespace reckv::python {

// The CUDA streams that use one step's memory. The cache is told only of the first, the step's own;
// the others are those that took its tensors through DLPack. On the CPU device this does nothing.
// The GIL guards it.
class Streams {
 public:
  Streams(int device, Stream own) : device_(device), own_(own) {}

  int device() const { return device_; }
  bool on_gpu() const { return device_ >= 0; }
  Stream own() const { return own_; }

  // From now on `stream` sees all that the step's own stream has been given.
  Status Join(Stream stream) {
    if (!on_gpu() || stream == own_) return {};
    RECKV_RETURN_IF_ERROR(gpu::Order(device_, own_, stream));
    if (std::ranges::find(others_, stream) == others_.end()) others_.push_back(stream);
    return {};
  }

  // The step's own stream waits for the others, so that a fence on it covers them all.
  Status Gather() const {
    for (const Stream other : others_) RECKV_RETURN_IF_ERROR(gpu::Order(device_, other, own_));
    return {};
  }

  // The others wait for the step's own stream, and so for the loads that it waits for.
  Status Spread() const {
    for (const Stream other : others_) RECKV_RETURN_IF_ERROR(gpu::Order(device_, own_, other));
    return {};
  }

 private:
  int device_;
  Stream own_;
  std::vector<Stream> others_;
};

}  // namespace reckv::python
