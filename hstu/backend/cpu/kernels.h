// The CPU kernels, compiled once for each SIMD target. Each call runs on the calling thread.
//
// Outputs must not depend on how work is cut up, so every sum has one order. A matrix product adds
// its terms one by one within a lane, and never across lanes; attention adds keys in blocks that
// start at fixed positions. Which rows share a tile, a task or a thread then changes nothing.
// Under CpuMath::kInt16 the products are exact, and pairs-inl.h says how their factors are rounded.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/units.h"
#include "hstu/backend/backend.h"
#include "reckv/options.h"
#include "reckv/types.h"

namespace reckv::cpu {

inline constexpr size_t kCacheLineBytes = 64;
inline constexpr int kMaxPanelColumns = 32;
// Under kInt16, a panel's lines are padded to a multiple of this.
inline constexpr int kMaxStepLines = 8;
// Attention sums this many keys in registers, then adds that to its result.
inline constexpr int kKeyBlock = 256;

// Borrowed rows of floats, or of pairs of int16 in their place.
struct Matrix {
  float* data = nullptr;
  size_t stride = 0;

  // Leaves room to write whole panels, and keeps the rows of a tile in different L1 sets.
  static constexpr size_t StrideFor(size_t columns) {
    return RoundUp<size_t>(columns, kMaxPanelColumns) + kCacheLineBytes / sizeof(float);
  }

  float* row(size_t index) const { return data + index * stride; }
  // The part below and to the right of an element.
  Matrix From(size_t row_index, size_t column = 0) const {
    return {row(row_index) + column, stride};
  }
};

// What a tile needs to know of its factors to trade multiplications for additions, as
// pair_tile-inl.h describes. A peak is the largest magnitude of an element.
struct RowSurvey {
  int32_t cross;
  int32_t peak;
};
struct PanelSurvey {
  int32_t crosses[kMaxPanelColumns];
  int32_t peak;
  int32_t elements;  // The depth for which it holds.
};
struct Surveyor {
  RowSurvey (*row)(const float* pairs, int elements);  // Padded as by Kernels::quantize.
  PanelSurvey (*panel)(const float* lines, int elements);
};

// A linear layer's weights as panels of [inputs][Kernels::panel_columns], in their own type. In a
// bf16 panel the two halves of a line are interleaved, so that a shift and a mask widen them. Under
// kInt16 a line holds a pair of inputs for each column.
struct PackedLinear {
  const std::byte* panels = nullptr;
  size_t panel_bytes = 0;
  const float* bias = nullptr;           // Like the panels, padded with zeros.
  const float* units = nullptr;          // Under kInt16: what 1 stands for in each column.
  const PanelSurvey* surveys = nullptr;  // With a Kernels::surveyor: one for each panel.
  // The end of the weights that follow these in order of use, which are worth prefetching.
  const std::byte* prefetch_end = nullptr;
  DType dtype = DType::kFp32;
  int inputs = 0;
  int outputs = 0;
};

// What becomes of input · weightsᵀ + bias.
enum class Finish : uint8_t {
  kStore,       // It goes to `output`.
  kAdd,         // It is added to `output`.
  kSilu,        // Its SiLU goes to `output`.
  kNarrow,      // It is rounded to `narrow_dtype` and goes to `narrow_rows`.
  kSiluNarrow,  // Its SiLU is.
};

// The left factor of a product. Under kInt16, the rows have been through Kernels::quantize, and
// each has a unit and room for a survey.
struct LinearInput {
  LinearInput From(size_t row) const { return {rows.From(row), units + row, surveys + row}; }

  void Survey(const Surveyor* surveyor, size_t row, int elements) const {
    if (surveyor != nullptr) surveys[row] = surveyor->row(rows.row(row), elements);
  }

  // Lays the units and the surveys of `count` rows out in `floats`, and gives their end.
  static constexpr size_t kFloatsPerRow = 1 + sizeof(RowSurvey) / sizeof(float);
  float* Place(size_t count, float* floats) {
    units = floats;
    surveys = reinterpret_cast<RowSurvey*>(floats + count);
    return floats + count * kFloatsPerRow;
  }

  Matrix rows;
  float* units = nullptr;
  RowSurvey* surveys = nullptr;
};

struct LinearJob {
  const PackedLinear* weights = nullptr;
  LinearInput input;
  Finish finish = Finish::kStore;
  Matrix output;  // With a stride from Matrix::StrideFor.
  DType narrow_dtype = DType::kFp32;
  std::byte* const* narrow_rows = nullptr;
};

// One layer of one request's K and V, in pages of [K, V][page_size][heads][head_dim].
struct PagedKv {
  std::byte* layer = nullptr;
  const int32_t* pages = nullptr;
  int page_size = 0;
  DType dtype = DType::kFp32;
  size_t token_bytes = 0;  // Of K alone.

