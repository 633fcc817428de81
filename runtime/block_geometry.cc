#include "runtime/block_geometry.h"

#include <array>

#include "base/status.h"
#include "base/units.h"

namespace reckv {

Result<PoolShape> ShapeOf(const Options& options, const KvLayout& layout) {
  if (layout.num_layers <= 0 || layout.num_layers > int{kMaxLayers} || layout.num_heads <= 0 ||
      layout.head_dim <= 0 || layout.dtype > DType::kFp32) {
    return InvalidArgument(
        "the KV layout has %d layers, %d heads, head_dim %d and dtype %d; give positive sizes, at "
        "most %d layers, and one of the DType values",
        layout.num_layers, layout.num_heads, layout.head_dim, static_cast<int>(layout.dtype),
        kMaxLayers);
  }
  const double block_gib = 2.0 * options.page_size * layout.num_layers * layout.num_heads *
                           layout.head_dim * ElementBytes(layout.dtype) / kGiB;
  if (constexpr double kLimitGiB = ToGiB(kMaxImageBytes) / 4; block_gib > kLimitGiB) {
    return InvalidArgument(
        "page_size is %d, which makes a block of %.2f GiB, above the limit of %.2f; lower it",
        options.page_size, block_gib, kLimitGiB);
  }
  PoolShape shape = {
      .layout = layout, .page_size = options.page_size, .codec = options.offload_codec};
  if (!options.model_version.empty()) shape.layout.model_version = options.model_version;
  if (shape.layout.model_version.empty()) {
    return InvalidArgument(
        "model_version is empty in both the options and the KV layout; name the weights in one of "
        "them, so that blocks of other weights cannot match");
  }
  return shape;
}

// The label is stored in SSD folders and hashed into keys: its spelling must never change.
Geometry GeometryOf(const PoolShape& shape) {
  constexpr std::array kDTypeNames = {"bf16", "fp16", "fp32"};
  constexpr std::array kCodecNames = {"none", "int8", "int4"};
  const KvLayout& layout = shape.layout;
  return {.image = ImageLayout(layout.num_layers, shape.host_layer_bytes(),
                               static_cast<uint32_t>(shape.codec)),
          .label = absl::StrFormat("heads=%d head_dim=%d dtype=%s page_size=%d offload_codec=%s",
                                   layout.num_heads, layout.head_dim,
                                   kDTypeNames[static_cast<size_t>(layout.dtype)], shape.page_size,
                                   kCodecNames[static_cast<size_t>(shape.codec)])};
}

}  // namespace reckv
