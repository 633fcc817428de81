#pragma once

#include <string>

#include "hstu/weights.h"

namespace reckv {

// Names everything that can change a logit: not max_seq_len, action_values, names or paths. It
// reads every tensor. Stored blocks are keyed by it, so a change in how it is computed empties
// every SSD tier.
std::string HashModel(const Weights& weights);

}  // namespace reckv
