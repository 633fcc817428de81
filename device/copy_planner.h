// Turns the layers of an Upload or a Download into few copies for a copy engine. The pool is
// ordered by layer and the host tier by block, so hardly any two layers are neighbours on both
// sides. But one layer of neighbouring blocks, and all layers of one block, are evenly spaced on
// both.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "base/units.h"
#include "device/pool_shape.h"

namespace reckv {

// Rows of `row_bytes`, which start a pitch apart on each side.
struct StridedCopy {
  size_t device_offset;  // From the start of the pool, or of the stage if there is one.
  std::byte* host;
  size_t row_bytes;
  size_t rows = 1;
  size_t device_pitch = 0;
  size_t host_pitch = 0;
};

class CopyPlanner {
 public:
  // Under int8 and int4, layers cross the bus encoded, through a stage in the device's memory.
  static constexpr size_t kMaxStagedLayers = 128;

  // Copies that may run in any order. With a stage, `layers[i]` lies in its i-th place.
  struct Batch {
    std::vector<HostCopy> layers;
    std::vector<StridedCopy> copies;
  };

  // The default is the limit of NVIDIA's GPUs. A large pool's layers are farther apart than that.
  explicit CopyPlanner(const PoolShape& shape, size_t max_pitch = INT32_MAX)
      : shape_(shape), max_pitch_(max_pitch) {}

  size_t stage_stride_bytes() const { return RoundUp<size_t>(shape_.host_layer_bytes(), 64); }
  size_t stage_layers() const {
    return std::clamp<size_t>(16 * kMiB / stage_stride_bytes(), 1, kMaxStagedLayers);
  }

  // The batches must run in order. No copy spans two pinned ranges, which start at the ascending
  // addresses of `pinned`.
  std::vector<Batch> Plan(bool up, std::span<const HostCopy> layers,
                          std::span<const std::byte* const> pinned) const {
    std::vector<HostCopy> order(layers.begin(), layers.end());
    std::ranges::sort(order, {}, [](const HostCopy& one) { return std::tie(one.layer, one.host); });
    std::vector<Batch> by_layer = InOrder(up, order, pinned);
    if (order.empty() || order.front().layer == order.back().layer) return by_layer;
    std::ranges::sort(order, {}, &HostCopy::host);
    std::vector<Batch> by_block = InOrder(up, order, pinned);
    return std::move(CountCopies(by_block) < CountCopies(by_layer) ? by_block : by_layer);
  }

  static size_t CountCopies(std::span<const Batch> batches) {
    size_t copies = 0;
    for (const Batch& batch : batches) copies += batch.copies.size();
    return copies;
  }

 private:
  // Any two rows are evenly spaced, but a strided copy costs the driver more than a plain one.
  static constexpr size_t kMinStridedRows = 3;

  std::vector<Batch> InOrder(bool up, std::span<const HostCopy> layers,
                             std::span<const std::byte* const> pinned) const {
    std::vector<Batch> batches;
    std::vector<StridedCopy> rows;
    while (!layers.empty()) {
      const auto some = layers.first(shape_.encodes_kv() ? std::min(layers.size(), stage_layers())
                                                         : layers.size());
      layers = layers.subspan(some.size());
      rows.clear();
      for (const HostCopy& layer : some) {
        const size_t offset = shape_.encodes_kv() ? rows.size() * stage_stride_bytes()
                              : up                ? shape_.UploadOffset(layer)
                                                  : shape_.DownloadOffset(layer);
        rows.push_back({offset, layer.host, shape_.host_layer_bytes()});
      }
      Batch& batch = batches.emplace_back(Batch{{some.begin(), some.end()}, {}});
      for (std::span<const StridedCopy> rest = rows; !rest.empty();)
        batch.copies.push_back(TakeRun(rest, pinned));
    }
    return batches;
  }

  // Takes as many of the first `rows` as one copy can move.
  StridedCopy TakeRun(std::span<const StridedCopy>& rows,
                      std::span<const std::byte* const> pinned) const {
    // A row that lies before the one above it gets a pitch beyond any limit.
    const auto pitches_before = [&](size_t row) {
      return std::pair<size_t, size_t>(rows[row].device_offset - rows[row - 1].device_offset,
                                       rows[row].host - rows[row - 1].host);
    };
    StridedCopy run = rows.front();
    if (rows.size() > 1) std::tie(run.device_pitch, run.host_pitch) = pitches_before(1);
    const auto [least, most] = std::minmax(run.device_pitch, run.host_pitch);
    const auto next_range = std::ranges::upper_bound(pinned, run.host);
    size_t count = 1;
    while (least >= run.row_bytes && most <= max_pitch_ && count < rows.size() &&
           pitches_before(count) == pitches_before(1) &&
           (next_range == pinned.end() || rows[count].host < *next_range)) {
      ++count;
    }
    if (most == run.row_bytes) {
      run.row_bytes *= count;
    } else {
      run.rows = count = count >= kMinStridedRows ? count : 1;
    }
    rows = rows.subspan(count);
    return run;
  }

  PoolShape shape_;
  size_t max_pitch_;
};

}  // namespace reckv
