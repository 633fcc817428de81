// Calls to a named model, whose tensors are those that DescribeTensors lists.
#pragma once

#include "serving/server/call.h"

namespace reckv::serving {

// A step of a call that has only the model's own parameters left. It ranks, or it prefetches.
Status RunTensors(const Lineup& lineup, Call& call);

}  // namespace reckv::serving
