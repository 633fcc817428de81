#include "hstu/run/pass_plan.h"

#include <algorithm>
#include <utility>

#include "hstu/input/id_request.h"

namespace reckv {
namespace {

// A candidate also has its own K and V, its partial sums and the head's rows.
uint64_t CandidateBytes(const ModelConfig& config) {
  const uint64_t head_width = config.widest_head_row();
  return RowBytes(config) +
         (uint64_t{6} * config.attention_width() + 2 * head_width) * sizeof(float);
}

// Whether two works read the same pages as the same history.
bool ShareHistory(const RequestWork& one, const RequestWork& other) {
  return one.pages.data() == other.pages.data() &&
         HistoryTokens(*one.request) == HistoryTokens(*other.request);
}

StoredInputs PlanRestoring(const Weights& weights, const InputsWork& inputs) {
  StoredInputs stored = {inputs.codec, inputs.plan->row_bytes, inputs.plan->pool};
  const int32_t page_size = stored.slots.page_size;
  for (const RequestWork& work : inputs.restore) {
    const RequestRows rows(weights, *work.request, work.vectors);
    for (int32_t page = 0; page < std::ssize(work.input_slots); ++page) {
      if (work.input_slots[page] != InputPlan::kRestore) continue;
      stored.restored_pages.push_back(work.pages[page]);
      for (int32_t position = page * page_size; position < (page + 1) * page_size; ++position) {
        stored.restored_rows.push_back(rows.HistoryRow(position));
      }
    }
  }
  return stored;
}

}  // namespace

void AppendWorks(const ModelConfig& config, const HistoryGroup& group,
                 std::span<const TokenRange> compute, std::span<const int32_t> pages,
                 uint64_t max_pass_bytes, std::vector<RequestWork>& works) {
  const size_t piece = std::max<size_t>(max_pass_bytes / 4 / CandidateBytes(config), 1);
  for (const auto& [request, answer, vectors] : group.members) {
    size_t first = 0;
    do {
      works.push_back(
          {request, std::exchange(compute, {}), pages, answer, first, piece, {}, vectors});
    } while ((first += piece) < request->candidates.size());
  }
}

PassPlan MakePassPlan(const Weights& weights, std::span<const RequestWork> batch,
                      const InputsWork* inputs) {
  PassPlan plan;
  if (inputs != nullptr) plan.stored = PlanRestoring(weights, *inputs);

  std::vector<int32_t> first_pages(batch.size());
  std::vector<int32_t> first_times(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    const RequestWork& work = batch[i];
    const bool shares = i > 0 && ShareHistory(batch[i - 1], work);
    first_pages[i] = shares ? first_pages[i - 1] : static_cast<int32_t>(plan.pages.size());
    if (!shares) plan.pages.insert(plan.pages.end(), work.pages.begin(), work.pages.end());
    const RequestRows rows(weights, *work.request, work.vectors);
    first_times[i] = shares ? first_times[i - 1] : static_cast<int32_t>(plan.key_times.size());
    if (!shares && !weights.config.form.time_buckets.empty()) {
      for (int32_t position = 0; position < HistoryTokens(*work.request); ++position)
        plan.key_times.push_back(rows.KeyTime(position));
    }
    if (std::ranges::any_of(work.input_slots, [](int32_t slot) { return slot >= 0; })) {
      plan.stored.slot_of_page.resize(plan.pages.size(), InputPlan::kNothing);
      std::ranges::copy(work.input_slots, &plan.stored.slot_of_page[first_pages[i]]);
    }
    for (const auto [begin, end] : work.compute) {
      if (begin == end) continue;
      plan.runs.push_back(
          {plan.rows(), end - begin, begin, first_pages[i], /*candidates=*/false, first_times[i]});
      for (int32_t position = begin; position < end; ++position) {
        plan.inputs.push_back(rows.HistoryRow(position));
      }
    }
  }
  plan.history_rows = plan.rows();
  if (!plan.stored.slot_of_page.empty())
    plan.stored.slot_of_page.resize(plan.pages.size(), InputPlan::kNothing);

  for (size_t i = 0; i < batch.size(); ++i) {
    const Request& request = *batch[i].request;
    const std::span<const int64_t> candidates = batch[i].candidates();
    if (candidates.empty()) continue;
    const int32_t position = HistoryTokens(request);
    // The candidates of one history make one run, which reads its pages once.
    if (plan.candidate_rows() == 0 || plan.runs.back().first_page != first_pages[i] ||
        plan.runs.back().first_position != position) {
      plan.runs.push_back(
          {plan.rows(), 0, position, first_pages[i], /*candidates=*/true, first_times[i]});
    }
    plan.runs.back().rows += static_cast<int32_t>(candidates.size());
    const RequestRows rows(weights, request, batch[i].vectors);
    for (const int64_t id : candidates) plan.inputs.push_back(rows.CandidateRow(id));
  }
  return plan;
}

uint64_t RowBytes(const ModelConfig& config) {
  // x and its norm, then u, q and one layer's K and V, as floats; then padding and the plan.
  const uint64_t hidden = config.hidden_size;
  const uint64_t width = config.attention_width();
  return (hidden + std::max<uint64_t>(hidden, config.projected_width()) + 4 * width) *
             sizeof(float) +
         512;
}

uint64_t PassBytes(const ModelConfig& config, std::span<const RequestWork> works) {
  uint64_t rows = 0;
  uint64_t candidates = 0;
  for (const RequestWork& work : works) {
    candidates += work.candidates().size();
    for (const TokenRange& range : work.compute) rows += range.end - range.begin;
  }
  return rows * RowBytes(config) + candidates * CandidateBytes(config);
}

size_t WorksInNextPass(const ModelConfig& config, std::span<const RequestWork> batch,
                       uint64_t max_pass_bytes) {
  uint64_t bytes = 0;
  for (size_t count = 0; count < batch.size(); ++count) {
    bytes += PassBytes(config, batch.subspan(count, 1));
    if (count > 0 && bytes > max_pass_bytes) return count;
  }
  return batch.size();
}

}  // namespace reckv
