// What both attention kernels share: the walk over a block's items, and the places of an item's
// data.
#pragma once

#include "device/cuda/kernel_tools.cuh"
#include "hstu/backend/cuda/activations.cuh"
#include "hstu/backend/cuda/attention/attention.h"

namespace reckv::cuda {

// One head of one tile. Rows of Q are kParts * W apart, and slots of K and V are W apart.
template <typename T>
struct Item : AttentionTile {
  __device__ Item(const AttentionArgs& args, const AttentionTile& tile, int its_head)
      : AttentionTile(tile),
        head(its_head),
        page_size(args.pass->page_size),
        page_table(args.pass->page_table + first_page),
        queries(static_cast<const T*>(args.uvqk) + PartOffset(args.dims, 0, kPartQ) +
                head * args.dims.head_dim),
        keys(reinterpret_cast<const T*>(args.pass->pages.at(args.layer)) +
             head * args.dims.head_dim),
        values(keys + int64_t{page_size} * args.dims.width) {}

  __device__ int PositionOf(int query) const { return first_position + (candidates ? 0 : query); }
  // The first key that the row `query` sees. Earlier ones may be in no page.
  __device__ int FirstKeyOf(int query, const Scoring& scoring) const {
    return scoring.window > 0 ? max(PositionOf(query) - scoring.window, 0) : 0;
  }
  // Whether any row may see `key`.
  __device__ bool Reads(int key, const Scoring& scoring) const {
    return key >= FirstKeyOf(0, scoring) && key < key_end;
  }
  template <typename Sum>
  __device__ Sum* SumsOf(int query, const AttentionArgs& args, int head_stride) const {
    const int64_t partial = first_partial + int64_t{query} * splits;
    return static_cast<Sum*>(args.partials) + (partial * args.dims.heads + head) * head_stride;
  }

  int head;
  int32_t page_size;
  const int32_t* page_table;
  const T* queries;
  const T* keys;
  const T* values;
};

// For each of this block's items, calls `visit` with a function that reads it, until that gives
// true.
template <typename T, typename Visit>
__device__ void ForEachItem(const AttentionArgs& args, Visit visit) {
  for (int round = 0;;) {
    const int item = ItemOfBlock(round, blockIdx.x, gridDim.x);
    if (item >= args.pass->tile_counts[args.schedule] * args.dims.heads) return;
    const auto read_item = [&] {
      return Item<T>(args, args.pass->tiles[args.schedule][item / args.dims.heads],
                     item % args.dims.heads);
    };
    if (visit(read_item)) ++round;
  }
}

__device__ inline int64_t TimeBetween(int64_t a, int64_t b) { return a < b ? b - a : a - b; }

// The bias for a time of `gap`, whose bucket is known to be from `first` to `last`.
__device__ inline float SearchTimeBias(const Scoring& scoring, int head, int64_t gap, int first,
                                       int last) {
  while (first < last) {
    const int middle = (first + last) / 2;
    const bool reached = scoring.bucket_bounds[middle] <= gap;
    first = reached ? middle + 1 : first;
    last = reached ? last : middle;
  }
  return BiasAt(scoring.by_bucket, head, first);
}

}  // namespace reckv::cuda
