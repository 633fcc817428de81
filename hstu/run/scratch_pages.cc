#include <numeric>

#include "base/status.h"
#include "base/units.h"
#include "hstu/run/page_source.h"
#include "hstu/run/runner.h"

namespace reckv {
namespace {

constexpr int32_t kScratchPageSize = 32;

// A history without candidates is not computed, since its K and V would be thrown away.
TokenRange ComputedRange(const HistoryGroup& group) {
  return {0, group.candidates() > 0 ? group.first().history_tokens : 0};
}

// Holds as many histories as fit one pass, or one that may take several.
class ScratchSource : public PageSource {
 public:
  explicit ScratchSource(const Batch& batch) : batch_(batch) {}

  Result<size_t> Acquire() override {
    for (const HistoryGroup& group : batch_.groups) {
      ranges_.push_back(ComputedRange(group));
      pages_.resize(pages_.size() + DivCeil(ranges_.back().end, kScratchPageSize));
    }
    std::iota(pages_.begin(), pages_.end(), 0);
    return batch_.runner->NextDevice();
  }

  Result<PagedWorks> Works(Pass& pass) override {
    const PassBudget& budget = batch_.runner->budget();
    PagedWorks paged;
    std::span<const int32_t> unused = pages_;
    for (size_t i = 0; i < ranges_.size(); ++i) {
      if (batch_.groups[i].candidates() == 0) continue;
      const auto pages = unused.first(DivCeil(ranges_[i].end, kScratchPageSize));
      unused = unused.subspan(pages.size());
      budget.AppendWorks(batch_.groups[i], {&ranges_[i], 1}, pages, paged.works);
    }
    if (paged.works.empty()) return paged;
    if (batch_.slice_seconds > 0)
      paged.works = SliceWorks(paged.works, batch_.runner->meter().costs(), batch_.slice_seconds,
                               kScratchPageSize);
    // Within one pass no layer reads another's K and V, so the layers can share their pages.
    const bool one_pass = budget.WorksInNextPass(paged.works) == paged.works.size();
    RECKV_ASSIGN_OR_RETURN(paged.pool,
                           pass.ScratchPool(static_cast<int32_t>(pages_.size()), kScratchPageSize,
                                            one_pass ? 1 : batch_.runner->config().num_layers));
    return paged;
  }

  Result<LayerPages> WaitLayer(int /*layer*/, Stream /*stream*/) override { return LayerPages(); }

  void Commit(Stream /*stream*/) override {
    const Duration latency = std::chrono::steady_clock::now() - batch_.arrived;
    for (const HistoryGroup& group : batch_.groups) {
      for (PreparedRequest* const request : group.members) {
        request->sources = {.computed = static_cast<uint64_t>(request->history_tokens)};
        if (batch_.cache != nullptr) batch_.cache->RecordUncached(request->history_tokens, latency);
      }
    }
  }

  PageSources Substitutes(const Status& failure) override {
    return Halves(batch_, failure, ScratchPages);
  }

 private:
  const Batch batch_;
  std::vector<TokenRange> ranges_;  // One for each history.
  std::vector<int32_t> pages_;
};

}  // namespace

PageSources ScratchPages(const Batch& batch) {
  const PassBudget& budget = batch.runner->budget();
  PageSources sources;
  size_t first = 0;
  uint64_t total = 0;
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    const HistoryGroup& group = batch.groups[i];
    const uint64_t bytes = budget.Bytes(ComputedRange(group).end, group.candidates());
    if (i > first && total + bytes > budget.max_bytes()) {
      sources.push_back(std::make_unique<ScratchSource>(batch.Part(first, i - first)));
      first = i;
      total = 0;
    }
    total += bytes;
  }
  if (!batch.groups.empty()) sources.push_back(std::make_unique<ScratchSource>(batch.Part(first)));
  return sources;
}

}  // namespace reckv
