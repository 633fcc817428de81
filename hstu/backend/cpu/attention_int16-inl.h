// Attention over pages in int16, a block of keys at a time.
//
// In Q·Kᵀ each query and each key is scaled by its own norm. In scores·V the sum runs over keys,
// and a scale that they shared would make a token depend on later ones. So each key's V gets its
// own, which is folded into its scores, and a query's scores are then scaled by their norm in the
// block.
#if defined(RECKV_CPU_ATTENTION_INT16_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_ATTENTION_INT16_INL_H_
#undef RECKV_CPU_ATTENTION_INT16_INL_H_
#else
#define RECKV_CPU_ATTENTION_INT16_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/kv_pairs-inl.h"
#include "hstu/backend/cpu/pair_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// With fewer rows, surveying a panel would cost more than trading saves. With fewer elements to
// share a norm, some would mostly be too large to trade.
inline constexpr int kMinTradingRows = 8;
inline constexpr int kMinTradingElements = 64;

HWY_INLINE void DivideColumns(const float* gains, int rows, Tile& tile) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < kPanelColumns; ++column) tile.rows[row][column] /= gains[column];
  }
}

// One task.
class Int16Attention {
 public:
  Int16Attention(const AttentionTask& task, const Surveyor* surveyor, float* scratch)
      : task_(task), surveyor_(task.rows >= kMinTradingRows ? surveyor : nullptr), panel_(scratch) {
    const size_t rows = task.rows * task.heads;
    scores_.rows = {panel_ + (task.head_dim + kKeyBlock) * kPanelColumns,
                    Matrix::StrideFor(kKeyBlock)};
    queries_.rows = {scores_.rows.row(rows), Matrix::StrideFor(DivCeil(task.head_dim, 2))};
    scores_.Place(rows, queries_.Place(rows, queries_.rows.row(rows)));
  }

  void Run() {
    if (!task_.same_queries) QuantizeQueries();
    ForEachKeyBlock(
        task_, scores_.rows, (LineWork(task_.rows) + kPackRows) * PairLines(task_.head_dim),
        [&](auto&&... panel) HWY_ATTR { Score(panel...); },
        [&](auto&&... head) HWY_ATTR { Sum(head...); });
  }

 private:
  void QuantizeQueries() const {
    for (int row = 0; row < task_.rows; ++row) {
      for (int head = 0; head < task_.heads; ++head) {
        const float* query = task_.queries.row(row) + head * task_.head_dim;
        if (const float* const gains = From(task_.gains.keys, head * task_.head_dim)) {
          for (int d = 0; d < task_.head_dim; ++d) panel_[d] = query[d] / gains[d];
          query = panel_;
        }
        const int at = head * task_.rows + row;
        queries_.units[at] = task_.scale * Quantize(query, task_.head_dim, queries_.rows.row(at));
        queries_.Survey(surveyor_, at, task_.head_dim);
      }
    }
  }

  // scores[i][j] = SiLU(scale · queries[i] · K[j] + bias), for the panel of keys from `key` on.
  void Score(const KeyBlock& block, int key, int head, Lookahead& ahead) {
    const LinearInput queries = queries_.From(head * task_.rows);
    const Matrix scores = scores_.rows.From(head * task_.rows);
    const size_t offset = head * task_.head_dim * ElementBytes(task_.kv.dtype);
    const bool biased = task_.bias != nullptr;
    const float* const gains = From(task_.gains.keys, head * task_.head_dim);
    Tile tile;
    float key_units[kPanelColumns];
    if (gains == nullptr && task_.kv.dtype == DType::kBf16 && task_.head_dim % kPanelColumns == 0) {
      PackBf16Keys(block.keys + key, offset, task_.head_dim, ahead, panel_, key_units);
    } else {
      WithType(task_.kv.dtype, [&](auto type) HWY_ATTR {
        PackKeys<type()>(block.keys + key, offset, task_.head_dim, gains, ahead, panel_, key_units);
      });
    }
    const PanelSurvey* const survey = SurveyPanel(task_.head_dim);
    for (int row = std::max(0, block.position + key - task_.first_position); row < task_.rows;) {
      const int height = NextPairTileRows(task_.rows - row, survey);
      MultiplyPairs(queries.From(row), height, panel_, survey, task_.head_dim, ahead, tile);
      for (int i = 0; i < height; ++i, ++row) {
        const Vector query_unit = hn::Set(kFloats, queries.units[row]);
        for (int lane = 0; lane < kPanelColumns; lane += kLanes) {
          const Vector unit = hn::Mul(query_unit, hn::LoadU(kFloats, key_units + lane));
          const Vector product = hn::Mul(hn::Load(kFloats, tile.rows[i] + lane), unit);
          StoreScores(biased, product, scores.row(row) + key + lane);
        }
      }
    }
  }

