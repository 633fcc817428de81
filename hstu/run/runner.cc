#include "hstu/run/runner.h"

#include <algorithm>

#include "base/status.h"

namespace reckv {
namespace {

using Clock = std::chrono::steady_clock;

Status DeliverOutputs(size_t width, std::span<const RequestWork> works, const PassPlan& plan,
                      Pass& pass) {
  const auto wanted = [](const RequestWork& work) { return work.request->outputs_wanted; };
  if (std::ranges::none_of(works, wanted)) return pass.ReadOutputs({});
  std::vector<float> outputs(plan.candidate_rows() * width);
  RECKV_RETURN_IF_ERROR(pass.ReadOutputs(outputs));
  const float* next = outputs.data();
  for (const RequestWork& work : works) {
    const size_t count = work.candidates() * width;
    work.request->outputs.resize(work.request->candidates * width);
    std::copy_n(next, count, work.request->outputs.data() + work.first_candidate * width);
    next += count;
  }
  return {};
}

Flops FlopsOf(const ComputeMeter& meter, const PagedWorks& paged) {
  Flops flops;
  for (const RequestWork& work : paged.works) {
    flops += meter.Count({}, work.request->history_tokens, work.candidates());
    for (const TokenRange range : work.compute) flops += meter.Count(work.Clip(range));
    if (!work.restores()) continue;
    const auto restored_pages = std::ranges::count(work.input_slots, InputPlan::kRestore);
    flops.rows += meter.history_flops().restore_seconds_per_token *
                  static_cast<double>(restored_pages * paged.pool.page_size);
  }
  return flops;
}

}  // namespace

Runner::Runner(const Weights& weights, std::vector<Backend*> backends, DeviceChoice devices,
               uint64_t max_pass_bytes)
    : weights_(weights),
      backends_(std::move(backends)),
      devices_(std::move(devices)),
      budget_(weights.config, max_pass_bytes),
      meter_(weights.config) {}

Status Runner::Run(PageSources sources, ModelStats& counted) {
  for (std::unique_ptr<PageSource>& source : sources) {
    Status status = RunPasses(*source, counted);
    PageSources substitutes;
    if (!status.ok()) {
      RECKV_RETURN_IF_ERROR(weights_.CheckFile());  // No other pages would help with that.
      substitutes = source->Substitutes(status);
      if (substitutes.empty()) return status;
    }
    source = nullptr;  // The next source may need its pages.
    RECKV_RETURN_IF_ERROR(Run(std::move(substitutes), counted));
  }
  return {};
}

Status Runner::RunUncached(std::span<PreparedRequest> requests) {
  const std::vector<HistoryGroup> groups = GroupByHistory(requests, nullptr);
  ModelStats ignored;
  return Run(ScratchPages({this, groups}), ignored);
}

size_t Runner::DeviceOf(const Step& step) const {
  const std::vector<int>& ordinals = devices_.cuda_ordinals;
  // The CPU has no ordinal, which leaves index 0.
  return std::ranges::find(ordinals, step.pool().cuda_device) - ordinals.begin();
}

Status Runner::RunPasses(PageSource& source, ModelStats& counted) {
  RECKV_ASSIGN_OR_RETURN(const size_t device, source.Acquire());
  PassPlan plan;  // The pass reads it until the pass is destroyed.
  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<Pass> pass, backends_[device]->StartPass());
  Time start = Clock::now();
  RECKV_ASSIGN_OR_RETURN(PagedWorks paged, source.Works(*pass));
  // A GPU also waits for loads on its stream, where the waiting cannot be told from the work.
  const bool is_timed = !paged.overlapped && (devices_.is_cpu() || !paged.loading);

  int restored_layers = 0;
  uint64_t unknown_ids = 0;
  for (size_t done = 0; done < paged.works.size();) {
    const std::span<const RequestWork> rest = std::span(paged.works).subspan(done);
    const std::span<const RequestWork> works = rest.first(budget_.WorksInNextPass(rest));
    // Only the first pass of a huge batch has loads to wait for. It also restores every page, so
    // that all have got equally far if it meets a replan.
    const bool loads = done == 0 && paged.loading;
    plan = MakePassPlan(weights_, works);
    if (paged.inputs != nullptr)
      PlanInputs(weights_, paged.codec, *paged.inputs, rest.first(loads ? rest.size() : 0), plan);
    RECKV_ASSIGN_OR_RETURN(const PassEnd end,
                           RunPass(config(), works, plan, paged.pool, *pass,
                                   loads || paged.pausing ? &source : nullptr, &restored_layers));
    if (end.replan) {
      RECKV_ASSIGN_OR_RETURN(paged, source.Works(*pass));
      start = Clock::now();
      done = unknown_ids = 0;
      continue;
    }
    done += works.size();
    start += end.waited;
    unknown_ids += std::ranges::count_if(plan.inputs, [](const RowInput& row) {
      return row.table_row < 0 && row.vector == nullptr;
    });
  }

  if (is_timed) meter_.Record({FlopsOf(meter_, paged), ToSeconds(Clock::now() - start)});
  counted.unknown_ids += unknown_ids;
  source.Commit(pass->stream());
  return {};
}

Result<PassEnd> RunPass(const ModelConfig& config, std::span<const RequestWork> works,
                        const PassPlan& plan, const PagePool& pool, Pass& pass,
                        PageSource* waits_for, int* restored_layers) {
  const int segments = config.num_layers + 1;
  PassEnd end;
  // A request that only warms the cache may have no rows, and still waits for its loads.
  const bool has_rows = plan.rows() + plan.restored_rows() > 0;
  if (has_rows) {
    RECKV_RETURN_IF_ERROR(pass.Prepare(plan, pool));
    RECKV_RETURN_IF_ERROR(pass.RunSegments(0, waits_for == nullptr ? segments : 1));
  }
  for (int layer = 0; waits_for != nullptr && layer < config.num_layers; ++layer) {
    const Time before = Clock::now();
    RECKV_ASSIGN_OR_RETURN(const LayerPages ready, waits_for->WaitLayer(layer, pass.stream()));
    if (ready.replan) return PassEnd{.replan = true};
    end.waited += Clock::now() - before;
    if (plan.restored_rows() > 0 && layer >= *restored_layers) {
      *restored_layers = layer + 1;
      RECKV_RETURN_IF_ERROR(pass.Restore(layer));
    }
    if (has_rows) RECKV_RETURN_IF_ERROR(pass.RunSegments(layer + 1, layer + 2));
  }
  if (has_rows) RECKV_RETURN_IF_ERROR(DeliverOutputs(config.pass_outputs(), works, plan, pass));
  return end;
}

}  // namespace reckv
