// The register tile behind every matrix product: the linear layers, Q·Kᵀ and scores·V.
#if defined(RECKV_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_TILE_INL_H_
#undef RECKV_CPU_TILE_INL_H_
#else
#define RECKV_CPU_TILE_INL_H_
#endif

#include <array>
#include <utility>

#include "hstu/backend/cpu/pairs-inl.h"
#include "hstu/backend/cpu/processor.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// A tile is two vectors wide, and its sums fill three quarters of the registers.
inline constexpr int kPanelColumns = 2 * kLanes;
inline constexpr int kTileRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 12 : 6;
inline constexpr int kPairTileRows = HWY_ARCH_ARM ? kTileRows / 2 : kTileRows;
static_assert(kPanelColumns <= kMaxPanelColumns);

struct Tile {
  alignas(kCacheLineBytes) float rows[kTileRows][kPanelColumns];
};

// Memory that is needed next. Tiles fetch it a little at a time, so that it arrives as they work.
class Lookahead {
 public:
  // `piece_bytes` at `offset` from each of `pieces`.
  Lookahead(std::span<const std::byte* const> pieces, size_t offset, size_t piece_bytes)
      : pieces_(pieces), offset_(offset), piece_bytes_(piece_bytes) {}

  template <size_t kBytes>
  HWY_INLINE void Advance() {
    constexpr size_t kLines = DivCeil(kBytes, kCacheLineBytes);
    if (next_ >= end_) {
      if (pieces_.empty()) return;
      next_ = reinterpret_cast<uintptr_t>(pieces_.front()) + offset_;
      end_ = next_ + piece_bytes_;
      pieces_ = pieces_.subspan(1);
    }
    for (size_t line = 0; line < kLines; ++line) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the last step may pass the end of a piece.
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + line * kCacheLineBytes), 0, 2);
    }
    next_ += kLines * kCacheLineBytes;
  }

  void Finish() {
    while (next_ < end_ || !pieces_.empty()) Advance<2 * kCacheLineBytes>();
  }

  // A tile takes one step for this many lines of its panel; AVX2 gets through four too quickly.
  static constexpr int kDepthPerStep = kLanes == 8 ? 8 : 4;

 private:
  uintptr_t next_ = 0;
  uintptr_t end_ = 0;
  std::span<const std::byte* const> pieces_;
  size_t offset_ = 0;
  size_t piece_bytes_ = 0;
};

// A kind of product: how a line of its panel is loaded, and what holds its sums.
template <DType kType>
struct FloatProduct {
  // Lookahead keeps pace with a single tile over 16-bit numbers.
  static constexpr size_t kLineBytes = 2 * kPanelColumns;
  static constexpr int kMaxRows = kTileRows;

  struct Sum {
    HWY_INLINE void Clear() { sum = hn::Zero(kFloats); }
    HWY_INLINE void Add(Vector left, Vector right) { sum = hn::MulAdd(left, right, sum); }
    HWY_INLINE Vector ToFloats() const { return sum; }
    Vector sum;
  };

  static HWY_INLINE void Load(const std::byte* panel, size_t k, Vector& first, Vector& second) {
    if constexpr (kType == DType::kBf16) {
      const Vector pairs = LoadWide<DType::kFp32>(panel, k * kLanes);
      first = WidenFirst(pairs);
      second = WidenSecond(pairs);
    } else {
      first = LoadWide<kType>(panel, k * kPanelColumns);
      second = LoadWide<kType>(panel, k * kPanelColumns + kLanes);
    }
  }
};

template <bool kVnni>
struct PairProduct : FloatProduct<DType::kFp32> {
  static constexpr size_t kLineBytes = 4 * kPanelColumns;
  static constexpr int kMaxRows = kPairTileRows;

  struct Sum {
    HWY_INLINE void Clear() { sum = rest = hn::Zero(kIntegers); }
    HWY_INLINE void Add(Vector left, Vector right) {
      sum = AddPairProducts<kVnni>(left, right, sum, rest);
    }
    HWY_INLINE Vector ToFloats() const { return PairSumToFloats(sum, rest); }
    IntVector sum;
    IntVector rest;
  };
};

template <typename Product, int kRows>
HWY_INLINE void AddOuterProduct(Matrix left, const std::byte* panel, size_t k,
                                typename Product::Sum (&sums)[kRows][2]) {
  Vector first;
  Vector second;
  Product::Load(panel, k, first, second);
  RECKV_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Vector factor = hn::Set(kFloats, left.row(row)[k]);
    sums[row][0].Add(factor, first);
    sums[row][1].Add(factor, second);
  }
}

template <typename Product, int kRows>
HWY_NOINLINE void MultiplyRows(Matrix left, const std::byte* panel, size_t depth, Lookahead& ahead,
                               Tile& tile) {
  typename Product::Sum sums[kRows][2];
  RECKV_UNROLL
  for (int row = 0; row < kRows; ++row) {
    sums[row][0].Clear();
    sums[row][1].Clear();
  }
  size_t k = 0;
  for (; k + Lookahead::kDepthPerStep <= depth; k += Lookahead::kDepthPerStep) {
    ahead.Advance<Lookahead::kDepthPerStep * Product::kLineBytes>();
    RECKV_UNROLL
    for (int i = 0; i < Lookahead::kDepthPerStep; ++i) {
      AddOuterProduct<Product>(left, panel, k + i, sums);
    }
  }
  _Pragma("GCC unroll 1") for (; k < depth; ++k) AddOuterProduct<Product>(left, panel, k, sums);
  RECKV_UNROLL
  for (int row = 0; row < kRows; ++row) {
    hn::Store(sums[row][0].ToFloats(), kFloats, tile.rows[row]);
    hn::Store(sums[row][1].ToFloats(), kFloats, tile.rows[row] + kLanes);
  }
}

template <typename Product, int... kIndex>
constexpr auto MakeRowTable(std::integer_sequence<int, kIndex...>) {
  return std::array{&MultiplyRows<Product, kIndex + 1>...};
}

// tile = left[rows][depth] · panel[depth][kPanelColumns], each sum taken in order of depth.
template <typename Product>
HWY_INLINE void MultiplyTile(Matrix left, int rows, const void* panel, int depth, Lookahead& ahead,
                             Tile& tile) {
  static constexpr auto kByRows =
      MakeRowTable<Product>(std::make_integer_sequence<int, Product::kMaxRows>());
  kByRows[rows - 1](left, static_cast<const std::byte*>(panel), depth, ahead, tile);
}

// The same for pairs of int16. `elements` counts each pair twice.
HWY_INLINE void MultiplyPairs(Matrix left, int rows, const void* panel, int elements,
                              Lookahead& ahead, Tile& tile) {
  const int depth = DivCeil(elements, 2);
#if HWY_TARGET == HWY_AVX3
  static const bool has_vnni = HasVnni();
  if (has_vnni) return MultiplyTile<PairProduct<true>>(left, rows, panel, depth, ahead, tile);
#endif
  MultiplyTile<PairProduct<false>>(left, rows, panel, depth, ahead, tile);
}

// Fetches the place that a tile's sums go to, while they are being computed.
HWY_INLINE void PrefetchResult(Matrix result, int rows) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < kPanelColumns; column += kCacheLineBytes / sizeof(float)) {
      __builtin_prefetch(result.row(row) + column, /*rw=*/1);
    }
  }
}

// The height of the next tile. The last two share their rows: a thin tile would idle the pipes.
constexpr int NextTileRows(int rows_left, int most = kTileRows) {
  if (rows_left <= most) return rows_left;
  return rows_left < 2 * most ? rows_left / 2 : most;
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
