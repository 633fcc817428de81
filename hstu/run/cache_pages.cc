#include <algorithm>
#include <optional>

#include "base/log.h"
#include "base/status.h"
#include "device/codec.h"
#include "hstu/input/former_keys.h"
#include "hstu/run/page_source.h"
#include "hstu/run/runner.h"

namespace reckv {
namespace {

// Under an inputs codec, one pass restores all of a step's pages. And the slots must hold the
// step's inputs while those of the step before it are still being written back.
bool OutgrowsInputs(const Step& step, const PassBudget& budget) {
  const InputPlan& inputs = step.plan().inputs;
  if (inputs.slots.empty()) return false;
  const uint64_t restored_rows =
      std::ranges::count(inputs.slots, InputPlan::kRestore) * step.pool().page_size;
  return budget.Bytes(restored_rows, 0) > budget.max_bytes() ||
         (inputs.pool.pages <= step.pool().pages &&
          std::ranges::count(step.plan().sources, Source::kCompute) > inputs.pool.pages / 2);
}

// The steps' histories, one step after another, are the batch's.
class CacheSource : public PageSource {
 public:
  CacheSource(const Batch& batch, std::span<Step* const> steps)
      : batch_(batch), steps_(steps.begin(), steps.end()), begins_step_(steps.empty()) {}

  Result<size_t> Acquire() override {
    if (begins_step_) {
      RECKV_ASSIGN_OR_RETURN(Step step, BeginStep(batch_));
      if (batch_.groups.size() > 1 && OutgrowsInputs(step, batch_.runner->budget()))
        return ResourceExhausted("the batch has too many layer inputs for one step");
      steps_ = {&own_step_.emplace(std::move(step))};
    }
    return batch_.runner->DeviceOf(*steps_.front());
  }

  Result<PagedWorks> Works(Pass& /*pass*/) override {
    PagedWorks paged = {.pool = steps_.front()->pool(), .codec = batch_.cache->offload_codec()};
    if (StoresInputs(paged.codec)) paged.inputs = &steps_.front()->plan().inputs;
    auto group = batch_.groups.begin();
    for (const Step* const step : steps_) {
      const Plan& plan = step->plan();
      paged.loading |= plan.loading;
      for (size_t i = 0; i < plan.compute.size(); ++i) {
        const size_t first_work = paged.works.size();
        const size_t first_page = plan.kv_indptr[i];
        const size_t pages = plan.kv_indptr[i + 1] - first_page;
        batch_.runner->budget().AppendWorks(*group++, plan.compute[i],
                                            std::span(plan.kv_indices).subspan(first_page, pages),
                                            paged.works);
        if (plan.inputs.slots.empty()) continue;
        paged.works[first_work].input_slots =
            std::span(plan.inputs.slots).subspan(first_page, pages);
      }
    }
    if (batch_.slice_seconds > 0)
      paged.works = SliceWorks(paged.works, batch_.runner->meter().costs(), batch_.slice_seconds,
                               paged.pool.page_size);
    return paged;
  }

  // One step's replan restarts them all.
  Result<LayerPages> WaitLayer(int layer, Stream stream) override {
    for (Step* const step : steps_) {
      Result<LayerPages> ready = step->WaitLayer(layer, stream);
      if (!ready.ok() || ready->replan) return ready;
    }
    return LayerPages();
  }

  void Commit(Stream stream) override {
    auto group = batch_.groups.begin();
    for (Step* const step : steps_) {
      for (const TokenCounts& tokens : step->plan().tokens) {
        // The other members find the whole history in the first one's pages.
        for (PreparedRequest* const member : group->members)
          member->sources = {.gpu = static_cast<uint64_t>(member->history_tokens)};
        (group++)->first().sources = tokens;
      }
      // The answers stand even if their blocks cannot be kept.
      if (const Status committed = step->Commit(stream); !committed.ok())
        LogWarning("could not cache a batch's new blocks: %s", committed.message());
    }
  }

  PageSources Substitutes(const Status& failure) override {
    if (begins_step_) {
      PageSources halves =
          Halves(batch_, failure, [](const Batch& half) { return CachePages(half); });
      if (!halves.empty()) return halves;
    }
    if (failure.code() != StatusCode::kResourceExhausted)
      LogWarning("running a batch without the cache: %s", failure.message());
    return ScratchPages(batch_);
  }

 private:
  const Batch batch_;
  std::vector<Step*> steps_;
  const bool begins_step_;
  std::optional<Step> own_step_;
};

}  // namespace

PageSources CachePages(const Batch& batch, std::span<Step* const> steps) {
  PageSources sources;
  if (!batch.groups.empty()) sources.push_back(std::make_unique<CacheSource>(batch, steps));
  return sources;
}

History HistoryOf(const ModelConfig& config, const PreparedRequest& request) {
  History history = {.user = request.user,
                     .tokens = request.cache_tokens,
                     .window = config.form.window,
                     .keys = request.block_keys,
                     .dropped_events = static_cast<uint32_t>(request.dropped_events)};
  if (request.former_keys != nullptr)
    history.former = [&request] { return request.former_keys->NameOf(request); };
  return history;
}

Result<Step> BeginStep(const Batch& batch, BeginOptions options) {
  const PassCosts costs = batch.runner->meter().costs();
  std::vector<History> histories;
  histories.reserve(batch.groups.size());
  ComputeCost cost = costs.history;
  cost.other_seconds = costs.fixed_seconds;
  for (const HistoryGroup& group : batch.groups) {
    histories.push_back(HistoryOf(batch.runner->config(), group.first()));
    histories.back().repeats = static_cast<uint32_t>(group.members.size() - 1);
    cost.other_seconds += costs.CandidateSeconds(group.first().history_tokens) *
                          static_cast<double>(group.candidates());
  }
  if (costs.known()) options.cost = cost;
  options.arrived = batch.arrived;
  options.handles_inputs = true;
  // Without a cost, nothing says that waiting for room would pay.
  if (!options.cost) options.max_wait = std::chrono::milliseconds::zero();
  return batch.cache->Begin(histories, options);
}

}  // namespace reckv
