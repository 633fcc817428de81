// A named model's tensors, which extend those of NVIDIA's HSTU client. docs/serve.md lists them.
#pragma once

#include <string>

#include "serving/server/call.h"

namespace reckv::serving {

ModelInfo DescribeTensors(std::string name, std::string version, const ModelDescription& model);

// `request` has passed CheckTensorNames, and has only the model's own parameters left. Unless this
// fails, it ends the call, now or later.
Status RankTensors(const InferRequest& request, size_t max_users, ServedModel& served, Call& call);

}  // namespace reckv::serving
