// What this processor is good at.
#pragma once

#include "reckv/options.h"
#include "reckv/types.h"

namespace reckv::cpu {

// Whether one AVX-512 instruction multiplies pairs of int16 and adds them to a sum.
bool HasVnni();

// Whether integer additions have pipes of their own, beside those of that instruction.
bool TradingIsFaster();

// `wanted`, with kAuto resolved from the model's type and the processor's kind alone.
// ChooseArithmetic has the last word.
CpuMath ChooseMath(CpuMath wanted, DType dtype);

}  // namespace reckv::cpu
