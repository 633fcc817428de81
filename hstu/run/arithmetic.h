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
  // Whether an earlier release's int16, which was neither proven nor wholly balanced, gave sound K
  // and V for this model.
  bool former_blocks_sound;
  // Whether its int16 inputs were scaled as they are now.
  bool former_int16_inputs_fit;
};

// The answer depends on the trunk, on `cpu_math`, and for kAuto on the processor's kind. The head,
// the tables and the rest of the last layer have a say only if int16 is far off with them.
//
// The weights must still have their linears. The proof runs on the CPU for any device, since every
// device has to know whether an earlier release's blocks are sound.
Result<Arithmetic> ChooseArithmetic(const Weights& weights, const Options& options, bool on_cpu);

}  // namespace reckv
