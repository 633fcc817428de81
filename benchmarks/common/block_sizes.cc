#include "benchmarks/common/block_sizes.h"

#include <algorithm>
#include <cmath>

#include "base/units.h"
#include "hstu/backend/backend_choice.h"
#include "runtime/index/block_geometry.h"

namespace reckv::bench {

// Model::kv_layout would first hash the weights, which is long work for large tables.
KvLayout LayoutFor(const ModelConfig& config, const Options& options) {
  const auto auto_is_cpu = [] {
    static const Result<DeviceChoice> choice = ChooseDevice("auto");
    return !choice.ok() || choice->is_cpu();
  };
  const bool on_cpu = StoresInputs(options.offload_codec) &&
                      (options.device == "cpu" || (options.device == "auto" && auto_is_cpu()));
  return LayoutOf(config, on_cpu, options.cpu_math);
}

uint64_t BlockBytes(const ModelConfig& config, const Options& options, Tier tier) {
  const PoolShape page = ShapeWithPages(options, LayoutFor(config, options), /*pages=*/1);
  return tier == Tier::kGpu ? page.pool_bytes() : GeometryOf(page).image.image_bytes();
}

double GiBFor(const ModelConfig& config, const Options& options, Tier tier, uint64_t blocks) {
  // Folders share the SSD tier equally, each in whole blocks.
  const uint64_t shares =
      tier == Tier::kSsd ? 1 + std::ranges::count(options.ssd_cache_dir, ';') : 1;
  const double gib =
      RoundUp(std::max<uint64_t>(blocks, 1), shares) * ToGiB(BlockBytes(config, options, tier));
  const double scale = std::pow(10, std::max(0.0, 3 - std::floor(std::log10(gib))));
  return std::ceil(gib * scale) / scale;
}

}  // namespace reckv::bench
