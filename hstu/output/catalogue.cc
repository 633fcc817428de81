#include "hstu/output/catalogue.h"

#include <algorithm>

#include "base/status.h"
#include "hstu/output/radix.h"

namespace reckv {
namespace {

// Between two checks, each thread reads so many bytes of panels at most, for so many ids.
constexpr size_t kPanelBytesPerCheck = 8 * kMiB;
constexpr size_t kIdsPerCheck = 1 << 16;

}  // namespace

Result<std::unique_ptr<Catalogue>> Catalogue::Open(const Weights& weights, int threads) {
  std::unique_ptr<Catalogue> catalogue(new Catalogue(weights.item_ids()));
  RECKV_ASSIGN_OR_RETURN(catalogue->pool_, cpu::ThreadPool::Start(threads));
  const cpu::LinearSource source = {weights.catalogue};
  RECKV_ASSIGN_OR_RETURN(catalogue->packed_,
                         PackLinears(catalogue->kernels_, *catalogue->pool_, {&source, 1}));
  return catalogue;
}

Result<std::vector<Catalogue::Located>> Catalogue::Locate(std::span<const int64_t> ids,
                                                          Pacer& pacer) const {
  std::vector<Located> located;
  located.reserve(ids.size());
  RECKV_RETURN_IF_ERROR(pacer.For(ids.size(), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (const int64_t row = ids_.RowOfId(ids[i]); row != IdTable::kUnlisted)
        located.push_back({static_cast<uint32_t>(row), static_cast<uint32_t>(i)});
    }
  }));
  const auto row_of = [](const Located& id) { return uint64_t{id.row}; };
  RECKV_RETURN_IF_ERROR(radix::Sort(located, row_of, pacer));
  return located;
}

// An item's weights lie one in each line of its panel, so it takes as long to read as they all do.
// The ids of a panel are therefore scored together.
Result<std::vector<float>> Catalogue::Score(std::span<float> state, std::span<const int64_t> ids,
                                            Pacer& pacer) const {
  RECKV_ASSIGN_OR_RETURN(const std::vector<Located> located, Locate(ids, pacer));
  std::vector<float> logits;
  RECKV_RETURN_IF_ERROR(pacer.Resize(logits, ids.size()));
  const size_t most_runs = pool_->threads() * DivCeil(kPanelBytesPerCheck, panel_bytes());
  std::vector<uint32_t> run_starts;  // The ids of a run are in one panel.
  for (size_t next = 0; next < located.size();) {
    const size_t end = std::min(next + kIdsPerCheck, located.size());
    run_starts.assign(1, next);
    while (next < end && run_starts.size() <= most_runs) {
      const size_t end_row = RoundUp<size_t>(located[next].row + 1, panel_items());
      while (next < end && located[next].row < end_row) ++next;
      run_starts.push_back(next);
    }
    const size_t runs = run_starts.size() - 1;
    pool_->For(runs, PoolCost(runs * panel_items()), [&](int64_t run, int) {
      const size_t begin = run_starts[run];
      const size_t after = run_starts[run + 1];
      const size_t panel = located[begin].row / panel_items();
      const size_t first_row = panel * panel_items();
      const bool next_is_wanted =
          after < located.size() && located[after].row < first_row + 2 * panel_items();
      float scores[cpu::Matrix::StrideFor(1)];
      ScorePanel(panel, {state.data(), state.size()}, 1, {scores, 0}, next_is_wanted);
      for (size_t i = begin; i < after; ++i)
        logits[located[i].index] = scores[located[i].row - first_row];
    });
    RECKV_RETURN_IF_ERROR(pacer.Check());
  }
  return logits;
}

void Catalogue::ScorePanel(size_t panel, cpu::Matrix states, size_t users, cpu::Matrix scores,
                           bool read_ahead) const {
  cpu::PackedLinear items = packed_.linears.front();
  items.panels += panel * items.panel_bytes;
  if (!read_ahead) items.prefetch_end = items.panels + items.panel_bytes;
  items.bias += panel * panel_items();
  items.outputs = kernels_.panel_columns;
  kernels_.linear({&items, {states}, cpu::Finish::kStore, scores}, 0, 0, static_cast<int>(users));
}

}  // namespace reckv
