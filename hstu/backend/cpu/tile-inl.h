// The register tile behind every matrix product: the linear layers, Q·Kᵀ and scores·V.
#if defined(RECKV_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_TILE_INL_H_
#undef RECKV_CPU_TILE_INL_H_
#else
#define RECKV_CPU_TILE_INL_H_
#endif

#include <array>
#include <utility>

#include "hstu/backend/cpu/lookahead.h"
#include "hstu/backend/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// A tile is two vectors wide, and its sums fill three quarters of the registers.
inline constexpr int kPanelColumns = 2 * kLanes;
inline constexpr int kTileRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 12 : 6;
static_assert(kPanelColumns <= kMaxPanelColumns);
// A tile takes this many lines of its panel in one turn of its loop. AVX2 gets through four too
// quickly.
inline constexpr int kStepLines = kLanes == 8 ? 8 : std::min(kLanes, 4);
static_assert(kMaxStepLines % kStepLines == 0);

// For Lookahead, the work of multiplying a line of a panel by some rows. A few rows take no less
// time than four, since each addition waits for the last.
constexpr int LineWork(int rows) { return std::max(rows, 4); }

struct Tile {
  alignas(kCacheLineBytes) float rows[kTileRows][kPanelColumns];
  // Where the rows go next, if anywhere. That is fetched while they are being computed.
  Matrix result;
};

// A kind of product: how a line of its panel is loaded, and how its sums start, grow and end.
template <DType kType>
struct FloatProduct {
  static constexpr int kMaxRows = kTileRows;
  static constexpr int kLinesAtOnce = 1;
  static constexpr bool kWholeSteps = false;
  static constexpr size_t kLineBytes = kPanelColumns * ElementBytes(kType);
  using Sum = Vector;

  static HWY_INLINE void Load(const std::byte* line, Vector& first, Vector& second) {
    if constexpr (kType == DType::kBf16) {
      const Vector pairs = LoadWide<DType::kFp32>(line, 0);
      first = WidenFirst(pairs);
      second = WidenSecond(pairs);
    } else {
      first = LoadWide<kType>(line, 0);
      second = LoadWide<kType>(line, kLanes);
    }
  }
  static HWY_INLINE Sum Start(int /*row*/, int /*rows*/, int /*half*/) { return hn::Zero(kFloats); }
  static HWY_INLINE void Add(int /*row*/, int /*rows*/, const Vector* left, const Vector* right,
                             Sum& sum) {
    sum = hn::MulAdd(left[0], right[0], sum);
  }
  static HWY_INLINE Vector ToFloats(Sum sum) { return sum; }
};

// Walks along the rows of a tile's left factor. With a pointer for each row, as compilers would
// have it, x86 runs out of registers. So four rows share one, and add their offsets as they load.
template <int kRows>
class LeftRows {
 public:
  HWY_INLINE explicit LeftRows(Matrix left) {
    RECKV_UNROLL
    for (int i = 0; i < kShared; ++i) offsets_[i] = i * left.stride * sizeof(float);
    RECKV_UNROLL
    for (int row = 0; row < kRows; row += kShared) starts_[row / kShared] = left.row(row);
  }

  HWY_INLINE const float* row(int index) {
    size_t& offset = offsets_[index % kShared];
    if (HWY_ARCH_X86 && index % kShared > 0) asm("" : "+r"(offset));  // Or sums of it are kept.
    return reinterpret_cast<const float*>(
        reinterpret_cast<const std::byte*>(starts_[index / kShared]) + offset);
  }
  HWY_INLINE void Advance(int lines) {
    RECKV_UNROLL
    for (const float*& start : starts_) start += lines;
  }

 private:
  static constexpr int kShared = 4;
  const float* starts_[DivCeil(kRows, kShared)];
  size_t offsets_[kShared];
};

template <int kLines, typename Product, int kRows>
HWY_INLINE void AddLines(LeftRows<kRows>& left, const std::byte*& panel,
                         typename Product::Sum (&sums)[kRows][2]) {
  constexpr int kAtOnce = Product::kLinesAtOnce;
  RECKV_UNROLL
  for (int k = 0; k < kLines; k += kAtOnce) {
    Vector halves[2][kAtOnce];
    RECKV_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      Product::Load(panel + (k + i) * Product::kLineBytes, halves[0][i], halves[1][i]);
    RECKV_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float* const elements = left.row(row) + k;
      Vector factors[kAtOnce];
      RECKV_UNROLL
      for (int i = 0; i < kAtOnce; ++i) factors[i] = hn::Set(kFloats, elements[i]);
      Product::Add(row, kRows, factors, halves[0], sums[row][0]);
      Product::Add(row, kRows, factors, halves[1], sums[row][1]);
    }
  }
  left.Advance(kLines);
  panel += kLines * Product::kLineBytes;
}

template <typename Product, int kRows>
HWY_NOINLINE void MultiplyRows(const Product& product, Matrix matrix, const std::byte* panel,
                               int depth, Lookahead& ahead, Tile& tile) {
  typename Product::Sum sums[kRows][2];
  RECKV_UNROLL
  for (int row = 0; row < kRows; ++row) {
    sums[row][0] = product.Start(row, kRows, 0);
    sums[row][1] = product.Start(row, kRows, 1);
  }
  LeftRows<kRows> left(matrix);
  Lookahead::Metronome metronome(ahead, kStepLines * LineWork(kRows));
  Matrix result = tile.result;
  for (int unfetched = result.data != nullptr ? kRows : 0; depth >= kStepLines;
       depth -= kStepLines) {
    if (HWY_UNLIKELY(--unfetched >= 0)) {
      for (int column = 0; column < kPanelColumns; column += kCacheLineBytes / sizeof(float))
        __builtin_prefetch(result.data + column, /*rw=*/1);
      result = result.From(1);
    }
    metronome.Tick();
    AddLines<kStepLines, Product>(left, panel, sums);
  }
  if constexpr (!Product::kWholeSteps) {
    _Pragma("GCC unroll 1") for (; depth > 0; --depth) AddLines<1, Product>(left, panel, sums);
  }
  RECKV_UNROLL
  for (int row = 0; row < kRows; ++row) {
    hn::Store(Product::ToFloats(sums[row][0]), kFloats, tile.rows[row]);
    hn::Store(Product::ToFloats(sums[row][1]), kFloats, tile.rows[row] + kLanes);
  }
}

template <typename Product, int... kIndex>
constexpr auto MakeRowTable(std::integer_sequence<int, kIndex...>) {
  return std::array{&MultiplyRows<Product, kIndex + 1>...};
}

// tile = left[rows][depth] · panel[depth][kPanelColumns], each sum taken in order of depth.
template <typename Product>
HWY_INLINE void MultiplyTile(const Product& product, Matrix left, int rows, const void* panel,
                             int depth, Lookahead& ahead, Tile& tile) {
  static constexpr auto kByRows =
      MakeRowTable<Product>(std::make_integer_sequence<int, Product::kMaxRows>());
  kByRows[rows - 1](product, left, static_cast<const std::byte*>(panel), depth, ahead, tile);
}

// The height of the next tile. The last two share their rows: a thin tile would idle the pipes.
constexpr int NextTileRows(int rows_left, int most = kTileRows) {
  if (rows_left <= most) return rows_left;
  return rows_left < 2 * most ? rows_left / 2 : most;
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
