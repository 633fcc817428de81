#include "hstu/input/history_cap.h"

#include <algorithm>
#include <span>
#include <vector>

#include "base/format.h"

namespace reckv {
namespace {

std::vector<int64_t> Select(std::span<const int64_t> values, std::span<const size_t> indices) {
  std::vector<int64_t> selected;
  selected.reserve(indices.size());
  for (const size_t index : indices) selected.push_back(values[index]);
  return selected;
}

size_t UsualStride(size_t events) { return std::max<size_t>(events / 8, 1); }

std::string SlidingWarning(const Options& options, const ModelConfig& config, size_t events) {
  const size_t stride = UsualStride(events);
  if (stride == 1) return {};
  const size_t fewest = events - stride + 1;
  const bool under_floor =
      config.CacheableTokens(static_cast<int64_t>(fewest)) < options.prefix_cache_min_tokens;
  return Formatted(
      "a history is longer than the %d events that the model keeps (max_seq_len, or RecTools' "
      "session_max_len), so each new event drops the oldest and all are computed again. The scores "
      "are still right. For reuse, train with a greater length, or set history_stride to %d%s: the "
      "model then sees only the last %d to %d events of such a history, which changes its scores",
      events, stride, under_floor ? " and prefix_cache_min_tokens to 0" : "", fewest, events);
}

}  // namespace

HistoryCap::HistoryCap(const Options& options)
    : events_(options.max_history_len),
      stride_(options.history_stride > 0 ? options.history_stride : UsualStride(events_)) {}

HistoryCap::HistoryCap(const Options& options, const ModelConfig& config) : HistoryCap(options) {
  const auto most = static_cast<size_t>(std::max<int64_t>(config.max_events(), 1));
  if (!config.truncate_history || (events_ > 0 && events_ <= most)) return;
  events_ = most;
  stride_ = std::clamp<size_t>(options.history_stride, 1, most);
  if (options.history_stride == 0 && config.survives_appends())
    warning_ = SlidingWarning(options, config, most);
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
