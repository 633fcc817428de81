#pragma once

#include <string>
#include <string_view>

#include "hstu/weights/weights.h"

namespace reckv {

// Names everything that can change an output: not max_seq_len, action_values, names or paths. It
// reads the tables that are only in the file, unless a `version` stands for their rows. Stored
// blocks are keyed by it, so a change in how it is computed empties every SSD tier.
//
// If that read fails, the name is a random one, and Weights::CheckFile fails from then on.
std::string HashModel(const Weights& weights, std::string_view version);

}  // namespace reckv
