// A model's weights on one GPU, in the forms that its kernels read.
#pragma once

#include <memory>
#include <vector>

#include "device/cuda/api.h"
#include "hstu/backend/cuda/attention/attention.h"
#include "hstu/backend/cuda/cuda_backend.h"
#include "hstu/weights/weights.h"

namespace reckv::cuda {

// Unchanged after Load, so any number of passes may read it. The two large linears of a layer are
// in the model's dtype; everything small is float, with ones or zeros for what the model lacks.
struct DeviceModel {
  struct Table {
    Tensor host;
    const std::byte* device = nullptr;  // Null if the table stays on the host.
  };
  struct Layer {
    NormWeights input_norm;
    const std::byte* uvqk;   // [4W][E], in the order of Part.
    const float* uvqk_bias;  // Likewise.
    NormWeights output_norm;
    const std::byte* proj;  // [E][W, or 3W]
    const float* proj_bias = nullptr;
    Scoring scoring = {};
  };

  static Result<DeviceModel> Load(const Weights& weights, int ordinal,
                                  const BackendOptions& options);

  GpuTraits gpu;
  ModelConfig config;
  Dimensions dims;
  AttentionKernel attention = {};
  int attention_blocks = 0;  // As many as the GPU runs at once.

  std::vector<Table> tables;
  std::shared_ptr<WeightsFile> file;  // As in Weights.
  const float* positions = nullptr;
  const float* ages = nullptr;
  std::vector<Layer> layers;
  std::vector<HeadLayer> head;
  bool small_head = false;  // It runs in one launch.

  std::vector<DeviceMemory> memory;
};

}  // namespace reckv::cuda
