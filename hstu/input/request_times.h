// Tells a request's times from the usual mistakes: another unit, and another order.
#pragma once

#include "reckv/hstu.h"
#include "reckv/status.h"

namespace reckv {

// Checks `timestamps` and `time` for a model that uses them. Any two times of a request that has
// passed can be subtracted.
Status CheckTimes(const Request& request);

}  // namespace reckv
