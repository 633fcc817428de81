// A named model's tensors, which extend those of NVIDIA's HSTU client. docs/serve.md lists them.
#pragma once

#include <string>

#include "serving/server/call.h"

namespace reckv::serving {

ModelInfo DescribeTensors(std::string name, std::string version, const ModelDescription& model);

// A step of a call whose request has passed CheckTensorNames, and has only the model's own
// parameters left.
Status RankTensors(const ModelLease& served, Call& call);

}  // namespace reckv::serving
