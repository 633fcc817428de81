#pragma once

#include <string_view>

#include "hstu/weights/weights.h"
#include "reckv/status.h"

namespace reckv {

// The most tokens in a request. Row and position arithmetic stays well inside 32 bits.
inline constexpr int kMaxSeqLen = 1 << 28;

// Reads and checks the text of a config.json.
Result<ModelConfig> ParseModelConfig(std::string_view text);

}  // namespace reckv
