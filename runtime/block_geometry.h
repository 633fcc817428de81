// The shape of a cache's blocks, from its options and the model's layout.
#pragma once

#include "reckv/kv_cache.h"
#include "runtime/device.h"
#include "storage/ssd_format.h"

namespace reckv {

// The shape of a pool with no pages yet. Refuses a layout that is not positive or is too large.
Result<PoolShape> ShapeOf(const Options& options, const KvLayout& layout);

// The same blocks as the lower tiers see them.
Geometry GeometryOf(const PoolShape& shape);

}  // namespace reckv
