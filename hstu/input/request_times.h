// Tells a request's times from the usual mistakes: another unit, and another order.
#pragma once

#include <optional>
#include <span>

#include "hstu/input/prepared_request.h"
#include "hstu/weights/model_config.h"

namespace reckv {

// Checks the times of so many events, and the request's own `time`, for a model that uses them. Any
// two times that have passed can be subtracted.
Status CheckTimes(size_t events, std::span<const int64_t> times, std::optional<int64_t> time);

// Gives `request` those times, if the model uses any.
void SetTimes(const ModelConfig& config, std::span<const int64_t> times,
              std::optional<int64_t> time, PreparedRequest& request);

}  // namespace reckv
