#include "hstu/run/pass_plan.h"

#include <algorithm>
#include <utility>

#include "hstu/input/request_rows.h"

namespace reckv {
namespace {

// Whether two works read the same pages as the same history.
bool ShareHistory(const RequestWork& one, const RequestWork& other) {
  return one.pages.data() == other.pages.data() &&
         one.request->history_tokens == other.request->history_tokens;
}

}  // namespace

PassBudget::PassBudget(const ModelConfig& config, uint64_t max_bytes) : max_bytes_(max_bytes) {
  const uint64_t hidden = config.hidden_size;
  const uint64_t width = config.attention_width();
  const uint64_t normed = std::max<uint64_t>(hidden, config.projected_width());
  // A row has x and its norm, u, q and one layer's K and V, as floats; then padding and the plan.
  row_bytes_ = (hidden + normed + 4 * width) * sizeof(float) + 512;
  // A candidate also has its own K and V, its partial sums and the head's rows.
  const uint64_t head_width = config.widest_head_row();
  candidate_bytes_ = row_bytes_ + (6 * width + 2 * head_width) * sizeof(float);
}

void PassBudget::AppendWorks(const HistoryGroup& group, std::span<const TokenRange> compute,
                             std::span<const int32_t> pages,
                             std::vector<RequestWork>& works) const {
  const size_t piece = std::max<size_t>(max_bytes_ / 4 / candidate_bytes_, 1);
  for (PreparedRequest* const request : group.members) {
    size_t first = 0;
    do {
      works.push_back({request, std::exchange(compute, {}), pages, first, piece});
    } while ((first += piece) < request->candidates);
  }
}

size_t PassBudget::WorksInNextPass(std::span<const RequestWork> works) const {
  uint64_t bytes = 0;
  for (size_t count = 0; count < works.size(); ++count) {
    const RequestWork& work = works[count];
    bytes += Bytes(0, work.candidates());
    for (const TokenRange range : work.compute)
      bytes += Bytes(work.Clip(range).end - work.Clip(range).begin, 0);
    if (count > 0 && (bytes > max_bytes_ || work.starts_pass)) return count;
  }
  return works.size();
}

std::vector<RequestWork> SliceWorks(std::span<const RequestWork> works, const PassCosts& costs,
                                    double seconds, int32_t page_size) {
  constexpr size_t kCandidatesAtOnce = 32;  // Fewer would not share the reading of their history.
  std::vector<RequestWork> slices;
  double taken = 0;
  // Says whether rows that take so long must go into the next pass.
  const auto overflows = [&](double more) {
    taken += more;
    if (taken <= seconds || taken == more) return false;
    taken = more;
    return true;
  };
  for (const RequestWork& work : works) {
    slices.push_back(work);
    slices.back().most_candidates = 0;
    for (const TokenRange range : work.compute) {
      for (int32_t begin = range.begin; begin < range.end; begin += page_size) {
        if (!overflows(costs.history.Seconds({begin, std::min(begin + page_size, range.end)})))
          continue;
        if (begin > 0) {
          slices.push_back(slices.back());
          slices.end()[-2].slice.end = slices.back().slice.begin = begin;
        }
        slices.back().starts_pass = true;
      }
    }
    const double each = costs.CandidateSeconds(work.request->history_tokens);
    for (size_t done = 0; done < work.candidates(); done += kCandidatesAtOnce) {
      const size_t count = std::min(kCandidatesAtOnce, work.candidates() - done);
      if (overflows(each * static_cast<double>(count))) {
        slices.push_back({work.request, {}, work.pages, work.first_candidate + done, 0});
        slices.back().starts_pass = true;
      }
      slices.back().most_candidates += count;
    }
  }
  return slices;
}

PassPlan MakePassPlan(const Weights& weights, std::span<const RequestWork> works) {
  PassPlan plan;
  std::vector<int32_t> first_pages(works.size());
  std::vector<int32_t> first_times(works.size());
  for (size_t i = 0; i < works.size(); ++i) {
    const RequestWork& work = works[i];
    const PreparedRequest& request = *work.request;
    const bool shares = i > 0 && ShareHistory(works[i - 1], work);
    first_pages[i] = shares ? first_pages[i - 1] : static_cast<int32_t>(plan.pages.size());
    if (!shares) plan.pages.insert(plan.pages.end(), work.pages.begin(), work.pages.end());
    first_times[i] = shares ? first_times[i - 1] : static_cast<int32_t>(plan.key_times.size());
    if (!shares && !weights.config.form.time_buckets.empty()) {
      for (int32_t position = 0; position < request.history_tokens; ++position)
        plan.key_times.push_back(KeyTime(weights.config, request, position));
    }
    if (std::ranges::any_of(work.input_slots, [](int32_t slot) { return slot >= 0; })) {
      plan.stored.slot_of_page.resize(plan.pages.size(), InputPlan::kNothing);
      std::ranges::copy(work.input_slots, &plan.stored.slot_of_page[first_pages[i]]);
    }
    for (const TokenRange range : work.compute) {
      const auto [begin, end] = work.Clip(range);
      if (begin == end) continue;
      plan.runs.push_back(
          {plan.rows(), end - begin, begin, first_pages[i], /*candidates=*/false, first_times[i]});
      AppendHistoryRows(weights, request, {begin, end}, plan.inputs);
    }
  }
  plan.history_rows = plan.rows();
  if (!plan.stored.slot_of_page.empty())
    plan.stored.slot_of_page.resize(plan.pages.size(), InputPlan::kNothing);

  for (size_t i = 0; i < works.size(); ++i) {
    const RequestWork& work = works[i];
    if (work.candidates() == 0) continue;
    const int32_t position = work.request->history_tokens;
    // The candidates of one history make one run, which reads its pages once.
    if (plan.candidate_rows() == 0 || plan.runs.back().first_page != first_pages[i] ||
        plan.runs.back().first_position != position) {
      plan.runs.push_back(
          {plan.rows(), 0, position, first_pages[i], /*candidates=*/true, first_times[i]});
    }
    plan.runs.back().rows += static_cast<int32_t>(work.candidates());
    AppendCandidateRows(weights, *work.request, work.first_candidate, work.candidates(),
                        plan.inputs);
  }
  return plan;
}

void PlanInputs(const Weights& weights, OffloadCodec codec, const InputPlan& inputs,
                std::span<const RequestWork> restored, PassPlan& plan) {
  StoredInputs& stored = plan.stored;
  stored.codec = codec;
  stored.row_bytes = inputs.row_bytes;
  stored.slots = inputs.pool;
  const int32_t page_size = inputs.pool.page_size;
  for (const RequestWork& work : restored) {
    for (int32_t page = 0; work.restores() && page < std::ssize(work.input_slots); ++page) {
      if (work.input_slots[page] != InputPlan::kRestore) continue;
      stored.restored_pages.push_back(work.pages[page]);
      AppendHistoryRows(weights, *work.request, {page * page_size, (page + 1) * page_size},
                        stored.restored_rows);
    }
  }
}

}  // namespace reckv
