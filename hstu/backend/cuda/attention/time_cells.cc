#include "hstu/backend/cuda/attention/time_cells.h"

#include <algorithm>

namespace reckv::cuda {
namespace {

// Enough for 128 buckets that grow as squares. A row of cells then takes 62 KiB.
constexpr int kMaxCellBits = 7;

std::vector<TimeCell> MakeRow(std::span<const int64_t> bounds, const float* biases,
                              const TimeCells& table) {
  const auto seconds = [&](int32_t i) {
    return TimeCells::Clamped(std::max<int64_t>(bounds[i], 0));
  };
  std::vector<TimeCell> row(table.IndexOf(INT32_MAX) + 1);
  int32_t end = 0;
  for (int32_t index = 0; index < std::ssize(row); ++index) {
    const int32_t first = end;
    while (end < std::ssize(bounds) && table.IndexOf(seconds(end)) == index) ++end;
    const int32_t bound = end > first ? seconds(first) : 0;
    const bool crowded = end > first && bounds[end - 1] > bound;
    row[index] = crowded ? TimeCell{.bound = first, .crowd = end - first}
                         : TimeCell{.bound = bound, .before = biases[first], .after = biases[end]};
  }
  return row;
}

}  // namespace

std::vector<TimeCell> MakeTimeCells(std::span<const int64_t> bounds, std::span<const float> biases,
                                    TimeCells& table) {
  if (biases.empty()) return {};
  // Few cells stay in L1. The last may be crowded, since only strays are 68 years apart.
  for (table.bits = 0; table.bits < kMaxCellBits; ++table.bits) {
    const std::vector<TimeCell> row = MakeRow(bounds, biases.data(), table);
    if (std::all_of(row.begin(), row.end() - 1, [](TimeCell cell) { return cell.crowd == 0; }))
      break;
  }
  std::vector<TimeCell> cells;
  for (size_t first = 0; first < biases.size(); first += bounds.size() + 1) {
    const std::vector<TimeCell> row = MakeRow(bounds, &biases[first], table);
    table.head_stride = first > 0 ? static_cast<int32_t>(row.size()) : 0;
    cells.insert(cells.end(), row.begin(), row.end());
  }
  return cells;
}

}  // namespace reckv::cuda
