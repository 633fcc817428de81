#include "hstu/forward.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "base/units.h"
#include "hstu/input/id_request.h"

namespace reckv {
namespace {

constexpr int32_t kScratchPageSize = 32;

Status DeliverLogits(const ModelConfig& config, std::span<const RequestWork> batch, Pass& pass,
                     const PassPlan& plan) {
  if (std::ranges::all_of(batch, [](const RequestWork& work) {
        return work.vectors != nullptr && work.vectors->gpu_states != nullptr &&
               !work.vectors->for_audit;
      })) {
    return pass.ReadLogits({});
  }
  const size_t outputs = config.pass_outputs();
  std::vector<float> logits(plan.candidate_rows() * outputs);
  RECKV_RETURN_IF_ERROR(pass.ReadLogits(logits));
  const float* next = logits.data();
  for (const RequestWork& work : batch) {
    const size_t count = work.candidates().size() * outputs;
    work.answer->logits.resize(work.request->candidates.size() * outputs);
    std::copy_n(next, count, work.answer->logits.data() + work.first_candidate * outputs);
    next += count;
  }
  return {};
}

// Some histories without a cache: as many as fit one pass, or one that may take several.
class UncachedRound {
 public:
  UncachedRound(const Weights& weights, std::span<const HistoryGroup> batch,
                uint64_t max_pass_bytes)
      : weights_(weights), max_pass_bytes_(max_pass_bytes) {
    std::vector<RequestWork> works;
    uint64_t bytes = 0;
    for (const HistoryGroup& group : batch) {
      // Without candidates, its K and V would be thrown away.
      const TokenRange all = {0, group.candidates() > 0 ? HistoryTokens(group.first()) : 0};
      works.clear();
      AppendWorks(weights.config, group, {&all, 1}, {}, max_pass_bytes, works);
      bytes += PassBytes(weights.config, works);
      if (!histories_.empty() && bytes > max_pass_bytes) break;
      histories_.push_back(all);
      pages_.resize(pages_.size() + DivCeil(all.end, kScratchPageSize));
    }
    std::iota(pages_.begin(), pages_.end(), 0);
    std::span<const int32_t> unused = pages_;
    for (size_t i = 0; i < histories_.size(); ++i) {
      if (batch[i].candidates() == 0) continue;
      const auto pages = unused.first(DivCeil(histories_[i].end, kScratchPageSize));
      unused = unused.subspan(pages.size());
      AppendWorks(weights.config, batch[i], {&histories_[i], 1}, pages, max_pass_bytes, works_);
    }
  }

  size_t groups() const { return histories_.size(); }

  Status Run(Backend& backend, const LayerWait* wait) const {
    if (works_.empty()) return {};
    const ModelConfig& config = weights_.config;
    const bool one_pass = WorksInNextPass(config, works_, max_pass_bytes_) == works_.size();
    PassPlan plan;
    RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<Pass> pass, backend.StartPass());
    RECKV_ASSIGN_OR_RETURN(const PagePool pool,
                           pass->ScratchPool(static_cast<int32_t>(pages_.size()), kScratchPageSize,
                                             one_pass ? 1 : config.num_layers));
    for (std::span<const RequestWork> rest = works_; !rest.empty();) {
      const size_t count = WorksInNextPass(config, rest, max_pass_bytes_);
      RECKV_RETURN_IF_ERROR(RunPass(weights_, rest.first(count), pool, wait, *pass, plan).status());
      rest = rest.subspan(count);
    }
    return {};
  }

 private:
  const Weights& weights_;
  const uint64_t max_pass_bytes_;
  std::vector<TokenRange> histories_;
  std::vector<int32_t> pages_;
  std::vector<RequestWork> works_;  // They borrow from those two.
};

}  // namespace

Result<PassEnd> RunPass(const Weights& weights, std::span<const RequestWork> batch,
                        const PagePool& pool, const LayerWait* wait, Pass& pass, PassPlan& plan,
                        InputsWork* inputs) {
  const int layers = weights.config.num_layers;
  plan = MakePassPlan(weights, batch, inputs);
  // A request that only warms the cache may have no rows, and still waits for its loads.
  const bool has_rows = plan.rows() + plan.restored_rows() > 0;
  if (has_rows) RECKV_RETURN_IF_ERROR(pass.Prepare(plan, pool));
  if (has_rows && wait == nullptr) RECKV_RETURN_IF_ERROR(pass.RunSegments(0, layers + 1));
  for (int index = 0; wait != nullptr && index <= layers; ++index) {
    if (index > 0) {
      RECKV_ASSIGN_OR_RETURN(const LayerPages ready, (*wait)(index - 1));
      if (ready.replan) return PassEnd::kReplan;
    }
    if (!has_rows) continue;
    if (plan.restored_rows() > 0 && index > inputs->restored_layers) {
      inputs->restored_layers = index;
      RECKV_RETURN_IF_ERROR(pass.Restore(index - 1));
    }
    RECKV_RETURN_IF_ERROR(pass.RunSegments(index, index + 1));
  }
  if (has_rows) RECKV_RETURN_IF_ERROR(DeliverLogits(weights.config, batch, pass, plan));
  return PassEnd::kDone;
}

Status ForwardUncached(const Weights& weights, Backend& backend,
                       std::span<const HistoryGroup> batch, uint64_t max_pass_bytes,
                       const LayerWait* wait) {
  for (const HistoryGroup& group : batch) {
    for (const auto& [request, answer, vectors] : group.members) {
      *answer = {.tokens = {.computed = static_cast<uint64_t>(HistoryTokens(*request))}};
    }
  }
  for (size_t most = batch.size(); !batch.empty();) {
    const UncachedRound round(weights, batch.first(std::min(most, batch.size())), max_pass_bytes);
    const Status status = round.Run(backend, wait);
    if (status.code() == StatusCode::kResourceExhausted && round.groups() > 1) {
      most = round.groups() / 2;
      continue;
    }
    RECKV_RETURN_IF_ERROR(status);
    batch = batch.subspan(round.groups());
  }
  return {};
}

}  // namespace reckv
