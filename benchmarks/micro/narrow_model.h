// The default model, or a narrower one that serves enough requests on a CPU for a p99.
#pragma once

#include "base/units.h"
#include "hstu/weights/random_weights.h"

namespace reckv::micro {

inline constexpr int kUserEvents = 1024;

// With a `hidden_size` of 1,024 it is the default model. Others have 4 layers and heads of 64.
inline ModelConfig ConfigOfWidth(int hidden_size) {
  ModelConfig config = DefaultModelConfig();
  if (hidden_size == config.hidden_size) return config;
  config.hidden_size = hidden_size;
  config.num_layers = 4;
  config.head_dim = 64;
  config.num_heads = hidden_size / config.head_dim;
  return config;
}

// The K and V of a user who has kUserEvents.
inline double UserMiB(int hidden_size) {
  const ModelConfig config = ConfigOfWidth(hidden_size);
  return 2.0 * kUserEvents * config.num_layers * 2 * config.attention_width() * 2 / kMiB;
}

}  // namespace reckv::micro
