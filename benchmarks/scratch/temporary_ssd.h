#pragma once

#include <vector>

#include "cli/temporary_folder.h"
#include "reckv/options.h"

namespace reckv::bench {

// Makes temporary folders for an SSD tier of options.ssd_cache_gb, and names them in
// options.ssd_cache_dir. They go inside the folders that it named, or else on a real disk.
Result<std::vector<cli::TemporaryFolder>> MakeTemporarySsd(Options& options);

}  // namespace reckv::bench
