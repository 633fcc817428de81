#pragma once

#include <memory>
#include <vector>

#include "device/device_choice.h"
#include "hstu/backend/backend.h"
#include "hstu/weights/weights.h"
#include "reckv/options.h"

namespace reckv {

// Options::threads, where 0 is every usable core.
int CpuThreads(const Options& options);
// Options::max_batch_tokens, where 0 is chosen by the device.
int BatchTokens(const Options& options, bool on_cpu);

// The model's layout on that kind of device, without its versions. It takes kAuto to pass its
// proof.
KvLayout LayoutOf(const ModelConfig& config, bool on_cpu, CpuMath cpu_math);

// One backend for each GPU of `choice`, in its order, or the one CPU backend. `weights` must
// outlive them. `cpu_math` is what ChooseArithmetic gave.
Result<Backends> OpenBackends(const DeviceChoice& choice, const Weights& weights,
                              const Options& options, CpuMath cpu_math);

}  // namespace reckv