  // From a token's K to its V.
  size_t value_offset() const { return page_size * token_bytes; }
  std::byte* key(int position) const {
    return layer + size_t{2} * pages[position / page_size] * value_offset() +
           position % page_size * token_bytes;
  }
};

class PairBias;

// Under kInt16, a power of two for each channel of each head, which multiplies that channel before
// it is rounded. Null stands for ones. Each array has room for reading a whole panel at its end.
struct ChannelGains {
  const float* keys = nullptr;    // The queries are divided by these.
  const float* values = nullptr;  // The sums are divided by these.
};

// output[i] = Σ SiLU(scale · queries[i] · K[j] + bias) V[j] for some heads, over the positions j
// from key_begin up to key_end that row i sees. No other slot of a page is read.
struct AttentionTask {
  PagedKv kv;
  int first_head = 0;
  int heads = 1;
  int head_dim = 0;
  Matrix queries;  // From the first head's columns on, as in `output`.
  Matrix output;
  int rows = 0;
  int first_position = 0;
  int key_begin = 0;  // A multiple of kKeyBlock, below key_end and at most first_position.
  int key_end = 0;
  float scale = 1;
  // Every candidate is at first_position, whereas history row i is at first_position + i.
  bool candidates = false;
  int window = 0;  // A row sees so many positions before its own; 0 is all.
  const PairBias* bias = nullptr;
  const RowInput* inputs = nullptr;    // With a bias: one for each row,
  const int64_t* key_times = nullptr;  // and with a time bias one for each position.
  ChannelGains gains = {};
  // The thread's likely next task, whose first keys this one fetches.
  const AttentionTask* next = nullptr;
  bool keys_fetched = false;  // This was the `next` of the thread's last task.
  bool same_queries = false;  // That task had these queries, and left them in the scratch.

  int PositionOf(int row) const { return first_position + (candidates ? 0 : row); }
  int FirstKeyOf(int row) const { return window > 0 ? std::max(PositionOf(row) - window, 0) : 0; }

  // `score_rows` is rows · heads. There is a panel, and for each row its scores and its query.
  static constexpr size_t ScratchFloats(size_t score_rows, size_t head_dim) {
    return (head_dim + kKeyBlock) * kMaxPanelColumns +
           score_rows *
               (Matrix::StrideFor(kKeyBlock) + Matrix::StrideFor(DivCeil<size_t>(head_dim, 2))) +
           RoundUp(2 * score_rows * LinearInput::kFloatsPerRow, kCacheLineBytes / sizeof(float));
  }
};

struct NormWeights {
  const float* scale = nullptr;
  const float* shift = nullptr;
  int size = 0;
  float epsilon = 0;
  int padding = 0;  // So many of the inputs are zeros, which do not count.
};

struct Kernels {
  const char* target;  // Highway's name for it.
  CpuMath math;        // Of `linear` and `attend`: kFp32 or kInt16.
  int panel_columns;
  // Not null if the tiles trade multiplications for additions, which changes no bit.
  const Surveyor* surveyor;

  // Computes the columns of one panel for rows [first_row, first_row + rows).
  void (*linear)(const LinearJob& job, int panel, int first_row, int rows);
  // `scratch` starts on a cache line.
  void (*attend)(const AttentionTask& task, float* scratch);

  // output = LayerNorm(input · factor), times `gate` unless that is null. It may work in place.
  void (*layer_norm)(const NormWeights& norm, const float* input, float factor, const float* gate,
                     float* output);
  // Rounds a row to pairs of int16, and gives what 1 stands for. It may work in place. `pairs` is
  // written, with zeros, up to a multiple of panel_columns elements.
  float (*quantize)(const float* row, int size, float* pairs);
  // sum += factor · row
  void (*add_scaled)(DType dtype, const std::byte* row, float factor, int size, float* sum);
  float (*dot)(DType dtype, const std::byte* row, const float* other, int size);
};

// The kernels that this machine can run, best first.
std::span<const Kernels* const> SupportedKernels(CpuMath math);

// The same target's kernels in fp32.
const Kernels& InFp32(const Kernels& kernels);

}  // namespace reckv::cpu
