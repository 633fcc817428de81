// `reckv inspect OLD NEW`.
#pragma once

#include <string>

#include "reckv/options.h"
#include "reckv/status.h"

namespace reckv::tools {

// Prints which of the blocks of the model in `old_folder` the one in `new_folder` would keep.
Status InspectRelease(const std::string& old_folder, const std::string& new_folder,
                      const Options& options);

}  // namespace reckv::tools
