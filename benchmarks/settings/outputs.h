#pragma once

#include "benchmarks/settings/settings.h"

namespace reckv::bench {

// Refuses an output that cannot be written, or that would replace an input or another output.
Status CheckOutputs(const Settings& settings);

}  // namespace reckv::bench
