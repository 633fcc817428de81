#include "hstu/input/history_cap.h"

#include <algorithm>
#include <span>
#include <vector>

namespace reckv {
namespace {

std::vector<int64_t> Select(std::span<const int64_t> values, std::span<const size_t> indices) {
  std::vector<int64_t> selected;
  selected.reserve(indices.size());
  for (const size_t index : indices) selected.push_back(values[index]);
  return selected;
}

}  // namespace

HistoryCap::HistoryCap(const Options& options)
    : events_(options.max_history_len),
      stride_(options.history_stride > 0 ? options.history_stride
                                         : std::max<size_t>(events_ / 8, 1)) {}

HistoryCap::HistoryCap(const Options& options, const ModelConfig& config) : HistoryCap(options) {
  const auto most = static_cast<size_t>(std::max<int64_t>(config.max_events(), 1));
  if (!config.truncate_history || (events_ > 0 && events_ <= most)) return;
  events_ = most;
  stride_ = std::clamp<size_t>(options.history_stride, 1, most);
}

HistoryCap::HistoryCap(const Options& options, const Weights& weights)
    : HistoryCap(options, weights.config) {
  if (weights.config.unknown_items == UnknownItems::kDrop) known_items_ = &weights.item_ids();
  sort_by_time_ = weights.config.sort_by_time;
}

HistoryCap::Capped HistoryCap::Apply(const Request& request) const {
  const size_t given = request.items.size();
  const bool sorts = sort_by_time_ && !std::ranges::is_sorted(request.timestamps);
  if (known_items_ == nullptr && !sorts && DroppedEvents(given) == 0) return {};

  std::vector<size_t> events;
  events.reserve(given);
  for (size_t event = 0; event < given; ++event) {
    if (known_items_ == nullptr ||
        known_items_->RowOfId(request.items[event]) != IdTable::kUnlisted)
      events.push_back(event);
  }
  if (sorts)
    std::ranges::stable_sort(events, {}, [&](size_t event) { return request.timestamps[event]; });
  const auto chosen = std::span(events).subspan(DroppedEvents(events.size()));

  auto kept = std::make_unique<Request>();
  kept->items = Select(request.items, chosen);
  if (!request.actions.empty()) kept->actions = Select(request.actions, chosen);
  if (request.timestamps.size() == given) kept->timestamps = Select(request.timestamps, chosen);
  return {std::move(kept), given - events.size()};
}

}  // namespace reckv
