// The tile's products for pairs of int16. They all give the same sums.
#if defined(RECKV_CPU_PAIR_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_PAIR_TILE_INL_H_
#undef RECKV_CPU_PAIR_TILE_INL_H_
#else
#define RECKV_CPU_PAIR_TILE_INL_H_
#endif

#include "hstu/backend/cpu/pairs-inl.h"
#include "hstu/backend/cpu/processor.h"
#include "hstu/backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// Each row ends in zeros, so a tile takes whole steps, whatever the panel holds past its end.
constexpr int PairLines(int elements) { return RoundUp(DivCeil(elements, 2), kStepLines); }

template <bool kVnni>
struct PairProduct : FloatProduct<DType::kFp32> {
  static constexpr int kMaxRows = HWY_ARCH_ARM ? kTileRows / 2 : kTileRows;
  static constexpr bool kWholeSteps = true;
  struct Sum {
    IntVector most;
    IntVector rest;
  };

  static HWY_INLINE Sum Start(int /*row*/, int /*rows*/, int /*half*/) {
    return {hn::Zero(kIntegers), hn::Zero(kIntegers)};
  }
  static HWY_INLINE void Add(int /*row*/, int /*rows*/, const Vector* left, const Vector* right,
                             Sum& sum) {
    sum.most = AddPairProducts<kVnni>(left[0], right[0], sum.most, sum.rest);
  }
  static HWY_INLINE Vector ToFloats(const Sum& sum) { return PairSumToFloats(sum.most, sum.rest); }
};

inline constexpr int kPairTileRows = PairProduct<false>::kMaxRows;
// A tile that trades keeps two lines in registers, and their sums with a row.
inline constexpr int kTradingTileRows = 10;

#if HWY_TARGET == HWY_AVX3
using Halves = hn::Repartition<int16_t, Floats>;

// Trades multiplications for additions, by Winograd's identity for inner products:
//   x₀y₀ + x₁y₁ = (x₀ + y₁)(x₁ + y₀) − x₀x₁ − y₀y₁
// Here 0 and 1 are neighbouring lines. The last two terms, summed over a row and over a column, are
// their crosses. A sum may wrap on its way, and still ends exact.
struct TradingProduct : PairProduct<true> {
  static constexpr int kMaxRows = kTradingTileRows;
  static_assert(kMaxRows <= kPairTileRows, "attention pads its scores for no taller tile");
  static constexpr int kLinesAtOnce = 2;

  // With the other rows multiplied plainly, two pipes that multiply and two that add are all busy.
  static constexpr int TradedRows(int rows) { return (2 * rows + 1) / 3; }

  HWY_INLINE Sum Start(int row, int rows, int half) const {
    Sum sum = PairProduct::Start(row, rows, half);
    if (row >= TradedRows(rows)) return sum;
    sum.most = hn::Sub(hn::Neg(hn::LoadU(kIntegers, panel->crosses + half * kLanes)),
                       hn::Set(kIntegers, surveys[row].cross));
    return sum;
  }
  static HWY_INLINE void Add(int row, int rows, const Vector* left, const Vector* right, Sum& sum) {
    if (row >= TradedRows(rows)) {
      PairProduct::Add(row, rows, left, right, sum);
      return PairProduct::Add(row, rows, left + 1, right + 1, sum);
    }
    sum.most = AddPairProducts<true>(AddHalves(left[0], right[1]), AddHalves(left[1], right[0]),
                                     sum.most, sum.rest);
  }
  static HWY_INLINE Vector AddHalves(Vector one, Vector other) {
    return hn::BitCast(kFloats, hn::Add(hn::BitCast(Halves(), one), hn::BitCast(Halves(), other)));
  }

  // Whether every sum of two elements fits int16.
  HWY_INLINE bool IsExact(int rows) const {
    int32_t peak = 0;
    for (int row = 0; row < TradedRows(rows); ++row) peak = std::max(peak, surveys[row].peak);
    return peak + panel->peak <= INT16_MAX;
  }

  const RowSurvey* surveys;
  const PanelSurvey* panel;
};

// The largest magnitude among some pairs.
class PairPeak {
 public:
  HWY_INLINE PairPeak() : peaks_(hn::Zero(Magnitudes())) {}

  HWY_INLINE void Take(Vector pairs) {
    peaks_ = hn::Max(peaks_, hn::BitCast(Magnitudes(), hn::Abs(hn::BitCast(Halves(), pairs))));
  }
  HWY_INLINE int32_t value() const {
    const auto both = hn::BitCast(kWords, peaks_);
    const auto in_high_half = hn::Max(both, hn::ShiftLeft<16>(both));
    return static_cast<int32_t>(hn::GetLane(hn::MaxOfLanes(kWords, in_high_half)) >> 16);
  }

 private:
  using Magnitudes = hn::RebindToUnsigned<Halves>;
  hn::Vec<Magnitudes> peaks_;
};

inline RowSurvey SurveyRow(const float* pairs, int elements) {
  const hn::Repartition<uint64_t, Floats> neighbours;
  PairPeak peak;
  IntVector cross = hn::Zero(kIntegers);
  for (int i = 0; 2 * i < elements; i += kLanes) {
    const Vector some = hn::LoadU(kFloats, pairs + i);
    const Vector odd = hn::BitCast(kFloats, hn::ShiftRight<32>(hn::BitCast(neighbours, some)));
    cross = AddPairProducts<true>(some, odd, cross, cross);
    peak.Take(some);
  }
  return {hn::GetLane(hn::SumOfLanes(kIntegers, cross)), peak.value()};
}

inline PanelSurvey SurveyPanel(const float* panel, int elements) {
  PanelSurvey survey{.elements = elements};
  PairPeak peak;
  IntVector crosses[] = {hn::Zero(kIntegers), hn::Zero(kIntegers)};
  for (int line = 0; line < PairLines(elements); line += 2, panel += 2 * kPanelColumns) {
    RECKV_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Vector even = hn::Load(kFloats, panel + half * kLanes);
      const Vector odd = hn::Load(kFloats, panel + half * kLanes + kPanelColumns);
      crosses[half] = AddPairProducts<true>(even, odd, crosses[half], crosses[half]);
      peak.Take(even);
      peak.Take(odd);
    }
  }
  hn::StoreU(crosses[0], kIntegers, survey.crosses);
  hn::StoreU(crosses[1], kIntegers, survey.crosses + kLanes);
  survey.peak = peak.value();
  return survey;
}

inline constexpr Surveyor kSurveyor = {SurveyRow, SurveyPanel};
#endif

constexpr int NextPairTileRows(int rows_left, const PanelSurvey* survey) {
  return NextTileRows(rows_left, survey != nullptr ? kTradingTileRows : kPairTileRows);
}

// MultiplyTile for `elements` of int16. With a `survey` of the panel it trades, where that is
// exact.
HWY_INLINE void MultiplyPairs(const LinearInput& left, int rows, const void* panel,
                              [[maybe_unused]] const PanelSurvey* survey, int elements,
                              Lookahead& ahead, Tile& tile) {
  const auto multiply = [&](const auto& product) HWY_ATTR {
    MultiplyTile(product, left.rows, rows, panel, PairLines(elements), ahead, tile);
  };
#if HWY_TARGET == HWY_AVX3
  const TradingProduct trading{{}, left.surveys, survey};
  if (survey != nullptr && survey->elements == elements && trading.IsExact(rows))
    return multiply(trading);
  static const bool has_vnni = HasVnni();
  if (has_vnni) return multiply(PairProduct<true>());
#endif
  multiply(PairProduct<false>());
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
