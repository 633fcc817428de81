#pragma once

#include <memory>
#include <vector>

#include "hstu/backend.h"
#include "hstu/weights.h"
#include "reckv/options.h"
#include "runtime/device_choice.h"

namespace reckv {

// One backend for each GPU of `choice`, in its order, or the one CPU backend. `weights` must
// outlive them.
Result<std::vector<std::unique_ptr<Backend>>> OpenBackends(const DeviceChoice& choice,
                                                           const Weights& weights,
                                                           const Options& options);

}  // namespace reckv
