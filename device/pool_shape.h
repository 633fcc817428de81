// Where pages and stored inputs lie in a device's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/units.h"
#include "device/codec.h"
#include "reckv/options.h"
#include "reckv/types.h"

namespace reckv {

// One stored layer of one block, and its place in memory given to Device::PinHost. Under an inputs
// codec `layer` counts from the model's second, and a download's `page` is a slot of inputs.
struct HostCopy {
  int32_t page;
  int32_t layer;
  std::byte* host;
};

struct PoolShape {
  // Write-backs may hold one slot of inputs in so many.
  static constexpr uint32_t kInputSlotsPerWriteBack = 5;

  KvLayout layout;
  int32_t page_size = 0;
  int32_t pages = 0;
  OffloadCodec codec = OffloadCodec::kNone;

  // K and V of one page in one layer.
  size_t page_layer_bytes() const {
    return size_t{2} * page_size * layout.num_heads * layout.head_dim * ElementBytes(layout.dtype);
  }
  size_t layer_stride_bytes() const { return page_layer_bytes() * pages; }
  size_t pool_bytes() const { return layer_stride_bytes() * layout.num_layers; }

  bool stores_inputs() const { return StoresInputs(codec); }
  // Whether the device converts K and V on their way, which it does not for inputs.
  bool encodes_kv() const { return codec != OffloadCodec::kNone && !stores_inputs(); }
  EncodedLayer encoded() const {
    return {codec, size_t{2} * page_size * layout.num_heads, layout.head_dim};
  }

  // A block below the gpu tier. Layer 0's inputs follow from the tokens.
  int first_stored_layer() const { return stores_inputs() ? 1 : 0; }
  int stored_layers() const { return layout.num_layers - first_stored_layer(); }
  size_t host_layer_bytes() const {
    if (stores_inputs()) return page_size * InputRowBytes(codec, layout);
    return encodes_kv() ? encoded().bytes() : page_layer_bytes();
  }

  // Computed blocks' inputs wait in these for their write-back. A small pool has one for each page
  // besides what write-backs hold, and a large one enough for the steps in flight.
  int32_t input_slots() const {
    if (!stores_inputs()) return 0;
    const int64_t for_all = pages + DivCeil<int64_t>(pages, kInputSlotsPerWriteBack - 1);
    const auto in_flight = static_cast<int64_t>(512 * kMiB / host_layer_bytes() / stored_layers());
    return static_cast<int32_t>(std::min(for_all, std::max<int64_t>({in_flight, pages / 16, 2})));
  }
  // What a device allocates: the pool, and then those slots.
  size_t device_bytes() const {
    return InputsOffset() + host_layer_bytes() * stored_layers() * input_slots();
  }
  PagePool PoolAt(std::byte* data, int cuda_device = -1) const {
    return {data, layer_stride_bytes(), pages, page_size, cuda_device};
  }
  PagePool InputPoolAfter(const PagePool& pool) const {
    return {pool.data + InputsOffset(), host_layer_bytes() * input_slots(), input_slots(),
            page_size, pool.cuda_device};
  }

  std::byte* PageLayer(const PagePool& pool, int32_t page, int32_t layer) const {
    return pool.layer(layer) + page * page_layer_bytes();
  }
  // The device's side of a copy, from the start of the pool.
  size_t UploadOffset(const HostCopy& copy) const {
    return (first_stored_layer() + copy.layer) * layer_stride_bytes() +
           copy.page * page_layer_bytes();
  }
  size_t DownloadOffset(const HostCopy& copy) const {
    if (!stores_inputs()) return UploadOffset(copy);
    return InputsOffset() +
           (size_t{1} * copy.layer * input_slots() + copy.page) * host_layer_bytes();
  }
  std::byte* UploadTarget(const PagePool& pool, const HostCopy& copy) const {
    return pool.data + UploadOffset(copy);
  }
  std::byte* DownloadSource(const PagePool& pool, const HostCopy& copy) const {
    return pool.data + DownloadOffset(copy);
  }

 private:
  size_t InputsOffset() const {
    return stores_inputs() ? RoundUp<size_t>(pool_bytes(), 256) : pool_bytes();
  }
};

}  // namespace reckv
