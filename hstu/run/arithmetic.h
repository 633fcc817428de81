// Proves int16 against fp32 on a model's own weights, and so settles the arithmetic that the model
// runs in and the blocks that it shares.
#pragma once

#include <cstdint>

#include "hstu/weights/weights.h"
#include "reckv/options.h"

namespace reckv {

struct Arithmetic {
  CpuMath cpu_math;  // Never kAuto.
  uint32_t version;  // For KvLayout::arithmetic_version.
};

// The answer depends on the weights, on `cpu_math`, and for kAuto on the processor's kind. The
// weights must still have their linears. The proof runs on the CPU for any device, since every
// device has to know whether blocks that int16 stored are sound.
Result<Arithmetic> ChooseArithmetic(const Weights& weights, const Options& options, bool on_cpu);

}  // namespace reckv
