// Evens out the channels of each product for int16, by powers of two that follow from the weights.
// A large channel would otherwise use up its row's range, and cost the others their precision.
#pragma once

#include <span>
#include <vector>

#include "hstu/backend/cpu/kernels.h"
#include "hstu/backend/cpu/thread_pool.h"
#include "hstu/weights/weights.h"

namespace reckv::cpu {

// Divides each channel of a norm's `scale` and `shift` by a power of two, and gives those factors,
// by which the columns of `weights` must be multiplied. The product is the same, exactly.
//
// Stored int16 inputs have been through this, so a change here needs a new name for their type.
std::vector<float> BalanceChannels(const Kernels& kernels, std::span<const Tensor> weights,
                                   std::span<float> scale, std::span<float> shift);

// The gains for what a layer computes after its input norm. Each list is empty unless its product
// has outliers. Nothing that is stored has been through them.
struct LayerBalance {
  std::vector<float> keys;
  std::vector<float> values;
  std::vector<float> projection;  // These multiply the projection's input.

  bool empty() const { return keys.empty() && values.empty() && projection.empty(); }
  ChannelGains attention() const {
    return {keys.empty() ? nullptr : keys.data(), values.empty() ? nullptr : values.data()};
  }
};

// `proj_factors` are those that BalanceChannels gave for the output norm, or none. They are updated
// to undo LayerBalance::projection too.
LayerBalance BalanceLayer(const Kernels& kernels, ThreadPool& pool, const ModelConfig& config,
                          const LayerWeights& layer, std::vector<float>& proj_factors);

}  // namespace reckv::cpu
