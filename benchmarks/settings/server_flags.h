// The flags that send a workload to a running server.
#pragma once

#include "benchmarks/settings/settings.h"

namespace reckv::bench {

// The flags refer to `settings`.
void AddServerFlags(cli::Command& command, ServerSettings& settings);

// Call it once the options are resolved. It refuses the flags that make no sense with --url or
// without, and takes the version to call from --model-version.
Status SettleServerFlags(const cli::Command& command, Settings& settings);

}  // namespace reckv::bench
