// The kernels of a forward pass. Each takes a plain view by value and runs on the current GPU.
// Pointers are to device memory. A `void*` holds elements of the model's dtype.
//
// No argument depends on more than a bucketed count of rows. All else that differs between passes
// is read from their PassView and RowSources, so that a graph recorded at open serves any of them.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "reckv/types.h"

namespace reckv::cuda {

// The widest row, E or W, that the norms can keep in shared memory.
inline constexpr int kMaxRowWidth = 8192;
// Attention works on tiles of this many queries by this many keys.
inline constexpr int kTileQueries = 64;
inline constexpr int kTileKeys = 64;

// A row of `uvqk` holds these parts, each W wide. K and V come last, and side by side, because they
// are all that the last layer needs of the history.
enum Part : int { kPartU, kPartQ, kPartK, kPartV, kParts };

struct Dimensions {
  DType dtype;
  int32_t hidden;  // E
  int32_t heads;
  int32_t head_dim;
  int32_t width;  // W
};

// A table of one layer's biases, with a row for each head or one for all.
struct BiasTable {
  const float* values = nullptr;  // Null for none.
  int32_t columns = 0;
  int32_t head_stride = 0;
};

// The time biases for one range of times between a query and a key.
struct alignas(16) TimeCell {
  int32_t bound = 0;  // The bias changes here. In a crowded cell, this is the index of its first.
  int32_t crowd = 0;  // 0, or how many bounds the cell holds if they differ.
  float before = 0;
  float after = 0;
};

// Time biases by the logarithm of the time, so that finding one takes no search.
struct TimeCells {
  static __host__ __device__ int32_t Clamped(uint64_t seconds) {
    return static_cast<int32_t>(seconds < INT32_MAX ? seconds : INT32_MAX);
  }
  // The exponent of a float, and the first `bits` of its fraction.
  __host__ __device__ int32_t IndexOf(int32_t seconds) const {
    const float value = static_cast<float>(seconds) + 1;
    uint32_t pattern = 0;
    memcpy(&pattern, &value, sizeof(value));
    return static_cast<int32_t>((pattern - (127U << 23)) >> (23 - bits));
  }

  const TimeCell* at = nullptr;
  int32_t bits = 0;
  int32_t head_stride = 0;
};

// From a query's product with a key to its score.
struct Scoring {
  float scale = 1;
  int32_t window = 0;  // A row sees so many positions before its own; 0 is all.
  BiasTable by_distance = {};
  BiasTable by_bucket = {};
  const int64_t* bucket_bounds = nullptr;  // One fewer than by_bucket has columns.
  TimeCells by_time = {};                  // The last two in another form.

  bool biased() const { return by_distance.values != nullptr || by_bucket.values != nullptr; }
};

// A layer of pages is slots of W elements, and a token's V is page_size slots after its K. This is
// the slot of the K at `position` of the request whose pages start at `page_table`.
__host__ __device__ inline int32_t KeySlot(const int32_t* page_table, int32_t page_size,
                                           int32_t position) {
  return page_table[position / page_size] * 2 * page_size + position % page_size;
}

// The partial sums whose total is one row's attention over the pages.
struct RowPartials {
  int32_t first = 0;
  int32_t count = 0;
};

// The last layer attends for the candidates alone, so a pass has two schedules.
enum Schedule : int { kAllRows, kCandidateRows, kSchedules };

// The defaults describe a row that only pads its pass to a bucket.
struct RowSource {
  const std::byte* embedding = nullptr;  // Null for the zero vector.
  int32_t position_row = -1;             // -1 for none.
  int32_t key_slot = -1;                 // -1 if the row's K and V go to no page.
  DType embedding_dtype = DType::kFp32;
  bool candidate = false;
  // Where its stored input is within a layer: of the pages if it is restored, else of the slots.
  int64_t input_offset = -1;
  // As in RowInput.
  int64_t query_time = 0;
  int32_t own_bucket = 0;
  int32_t age_row = -1;
  float attention_factor = 0;
  float* state = nullptr;  // A second place for a candidate's row of LaunchUnitRows.
  RowPartials partials[kSchedules] = {};
};

// One item of work for each head: up to kTileQueries neighbouring rows of one request
// against a range of its keys. With no softmax, the results for several ranges simply add.
struct AttentionTile {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;  // Row i sees keys up to first_position + i.
  int32_t first_page = 0;      // Where the request starts in the page table.
  int32_t key_begin = 0;
  int32_t key_end = 0;
  int32_t first_partial = 0;  // Row i writes partial sum first_partial + i * splits.
  int32_t splits = 0;
  int32_t candidates = 0;  // 1 if every row is at first_position, and asks at the same time.
  int32_t first_time = 0;  // Where the request starts in the key times.
};

// The item, of tiles times heads, that a block of an attention launch takes in its turn `round`.
// Tiles come longest first, so going back and forth evens out the blocks' loads.
__host__ __device__ inline int ItemOfBlock(int round, int block, int blocks) {
  return round * blocks + (round % 2 == 0 ? block : blocks - 1 - block);
}

// The layers of a PagePool.
struct Layers {
  __host__ __device__ std::byte* at(int layer) const { return data + layer * stride_bytes; }

  std::byte* data = nullptr;
  size_t stride_bytes = 0;
};

// What the rows of one pass share. It lies in device memory.
struct PassView {
  Layers pages;
  int32_t page_size = 1;
  const int32_t* page_table = nullptr;
  const int64_t* key_times = nullptr;
  const AttentionTile* tiles[kSchedules] = {};
  int32_t tile_counts[kSchedules] = {};
  float* outputs = nullptr;  // For LaunchHead. It is pinned host memory.

