// A named model's tensors, which extend those of NVIDIA's HSTU client. docs/serve.md lists them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "hstu/weights/model_config.h"
#include "reckv/hstu.h"
#include "serving/server/protocol.h"

namespace reckv::serving {

ModelInfo DescribeTensors(std::string name, std::string version, const ModelConfig& config,
                          int outputs);

struct TensorBatch {
  std::vector<Request> requests;     // One for each user.
  std::vector<std::string> outputs;  // Those that were asked for, or the usual ones.
};

// `request` has passed CheckTensorNames, and has only the model's own parameters left.
Result<TensorBatch> DecodeTensors(const InferRequest& request, const ModelConfig& config,
                                  size_t max_users);

std::vector<Tensor> EncodeTensors(std::span<const std::string> outputs,
                                  std::span<const Answer> answers, int logits_per_candidate);

}  // namespace reckv::serving
