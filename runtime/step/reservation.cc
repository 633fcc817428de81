#include "runtime/step/reservation.h"

#include <algorithm>
#include <array>

namespace reckv {
namespace {

// The count that a page adds to, indexed by its Source. An unread page adds to none.
constexpr std::array kCountOfSource = {&TokenCounts::gpu, &TokenCounts::cpu, &TokenCounts::ssd,
                                       &TokenCounts::remote, &TokenCounts::computed};

}  // namespace

std::unique_ptr<Reservation> Reservation::Describe(std::span<const History> batch,
                                                   const BlockKeys& keys, const Options& options) {
  auto described = std::make_unique<Reservation>();
  Reservation& reservation = *described;
  reservation.version = keys.version();
  reservation.sequences.reserve(batch.size());
  Sequence last;
  for (const History& history : batch) {
    last =
        Sequence::After(last, history.user, static_cast<int32_t>(history.tokens.size()), options);
    last.window = history.window;
    last.dropped_events = history.dropped_events;
    reservation.sequences.push_back(last);
  }
  const int32_t pages = last.first_page + last.pages;
  reservation.pages.resize(pages);
  reservation.blocks.reserve(pages);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (reservation.sequences[i].blocks > 0) keys.Append(batch[i], reservation.blocks);
  }
  return described;
}

Plan Reservation::ToPlan(const PoolShape& shape, const PagePool& pool) const {
  const int32_t page_size = shape.page_size;
  Plan plan;
  plan.load_seconds = load_seconds;
  if (shape.stores_inputs()) {
    plan.inputs = {.pool = shape.InputPoolAfter(pool),
                   .row_bytes = InputRowBytes(shape.codec, shape.layout)};
    for (const Page& page : pages) {
      plan.inputs.slots.push_back(page.inputs                            ? PageOf(page.inputs)
                                  : page.upload && page.upload->restores ? InputPlan::kRestore
                                                                         : InputPlan::kNothing);
    }
  }
  plan.kv_indices.reserve(pages.size());
  plan.sources.reserve(pages.size());
  plan.kv_indptr.reserve(sequences.size() + 1);
  plan.kv_indptr.push_back(0);
  for (const Sequence& sequence : sequences) {
    std::vector<TokenRange>& compute = plan.compute.emplace_back();
    TokenCounts& counts = plan.tokens.emplace_back();
    for (int32_t i = 0; i < sequence.pages; ++i) {
      const Page& page = pages[sequence.first_page + i];
      const TokenRange range = {i * page_size, std::min((i + 1) * page_size, sequence.tokens)};
      plan.kv_indices.push_back(PageOf(page.lease));
      plan.sources.push_back(page.source);
      plan.loading |= page.upload != nullptr;
      if (page.source == Source::kUnread) continue;
      counts.*kCountOfSource[static_cast<size_t>(page.source)] += range.end - range.begin;
      if (page.source != Source::kCompute) continue;
      if (!compute.empty() && compute.back().end == range.begin) {
        compute.back().end = range.end;
      } else {
        compute.push_back(range);
      }
    }
    plan.kv_indptr.push_back(sequence.first_page + sequence.pages);
    plan.kv_last_page_len.push_back(sequence.tokens - std::max(sequence.pages - 1, 0) * page_size);
  }
  return plan;
}

}  // namespace reckv
