// Where each shape of model keeps its blocks within one folder of ssd_cache_dir.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "reckv/kv_cache.h"

namespace reckv::serving {

struct Shape {
  KvLayout layout;       // Of any model that has it.
  std::string name;      // Of its subfolder, and in metrics.
  std::string geometry;  // As SsdGeometry gives it.
};

struct ShapeFolder {
  std::filesystem::path path;
  uint64_t held_bytes = 0;
};

// Gives a folder for each shape: `root` itself if there is one shape, and otherwise a subfolder. It
// moves the blocks that a shape has stored to its folder, and removes those of any other shape to
// free their space. It changes nothing if a cache has one of the folders open, if the disk has no
// room for `budget_bytes`, or if there are blocks to remove and `may_remove` fails.
Result<std::vector<ShapeFolder>> ArrangeShapeFolders(const std::filesystem::path& root,
                                                     uint64_t budget_bytes,
                                                     std::span<const Shape> shapes,
                                                     absl::FunctionRef<Status()> may_remove);

}  // namespace reckv::serving
