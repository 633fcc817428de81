// The tiles of Q, K and V that the fused kernel keeps in shared memory, and their way there.
#pragma once

#include "hstu/backend/cuda/attention/item.cuh"

namespace reckv::cuda {

inline constexpr int kWarpQueries = 16;
inline constexpr int kThreads = kTileQueries / kWarpQueries * kWarp;

// The elements in the 16 bytes that cp.async and ldmatrix deal in.
template <typename T>
inline constexpr unsigned kChunk = 16 / sizeof(T);

// Rows are cut into lines of eight chunks, and a row's chunks trade places by its number. That puts
// the eight rows of an ldmatrix in different banks.
template <typename T, int kRows, int D>
struct alignas(128) SharedTile {
  static constexpr unsigned kLine = 8 * kChunk<T>;

  // The column is the sum of two parts with no bit in common, so that the compiler can fold the
  // first. The second is less than kLine.
  __device__ T* At(unsigned row, unsigned known_column, unsigned lane_column) {
    return &lines[known_column / kLine][row]
                 [known_column % kLine ^ lane_column ^ row % 8 * kChunk<T>];
  }
  // Where a row that is a multiple of 8 has `column`, in bytes.
  static constexpr __device__ unsigned OffsetOf(unsigned row, unsigned column) {
    return ((column / kLine * kRows + row) * kLine + column % kLine) * sizeof(T);
  }

  T lines[(D + kLine - 1) / kLine][kRows][kLine];
};

// The rows of a tile that this thread helps to fetch. Eight neighbouring threads share a row, so
// that a warp reads whole lines.
template <int kRows>
struct Fetch {
  static constexpr int kRowsAtOnce = kThreads / 8;
  static constexpr int kEach = kRows / kRowsAtOnce;

  static __device__ int TileRow(int i) { return i * kRowsAtOnce + threadIdx.x / 8; }

  static __device__ Fetch Queries(const AttentionTile& tile) {
    Fetch fetch = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      fetch.places[i] = TileRow(i) < tile.rows ? tile.first_row + TileRow(i) : -1;
    }
    return fetch;
  }

  // Free of branches, so that the loads from the page table overlap.
  template <typename T>
  static __device__ Fetch Keys(const Item<T>& item, const Scoring& scoring, int first_key) {
    const uint32_t page_size = item.page_size;
    Fetch fetch;
    fetch.page_rows = 2 * page_size;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int key = first_key + TileRow(i);
      const uint32_t real_key = min(key, item.key_end - 1);
      fetch.pages[i] = item.page_table[real_key / page_size];
      fetch.places[i] = item.Reads(key, scoring) ? static_cast<int32_t>(real_key % page_size) : -1;
    }
    return fetch;
  }

  // For heads of whole chunks. Absent rows, and the columns that pad a head to D, become zeros,
  // which add nothing. Left as they were, they might hold a NaN.
  template <typename T, int D>
  __device__ void StartChunks(SharedTile<T, kRows, D>& to, const T* source, int source_stride,
                              int head_dim) const {
    const int lane_column = threadIdx.x % 8 * kChunk<T>;
    auto* const first = reinterpret_cast<std::byte*>(to.At(TileRow(0), 0, lane_column));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const T* from = source + SourceRow(i) * source_stride + lane_column;
#pragma unroll
      for (int column = 0; column < D; column += to.kLine) {
        CopyAsync(first + to.OffsetOf(i * kRowsAtOnce, column), from + column,
                  places[i] >= 0 && lane_column < head_dim - column);
      }
    }
  }

  // For any heads. Those that cp.async cannot move go through registers.
  template <typename T, int D>
  __device__ void Start(SharedTile<T, kRows, D>& to, const T* source, int source_stride,
                        int head_dim) const {
    if (head_dim % kChunk<T> == 0) return StartChunks(to, source, source_stride, head_dim);
#pragma unroll 1
    for (int column = threadIdx.x % 8; column < D; column += 8) {
      T elements[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        elements[i] = places[i] >= 0 && column < head_dim
                          ? source[SourceRow(i) * source_stride + column]
                          : T{};
#pragma unroll
      for (int i = 0; i < kEach; ++i) *to.At(TileRow(i), column, 0) = elements[i];
    }
  }

  __device__ int64_t SourceRow(int i) const {
    return places[i] >= 0 ? pages[i] * page_rows + places[i] : 0;
  }

  int32_t page_rows;
  int32_t pages[kEach];
  int32_t places[kEach];  // In the page, or -1 for an absent row.
};

}  // namespace reckv::cuda