  // Under an inputs codec. A stored row is `normed` if max_code is 0, and otherwise `x`, rounded.
  Layers input_slots;
  int32_t stored_row_bytes = 0;
  int32_t code_bytes = 0;
  int32_t max_code = 0;
};

struct NormWeights {
  const float* scale;
  const float* shift;
  float epsilon;
  int32_t padding = 0;  // So many of the inputs are zeros, which do not count.
};

// Moves a pass's inputs and outputs between pinned host memory and the GPU. A copy engine could
// leave them waiting behind whole histories that the cache has queued.
struct TransferArgs {
  void* to;
  const void* from;
  size_t bytes;  // A multiple of 16, to which both are aligned.
};
cudaError_t LaunchTransfer(const TransferArgs& args, cudaStream_t stream);

// A 64-bit hash of each of some rows. Both arrays may be pinned host memory.
struct HashedRow {
  const void* data;
  DType dtype;
};
struct HashRowsArgs {
  const HashedRow* rows;
  int32_t width;
  uint64_t* hashes;
};
cudaError_t LaunchHashRows(const HashRowsArgs& args, int rows, cudaStream_t stream);

struct EmbedArgs {
  const RowSource* sources = nullptr;
  const float* positions = nullptr;  // [P][E]
  const float* ages = nullptr;       // Likewise.
  float scale = 1;
};

// A layer's input norm. If `embed` has sources, x is first made from those.
struct NormArgs {
  Dimensions dims;
  float* x;  // [rows][E]
  NormWeights norm;
  void* normed;  // [rows][E]
  EmbedArgs embed;
};
cudaError_t LaunchNorm(const NormArgs& args, int rows, cudaStream_t stream);

// Stores the inputs of `layer` in their slots, or fetches them from the pages.
struct StoredRowsArgs {
  Dimensions dims;
  const PassView* pass;
  int32_t layer;
  int32_t rows;
  const RowSource* sources;
  float* x;
  void* normed;
};
cudaError_t LaunchStoredRows(const StoredRowsArgs& args, bool store, cudaStream_t stream);

// Bias and SiLU for Q, K and V, fused with the page append. Q stays in place. So does a candidate's
// V, and the weight with which it attends to itself is noted for LaunchGate.
struct ActivateArgs {
  enum Rows : uint8_t { kAll, kHistoryWithoutQueries, kCandidates };

  Dimensions dims;
  const PassView* pass;
  int32_t layer;
  int32_t rows;
  Rows which;
  const RowSource* sources;
  const float* bias;   // [4W]
  void* uvqk;          // [rows][4W]
  float* own_weights;  // [rows][heads]
  bool silu = true;
  Scoring scoring = {};
};
cudaError_t LaunchActivate(const ActivateArgs& args, cudaStream_t stream);

// Attention's partial sums are [partial sums][heads][head_stride] of `type`.
struct PartialForm {
  DType type;
  int32_t head_stride;
};

// gated = SiLU(u + bias) * LayerNorm(attention). With `concat` it follows SiLU(u + bias) and
// attention themselves.
struct GateArgs {
  Dimensions dims;
  Schedule schedule;
  const void* partials;
  PartialForm partial_form;
  const float* own_weights;
  const RowSource* sources;
  const void* uvqk;
  const float* bias;  // [4W]
  NormWeights norm;
  void* gated;         // [rows][W, or 3W]
  int32_t groups = 1;  // That are normed apart.
  bool concat = false;
  // With `concat`, fp16 may not hold a row's attention. Unless `divisors` is null, each row of
  // `gated` and of `x` is divided by a power of two that makes it fit, which is noted there. The
  // projection adds one to the other, and LaunchBias then multiplies the result back.
  float* divisors = nullptr;  // [rows]
  float* x = nullptr;         // [rows][E]
  // Unless it is null, this is added to x, or replaces x if there is no residual. The projection
  // then adds to that, which spares it a launch or an epilogue.
  const float* proj_bias = nullptr;
  bool residual = true;
};
cudaError_t LaunchGate(const GateArgs& args, int rows, cudaStream_t stream);

// Copies each row, and with `divide` divides it by its length, as the head wants it.
struct UnitRowsArgs {
  int32_t width;
  const float* x;
  float* unit;
  bool divide;
  const RowSource* sources;
};
cudaError_t LaunchUnitRows(const UnitRowsArgs& args, int rows, cudaStream_t stream);

enum class Nonlinearity : uint8_t { kNone, kRelu, kGelu };

// What follows each linear layer of a large head, or a divided projection, in place.
struct BiasArgs {
  int32_t width;
  const float* bias;  // Null for none.
  Nonlinearity nonlinearity;
  float* values;
  const float* factors = nullptr;  // Unless null, each row is first multiplied by its own.
};
cudaError_t LaunchBias(const BiasArgs& args, int rows, cudaStream_t stream);

struct HeadLayer {
  int32_t inputs;
  int32_t outputs;
  const float* weight;  // [outputs][inputs]
  const float* bias;
};

// From x to the pass's outputs, for a head that FitsOneLaunch and a multiple of four rows.
struct HeadArgs {
  static constexpr size_t kMaxLayers = 8;

  const PassView* pass;
  const float* x;
  bool divide;  // As in UnitRowsArgs.
  Nonlinearity between;
  int32_t row_stride;  // A multiple of four that holds x and the output of any layer.
  int32_t layer_count;
  HeadLayer layers[kMaxLayers];
};
bool FitsOneLaunch(std::span<const HeadLayer> head);
cudaError_t LaunchHead(const HeadArgs& args, int rows, cudaStream_t stream);

}  // namespace reckv::cuda
