// Where each shape of model keeps its blocks within one folder of ssd_cache_dir.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "reckv/status.h"

namespace reckv::serving {

struct Shape {
  std::string name;      // Of its subfolder, and in metrics.
  std::string geometry;  // As SsdGeometry gives it.
};

struct ShapeFolder {
  std::filesystem::path path;
  uint64_t held_bytes = 0;
};

// Gives a folder for each shape: `root` itself if there is one shape, and otherwise a subfolder. It
// moves the blocks that a shape has stored to its folder, and removes those of any other shape to
// free their space. It changes nothing if a cache has one of the folders open.
Result<std::vector<ShapeFolder>> ArrangeShapeFolders(const std::filesystem::path& root,
                                                     std::span<const Shape> shapes);

}  // namespace reckv::serving
