// The shape of a cache's blocks, from its options and the model's layout.
#pragma once

#include "device/device.h"
#include "reckv/options.h"
#include "reckv/status.h"
#include "reckv/types.h"
#include "storage/ssd/ssd_format.h"

namespace reckv {

// How many slots of `slot_bytes` the option `name` pays for, if that is from `at_least` to
// kMaxSlots.
Result<uint32_t> SlotsIn(const char* name, double gib, uint64_t slot_bytes, uint64_t at_least);
// How many pages of `shape` the gpu tier has.
Result<uint32_t> PagesFor(const Options& options, const PoolShape& shape);
// How many slots each folder of the SSD tier has, if that is on.
Result<uint32_t> SlotsPerFolder(const Options& options, const Geometry& geometry);

// The shape of a pool with no pages yet. Refuses a layout that is not positive or is too large.
Result<PoolShape> ShapeOf(const Options& options, const KvLayout& layout);

// A pool of `pages`, with nothing checked. Its codec is the option's, or that one's form for K and
// V if this model's inputs would be no smaller than those.
PoolShape ShapeWithPages(const Options& options, const KvLayout& layout, int32_t pages);

// The same blocks as the lower tiers see them.
Geometry GeometryOf(const PoolShape& shape);

}  // namespace reckv