  // output[i] gains scores[i] · V.
  void Sum(const KeyBlock& block, int head, Lookahead& ahead) {
    const LinearInput scores = scores_.From(head * task_.rows);
    const int first_column = head * task_.head_dim;
    const auto offset = [&](int column) {
      return task_.kv.value_offset() + column * ElementBytes(task_.kv.dtype);
    };
    ValueScales scales;
    WithType(task_.kv.dtype, [&](auto type) HWY_ATTR {
      ScaleValues<type()>(block, offset(first_column), task_.head_dim,
                          From(task_.gains.values, first_column), ahead, scales);
    });
    const int lead = task_.first_position - block.position;
    const auto visible = [&](int row) { return std::min(block.size, lead + row + 1); };
    const int first_row = std::max(0, -lead);
    for (int row = first_row; row < task_.rows; ++row) {
      // A tile runs as far as its last row sees.
      const int end = visible(row + kPairTileRows - 1);
      scores.units[row] = QuantizeScores(
          scores.rows.row(row), task_.FirstKeyOf(row) - block.position, visible(row), end, scales);
      scores.Survey(surveyor_, row, end);
    }

    Tile tile;
    const Matrix output = task_.output;
    const bool replace = block.position == task_.key_begin;
    const int end_column = first_column + task_.head_dim;
    for (int column = first_column; column < end_column; column += kPanelColumns) {
      const int columns = std::min(kPanelColumns, end_column - column);
      const float* const gains = From(task_.gains.values, column);
      WithType(task_.kv.dtype, [&](auto type) HWY_ATTR {
        PackValues<type()>(block, offset(column), columns, gains, scales, ahead, panel_);
      });
      const PanelSurvey* const survey = SurveyPanel(block.size);
      for (int row = first_row; row < task_.rows;) {
        const int height = NextPairTileRows(task_.rows - row, survey);
        tile.result = output.From(row, column);
        MultiplyPairs(scores.From(row), height, panel_, survey, visible(row + height - 1), ahead,
                      tile);
        if (gains != nullptr) DivideColumns(gains, height, tile);
        for (int i = 0; i < height; ++i, ++row) {
          const Vector unit = hn::Set(kFloats, scores.units[row]);
          AddToOutput(hn::Mul(hn::Load(kFloats, tile.rows[i]), unit),
                      hn::Mul(hn::Load(kFloats, tile.rows[i] + kLanes), unit), columns, replace,
                      output.row(row) + column);
        }
      }
    }
  }

  const PanelSurvey* SurveyPanel(int elements) {
    if (surveyor_ == nullptr || elements < kMinTradingElements) return nullptr;
    survey_ = surveyor_->panel(panel_, elements);
    return &survey_;
  }

  // The gains from one of the task's columns on, or null if there are none.
  const float* From(const float* gains, int column) const {
    return gains == nullptr ? nullptr : gains + task_.first_head * task_.head_dim + column;
  }

  // In place. The first `unseen` scores, and those from `visible` up to `end`, become zeros, which
  // no V can spoil: its NaN is in its unit, and never in its integers.
  static HWY_INLINE float QuantizeScores(float* scores, int unseen, int visible, int end,
                                         const ValueScales& scales) {
    const auto weighted = [&](int i) HWY_ATTR {
      return hn::Mul(hn::Load(kFloats, scores + i * kLanes),
                     hn::Load(kFloats, scales.units + i * kLanes));
    };
    if (unseen <= 0 && visible == kKeyBlock)
      return QuantizeVectors(kKeyBlock / kLanes, weighted, scores);
    const auto masked = [&](int i) HWY_ATTR {
      const auto before = [&](int key) HWY_ATTR {
        return hn::FirstN(kFloats, std::clamp(key - i * kLanes, 0, kLanes));
      };
      return hn::IfThenElseZero(hn::AndNot(before(unseen), before(visible)), weighted(i));
    };
    return QuantizeVectors(RoundUp(end, kPanelColumns) / kLanes, masked, scores);
  }

  const AttentionTask& task_;
  const Surveyor* const surveyor_;
  float* const panel_;
  PanelSurvey survey_;
  LinearInput scores_;
  LinearInput queries_;
};

template <const Surveyor* kSurveys>
void AttendInt16(const AttentionTask& task, float* scratch) {
  Int16Attention(task, kSurveys, scratch).Run();
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
