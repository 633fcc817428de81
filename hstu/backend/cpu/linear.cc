#include "hstu/backend/cpu/linear.h"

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

// `row` has room for a row of weights, as floats.
void PackPairs(const Kernels& kernels, const LinearSource& source, int64_t first_output, float* row,
               std::byte* panel, float* units) {
  const Tensor& weight = source.layer.weight;
  const auto inputs = static_cast<int>(weight.columns);
  const int64_t columns = std::min<int64_t>(kernels.panel_columns, weight.rows - first_output);
  for (int column = 0; column < columns; ++column) {
    std::fill_n(row, inputs, 0.0F);
    kernels.add_scaled(weight.dtype, weight.row(first_output + column), 1, inputs, row);
    for (size_t k = 0; k < source.input_factors.size(); ++k) row[k] *= source.input_factors[k];
    units[first_output + column] = kernels.quantize(row, inputs, row);
    for (int64_t k = 0; k < DivCeil(inputs, 2); ++k) {
      std::memcpy(panel + (k * kernels.panel_columns + column) * sizeof(float), row + k,
                  sizeof(float));
    }
  }
}

// Of one row of a layer's input, or with `dtype` of its weights.
size_t OperandBytes(const Kernels& kernels, int64_t inputs, DType dtype = DType::kFp32) {
  return kernels.math == CpuMath::kInt16
             ? RoundUp<size_t>(inputs, 2 * kMaxStepLines) * sizeof(int16_t)
             : inputs * ElementBytes(dtype);
}

}  // namespace

Result<PackedLinears> PackLinears(const Kernels& kernels, ThreadPool& pool,
                                  std::span<const LinearSource> sources) {
  const int columns = kernels.panel_columns;
  const auto padded_outputs = [&](const Affine& layer) {
    return RoundUp<size_t>(layer.weight.rows, columns);
  };
  const auto panel_bytes = [&](const Affine& layer) {
    return columns * OperandBytes(kernels, layer.weight.columns, layer.weight.dtype);
  };
  const auto weight_bytes = [&](const Affine& layer) {
    return RoundUp(padded_outputs(layer) / columns * panel_bytes(layer), kCacheLineBytes);
  };
  size_t all_weight_bytes = 0;
  size_t all_outputs = 0;
  size_t row_floats = 0;
  for (const auto& [layer, factors] : sources) {
    all_weight_bytes += weight_bytes(layer);
    all_outputs += padded_outputs(layer);
    row_floats = std::max(row_floats, Matrix::StrideFor(layer.weight.columns));
  }
  std::vector<float> rows(row_floats * pool.threads());

  PackedLinears packed;
  RECKV_ASSIGN_OR_RETURN(packed.memory,
                         Arena::Map(all_weight_bytes + 2 * all_outputs * sizeof(float)));
  std::byte* panels = packed.memory.data();
  std::byte* const panels_end = panels + all_weight_bytes;
  auto* bias = reinterpret_cast<float*>(panels_end);
  for (const LinearSource& source : sources) {
    const Affine& layer = source.layer;
    const Tensor& weight = layer.weight;
    const auto pack = weight.dtype == DType::kFp32 ? PackPanel<uint32_t> : PackPanel<uint16_t>;
    float* const units = bias + padded_outputs(layer);
    const auto panel_count = DivCeil<int64_t>(weight.rows, columns);
    PanelSurvey* const surveys =
        kernels.surveyor != nullptr ? packed.surveys.emplace_back(panel_count).data() : nullptr;
    constexpr double kCostPerElement = 32;
    pool.For(panel_count, kCostPerElement * weight.rows * weight.columns,
             [&](int64_t index, int thread_index) {
               std::byte* const panel = panels + index * panel_bytes(layer);
               if (kernels.math == CpuMath::kFp32)
                 return pack(weight, index * columns, columns, panel);
               PackPairs(kernels, source, index * columns, &rows[thread_index * row_floats], panel,
                         units);
               if (surveys == nullptr) return;
               surveys[index] = kernels.surveyor->panel(reinterpret_cast<const float*>(panel),
                                                        static_cast<int>(weight.columns));
             });
    std::ranges::copy(layer.bias.Floats(), bias);
    packed.linears.push_back({.panels = panels,
                              .panel_bytes = panel_bytes(layer),
                              .bias = bias,
                              .units = units,
                              .surveys = surveys,
                              .prefetch_end = panels_end,
                              .dtype = weight.dtype,
                              .inputs = static_cast<int>(weight.columns),
                              .outputs = static_cast<int>(weight.rows)});
    panels += weight_bytes(layer);
    bias = units + padded_outputs(layer);
  }
  return packed;
}

void QuantizeRow(const Kernels& kernels, const LinearInput& input, int row, int size) {
  if (kernels.math != CpuMath::kInt16) return;
  input.units[row] = kernels.quantize(input.rows.row(row), size, input.rows.row(row));
  input.Survey(kernels.surveyor, row, size);
}

void RunLinears(const Kernels& kernels, ThreadPool& pool, std::span<const LinearJob> jobs,
                int first_row, int rows) {
  const PackedLinear& shape = *jobs.front().weights;
  const int most_rows = std::clamp<int>(kRowBlockBytes / OperandBytes(kernels, shape.inputs),
                                        kMinBlockRows, kMaxBlockRows);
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
