#include "hstu/backend/cuda/attention/check.h"

#include <cmath>
#include <random>
#include <span>

#include "base/float16.h"
#include "base/units.h"
#include "device/cuda/api.h"
#include "hstu/backend/cuda/attention/schedule.h"
#include "hstu/backend/cuda/attention/time_cells.h"

namespace reckv::cuda {
namespace {

constexpr std::byte kNan{0xFF};  // In every dtype.

}  // namespace

AttentionCase::AttentionCase(const Dimensions& dimensions, int tokens_in_page, int history_tokens,
                             int new_tokens, int candidates)
    : dims(dimensions),
      page_size(tokens_in_page),
      rows(new_tokens + candidates),
      runs{{0, new_tokens, history_tokens - new_tokens, 0, false},
           {new_tokens, candidates, history_tokens, 0, true}},
      page_table(DivCeil(history_tokens, page_size)),
      sources(rows) {
  const size_t slot_bytes = dims.width * ElementBytes(dims.dtype);
  uvqk.assign(rows * kParts * slot_bytes, kNan);
  pages.assign(page_table.size() * 2 * page_size * slot_bytes, kNan);
  std::minstd_rand random;
  std::uniform_real_distribution<float> value(-1, 1);
  const auto fill = [&](std::vector<std::byte>& slots, size_t slot) {
    for (int i = 0; i < dims.width; ++i) {
      StoreElement(dims.dtype, value(random), &slots[slot * slot_bytes], i);
    }
  };
  for (int row = 0; row < rows; ++row) {
    fill(uvqk, row * kParts + kPartQ);
    sources[row].attention_factor = 0.75F + value(random) / 4;
  }
  for (size_t i = 0; i < page_table.size(); ++i) page_table[i] = page_table.size() - 1 - i;
  for (int position = 0; position < history_tokens; ++position) {
    const int32_t slot = KeySlot(page_table.data(), page_size, position);
    fill(pages, slot);
    fill(pages, slot + page_size);
  }
}

AttentionCase& AttentionCase::AddBiases(int32_t window_tokens) {
  constexpr size_t kDistances = 50;
  window = window_tokens;
  bucket_bounds = {1, 10, 100, 1000, 1001, 1002};
  by_distance.resize(dims.heads * kDistances);
  by_bucket.resize(dims.heads * (bucket_bounds.size() + 1));
  std::minstd_rand random;
  for (std::vector<float>* biases : {&by_distance, &by_bucket}) {
    for (float& bias : *biases) bias = std::uniform_real_distribution<float>(-0.5, 0.5)(random);
  }
  const int32_t history_tokens = runs.back().first_position;
  for (int64_t time = int64_t{1} << 33; std::ssize(key_times) < history_tokens;)
    key_times.push_back(time += static_cast<int64_t>(random() % 40));
  for (int row = 0; row < rows; ++row)
    sources[row].query_time = key_times[std::min(runs[0].first_position + row, history_tokens - 1)];
  return *this;
}

Result<std::vector<float>> AttentionCase::Run(const AttentionKernel& kernel, int blocks,
                                              int ordinal, cudaStream_t stream) const {
  RECKV_ON_GPU(ordinal);
  AttentionSchedule schedule(dims.heads, blocks, window);
  schedule.Plan(runs, rows);
  const auto [partial_type, head_stride] = kernel.partials;
  std::vector<std::byte> partials(
      ElementBytes(partial_type) * schedule.partials() * dims.heads * head_stride, kNan);

  std::vector<DeviceMemory> memory;
  Status copied;
  const auto put = [&]<typename Values>(const Values& values) {
    Result<DeviceMemory> copy = CopyToDevice(ordinal, std::as_bytes(std::span(values)), stream);
    if (!copy.ok()) copied = copy.status();
    return reinterpret_cast<std::ranges::range_value_t<Values>*>(
        copy.ok() ? memory.emplace_back(*std::move(copy)).get() : nullptr);
  };
  const auto put_bias = [&](const std::vector<float>& table) {
    const auto columns = static_cast<int32_t>(table.size() / dims.heads);
    return BiasTable{put(table), columns, columns};
  };
  const PassView view = {.pages = {put(pages)},
                         .page_size = page_size,
                         .page_table = put(page_table),
                         .key_times = put(key_times),
                         .tiles = {put(schedule.tiles())},
                         .tile_counts = {static_cast<int32_t>(schedule.tiles().size())}};
  TimeCells by_time;
  by_time.at = put(MakeTimeCells(bucket_bounds, by_bucket, by_time));
  const AttentionArgs args{
      .dims = dims,
      .pass = put(std::span(&view, 1)),
      .layer = 0,
      .schedule = kAllRows,
      .sources = put(sources),
      .uvqk = put(uvqk),
      .partials = put(partials),
      .scoring = {1 / std::sqrt(static_cast<float>(dims.head_dim)), window, put_bias(by_distance),
                  put_bias(by_bucket), put(bucket_bounds), by_time}};
  RECKV_RETURN_IF_ERROR(copied);
  RECKV_CUDA_TRY(LaunchAttention(kernel, args, blocks, stream));
  RECKV_CUDA_TRY(cudaMemcpyAsync(partials.data(), args.partials, partials.size(),
                                 cudaMemcpyDeviceToHost, stream));
  RECKV_CUDA_TRY(cudaStreamSynchronize(stream));

  std::vector<float> sums(size_t{1} * rows * dims.width);
  for (int row = 0; row < rows; ++row) {
    const auto [first, count] = schedule.partials_of(row);
    for (size_t i = 0; i < size_t{1} * count * dims.width; ++i) {
      const size_t head = first * dims.heads + i / dims.head_dim;
      sums[row * dims.width + i % dims.width] +=
          LoadElement(partial_type, partials.data(), head * head_stride + i % dims.head_dim);
    }
  }
  return sums;
}

Result<int> CheckAttention(const AttentionKernel& kernel, const Dimensions& dims, bool biased,
                           int ordinal, cudaStream_t stream) {
  RECKV_ON_GPU(ordinal);
  int occupancy = 0;
  RECKV_CUDA_TRY(PrepareAttention(kernel, biased, &occupancy));
  if (occupancy == 0) return Unavailable("a multiprocessor has no room for one of its blocks");

  Dimensions two_heads = dims;
  two_heads.heads = 2;
  two_heads.width = 2 * dims.head_dim;
  // Three tiles of keys, the last ragged, and a causal edge that crosses from one into the next.
  // Each block takes more than one item.
  constexpr int kBlocks = 3;
  AttentionCase small(two_heads, 24, 140, 20, 3);
  if (biased) small.AddBiases(/*window_tokens=*/100);
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> fused,
                         small.Run(kernel, kBlocks, ordinal, stream));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> simple,
                         small.Run(SimpleAttention(dims), kBlocks, ordinal, stream));
  // The sums are near 1. Rounding them and their 140 weights to bf16 moves them by about 0.004.
  const float tolerance = dims.dtype == DType::kFp32 ? 1e-4F : 0.05F;
  for (size_t i = 0; i < fused.size(); ++i) {
    if (!(std::abs(fused[i] - simple[i]) <= tolerance)) {
      return Unavailable("it gave %g where the simple kernel gave %g", fused[i], simple[i]);
    }
  }
  return occupancy;
}

}  // namespace reckv::cuda
