#include "hstu/forward.h"

#include <numeric>

#include "base/status.h"
#include "base/units.h"
#include "hstu/request.h"

namespace reckv {
namespace {

constexpr int32_t kScratchPageSize = 32;

// The stages between the wait for layer `index` - 1 and the wait for layer `index`.
Status RunSegment(Pass& pass, int index, int layers) {
  RECKV_RETURN_IF_ERROR(index == 0 ? pass.Embed() : pass.Mix(index - 1));
  return index == layers ? pass.Head() : pass.Project(index);
}

Status RunUnbroken(Pass& pass, int layers) {
  return pass.Replayable(/*id=*/layers + 1, [&]() -> Status {
    for (int index = 0; index <= layers; ++index) {
      RECKV_RETURN_IF_ERROR(RunSegment(pass, index, layers));
    }
    return {};
  });
}

Status DeliverLogits(const ModelConfig& config, std::span<const RequestWork> batch, Pass& pass,
                     const PassPlan& plan) {
  const size_t outputs = config.head_sizes.back();
  std::vector<float> logits(plan.candidate_rows() * outputs);
  RECKV_RETURN_IF_ERROR(pass.ReadLogits(logits));
  const float* next = logits.data();
  for (const RequestWork& work : batch) {
    const size_t count = work.request->candidates.size() * outputs;
    work.answer->logits.assign(next, next + count);
    next += count;
  }
  return {};
}

Status RunInScratchPages(const Weights& weights, Backend& backend, std::span<RequestWork> batch) {
  const auto pages_of = [](const RequestWork& work) {
    return DivCeil(HistoryTokens(*work.request), kScratchPageSize);
  };
  int32_t page_count = 0;
  for (const RequestWork& work : batch) page_count += pages_of(work);
  std::vector<int32_t> pages(page_count);
  std::iota(pages.begin(), pages.end(), 0);
  std::span<const int32_t> unused = pages;
  for (RequestWork& work : batch) {
    work.pages = unused.first(pages_of(work));
    unused = unused.subspan(work.pages.size());
  }

  PassPlan plan;
  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<Pass> pass, backend.StartPass());
  RECKV_ASSIGN_OR_RETURN(const PagePool pool, pass->ScratchPool(page_count, kScratchPageSize));
  return RunPass(weights, batch, pool, /*wait=*/nullptr, *pass, plan).status();
}

}  // namespace

Result<PassEnd> RunPass(const Weights& weights, std::span<const RequestWork> batch,
                        const PagePool& pool, const LayerWait* wait, Pass& pass, PassPlan& plan) {
  const int layers = weights.config.num_layers;
  plan = MakePassPlan(weights, batch);
  // A request that only warms the cache may have no rows, and still waits for its loads.
  const bool has_rows = plan.rows() > 0;
  if (has_rows) RECKV_RETURN_IF_ERROR(pass.Prepare(plan, pool));
  if (has_rows && wait == nullptr) RECKV_RETURN_IF_ERROR(RunUnbroken(pass, layers));
  for (int index = 0; wait != nullptr && index <= layers; ++index) {
    if (index > 0) {
      RECKV_ASSIGN_OR_RETURN(const LayerPages ready, (*wait)(index - 1));
      if (ready.replan) return PassEnd::kReplan;
    }
    if (!has_rows) continue;
    RECKV_RETURN_IF_ERROR(pass.Replayable(index, [&] { return RunSegment(pass, index, layers); }));
  }
  if (has_rows) RECKV_RETURN_IF_ERROR(DeliverLogits(weights.config, batch, pass, plan));
  return PassEnd::kDone;
}

Status ForwardUncached(const Weights& weights, Backend& backend, std::span<const Request> batch,
                       std::span<Answer> answers, uint64_t max_pass_bytes) {
  std::vector<TokenRange> histories(batch.size());
  std::vector<RequestWork> works;
  for (size_t i = 0; i < batch.size(); ++i) {
    histories[i].end = HistoryTokens(batch[i]);
    answers[i] = {.tokens = {.computed = static_cast<uint64_t>(histories[i].end)}};
    if (batch[i].candidates.empty()) continue;  // Its K and V would be thrown away.
    works.push_back({.request = &batch[i], .compute = {&histories[i], 1}, .answer = &answers[i]});
  }

  for (std::span<RequestWork> rest = works; !rest.empty();) {
    size_t count = RequestsInNextPass(weights.config, rest, max_pass_bytes);
    Status status = RunInScratchPages(weights, backend, rest.first(count));
    while (status.code() == StatusCode::kResourceExhausted && count > 1) {
      status = RunInScratchPages(weights, backend, rest.first(count /= 2));
    }
    RECKV_RETURN_IF_ERROR(status);
    rest = rest.subspan(count);
  }
  return {};
}

}  // namespace reckv
