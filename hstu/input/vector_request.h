// Prepares a Stack's requests, which bring a vector for each token.
#pragma once

#include <span>
#include <vector>

#include "device/device_choice.h"
#include "hstu/backend/backend.h"
#include "hstu/input/prepared_request.h"
#include "hstu/weights/model_config.h"
#include "reckv/stack.h"

namespace reckv {

// Checks the requests, and waits for the work on `stream` if any has its vectors on the GPU. If
// they are `for_cache` it also hashes them, with one launch of `backend` for all that are on the
// GPU.
Result<std::vector<PreparedRequest>> PrepareVectors(const ModelConfig& config,
                                                    const DeviceChoice& devices, Backend& backend,
                                                    std::span<const StackRequest> batch,
                                                    bool for_cache, Stream stream);

// Takes a request that is known to be valid, for a run without a cache.
PreparedRequest TrustVectors(const ModelConfig& config, const StackRequest& given);

}  // namespace reckv
