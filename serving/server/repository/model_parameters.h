#pragma once

#include <vector>

#include "reckv/hstu.h"
#include "serving/server/protocol.h"

namespace reckv::serving {

// Gives the `parameters` of a model's config: what a client needs to make requests for it, and the
// options that decide what hits. flexkv_bench --url reads them.
std::vector<Parameter> DescribeParameters(const Model& model, const Options& options);

}  // namespace reckv::serving
