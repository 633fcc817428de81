#pragma once

#include <filesystem>

#include "base/units.h"
#include "hstu/weights/weights.h"
#include "reckv/status.h"

namespace reckv {

// Reads a model folder and checks its two files against each other. The tensors are copied to
// memory, except item and action tables over `max_copied_table_bytes`. A context table, of which a
// request reads one row, is copied up to a 64th of that.
//
// It refuses a file that is not yet whole, and a copied tensor that is not finite. The other tables
// are checked for that whenever they are read.
Result<Weights> LoadWeights(const std::filesystem::path& folder,
                            size_t max_copied_table_bytes = 64 * kMiB);

}  // namespace reckv
