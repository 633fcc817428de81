#include "hstu/cpu/linear.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"

namespace reckv::cpu {
namespace {

// The input rows of a task stay in L2 while one panel after another passes by.
constexpr int kRowBlockBytes = 384 * kKiB;
constexpr int kMinBlockRows = 24;
constexpr int kMaxBlockRows = 256;
// With fewer rows than this, a layer takes as long as reading its weights.
constexpr int kMemoryBoundRows = 8;

template <typename Element>
void PackPanel(const Tensor& weight, int64_t first_output, int panel_columns, std::byte* panel) {
  const int half = panel_columns / 2;
  const int64_t columns = std::min<int64_t>(panel_columns, weight.rows - first_output);
  for (int column = 0; column < columns; ++column) {
    const int place = weight.dtype == DType::kBf16 ? column % half * 2 + column / half : column;
    const std::byte* const source = weight.row(first_output + column);
    for (int64_t k = 0; k < weight.columns; ++k) {
      std::memcpy(panel + (k * panel_columns + place) * sizeof(Element),
                  source + k * sizeof(Element), sizeof(Element));
    }
  }
}

}  // namespace

Result<PackedLinears> PackLinears(const Kernels& kernels, ThreadPool& pool,
                                  std::span<const Affine> layers) {
  const int columns = kernels.panel_columns;
  const auto padded_outputs = [&](const Affine& layer) {
    return RoundUp<size_t>(layer.weight.rows, columns);
  };
  const auto weight_bytes = [&](const Affine& layer) {
    return RoundUp(padded_outputs(layer) * layer.weight.row_bytes(), kCacheLineBytes);
  };
  size_t all_weight_bytes = 0;
  size_t all_outputs = 0;
  for (const Affine& layer : layers) {
    all_weight_bytes += weight_bytes(layer);
    all_outputs += padded_outputs(layer);
  }

  PackedLinears packed;
  RECKV_ASSIGN_OR_RETURN(packed.memory, Arena::Map(all_weight_bytes + all_outputs * sizeof(float)));
  std::byte* panels = packed.memory.data();
  std::byte* const panels_end = panels + all_weight_bytes;
  auto* bias = reinterpret_cast<float*>(panels_end);
  for (const Affine& layer : layers) {
    const Tensor& weight = layer.weight;
    const auto pack = weight.dtype == DType::kFp32 ? PackPanel<uint32_t> : PackPanel<uint16_t>;
    constexpr double kCostPerElement = 32;
    pool.For(DivCeil<int64_t>(weight.rows, columns), kCostPerElement * weight.rows * weight.columns,
             [&](int64_t panel, int) {
               pack(weight, panel * columns, columns,
                    panels + panel * columns * weight.row_bytes());
             });
    for (int64_t i = 0; i < layer.bias.columns; ++i) bias[i] = layer.bias.at(0, i);
    packed.linears.push_back({.panels = panels,
                              .bias = bias,
                              .prefetch_end = panels_end,
                              .dtype = weight.dtype,
                              .inputs = static_cast<int>(weight.columns),
                              .outputs = static_cast<int>(weight.rows)});
    panels += weight_bytes(layer);
    bias += padded_outputs(layer);
  }
  return packed;
}

void RunLinears(const Kernels& kernels, ThreadPool& pool, std::span<const LinearJob> jobs,
                int first_row, int rows) {
  const PackedLinear& shape = *jobs.front().weights;
  const int most_rows =
      std::clamp<int>(kRowBlockBytes / sizeof(float) / shape.inputs, kMinBlockRows, kMaxBlockRows);
  const int64_t blocks = DivCeil(rows, most_rows);
  const int panels = DivCeil(shape.outputs, kernels.panel_columns);
  const int64_t block_tasks = std::ssize(jobs) * panels;
  const double cost =
      1.0 * std::max(rows, kMemoryBoundRows) * shape.inputs * shape.outputs * jobs.size();
  pool.For(blocks * block_tasks, cost, [&](int64_t task, int) {
    const int64_t block = task / block_tasks;
    const auto begin = static_cast<int>(rows * block / blocks);
    const auto end = static_cast<int>(rows * (block + 1) / blocks);
    kernels.linear(jobs[task % block_tasks / panels], static_cast<int>(task % panels),
                   first_row + begin, end - begin);
  });
}

}  // namespace reckv::cpu
