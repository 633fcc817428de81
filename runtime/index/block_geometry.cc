#include "runtime/index/block_geometry.h"

#include <array>
#include <string>
#include <utility>

#include "base/config/folders.h"
#include "base/status.h"
#include "base/units.h"

namespace reckv {

Result<uint32_t> SlotsIn(const char* name, double gib, uint64_t slot_bytes, uint64_t at_least) {
  const uint64_t slots = FromGiB(gib) / slot_bytes;
  if (slots < at_least) {
    return InvalidArgument("%s is %g, too small for one block; give at least %.3g", name, gib,
                           1.01 * ToGiB(slot_bytes));
  }
  if (slots > kMaxSlots) {
    return InvalidArgument("%s is %g, which is over %d blocks; lower it or raise page_size", name,
                           gib, kMaxSlots);
  }
  return static_cast<uint32_t>(slots);
}

Result<uint32_t> PagesFor(const Options& options, const PoolShape& shape) {
  return SlotsIn("gpu_cache_gb", options.gpu_cache_gb,
                 shape.page_layer_bytes() * shape.layout.num_layers, 1);
}

Result<uint32_t> SlotsPerFolder(const Options& options, const Geometry& geometry) {
  RECKV_ASSIGN_OR_RETURN(const std::string folders, ExpandFolders(options.ssd_cache_dir));
  return SlotsIn("ssd_cache_gb", options.ssd_cache_gb,
                 geometry.image.image_bytes() * SplitFolders(folders).size(), 1);
}

PoolShape ShapeWithPages(const Options& options, const KvLayout& layout, int32_t pages) {
  const OffloadCodec wanted = options.offload_codec;
  // Inputs arrive in the page whose K and V they will become, so they must fit there.
  const int64_t kv_width = int64_t{2} * layout.num_heads * layout.head_dim;
  const bool inputs_fit = StoresInputs(wanted) && layout.num_layers > 1 &&
                          layout.inputs.width < kv_width &&
                          InputRowBytes(wanted, layout) <= kv_width * ElementBytes(layout.dtype);
  return {layout, options.page_size, pages, inputs_fit ? wanted : RoundingOf(wanted)};
}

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
  if (StoresInputs(options.offload_codec) &&
      (layout.inputs.width <= 0 || layout.inputs.type > LayerInputs::Type::kInt16)) {
    return InvalidArgument(
        "offload_codec is %s, which needs a model that can restore K and V from layer inputs, and "
        "this KV layout describes none; use none, int8 or int4",
        NameOf(options.offload_codec));
  }
  PoolShape shape = ShapeWithPages(options, layout, /*pages=*/0);
  if (layout.model_version.empty()) shape.layout.model_version = options.model_version;
  if (shape.layout.model_version.empty()) {
    return InvalidArgument(
        "model_version is empty in both the options and the KV layout; name the weights in one of "
        "them, so that blocks of other weights cannot match");
  }
  return shape;
}

// The label is stored in SSD folders and hashed into keys: its spelling must never change.
Geometry GeometryOf(const PoolShape& shape) {
  constexpr std::array kInputTypeNames = {"", " input_type=fp32", " input_type=int16"};
  const KvLayout& layout = shape.layout;
  std::string label =
      Formatted("heads=%d head_dim=%d dtype=%s page_size=%d offload_codec=%s", layout.num_heads,
                layout.head_dim, NameOf(layout.dtype), shape.page_size, NameOf(shape.codec));
  if (shape.stores_inputs()) absl::StrAppendFormat(&label, " input_width=%d", layout.inputs.width);
  if (shape.codec == OffloadCodec::kInputs)
    label += kInputTypeNames[static_cast<size_t>(layout.inputs.type)];
  return {ImageLayout(shape.stored_layers(), shape.host_layer_bytes(),
                      static_cast<uint32_t>(shape.codec)),
          std::move(label)};
}

}  // namespace reckv
