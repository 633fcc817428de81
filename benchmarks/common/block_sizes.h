// How large a model's blocks are in each tier.
#pragma once

#include <cstdint>

#include "hstu/weights/model_config.h"
#include "reckv/kv_cache.h"

namespace reckv::bench {

// The model's layout on the device that `options` name, without its versions.
KvLayout LayoutFor(const ModelConfig& config, const Options& options);

uint64_t BlockBytes(const ModelConfig& config, const Options& options, Tier tier);

// A tier's size that holds so many blocks, and at least one. Rounded up, so that it can be typed.
double GiBFor(const ModelConfig& config, const Options& options, Tier tier, uint64_t blocks);

}  // namespace reckv::bench
