// A request's history as tokens: its context, then each item followed by its action.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/units.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"

namespace reckv {

inline constexpr size_t kMaxCandidates = size_t{1} << 22;  // In one request.

// Chooses the events that the layers see, by Options::max_history_len and history_stride and by the
// model's own rules.
class HistoryCap {
 public:
  explicit HistoryCap(const Options& options)
      : events_(options.max_history_len),
        stride_(options.history_stride > 0 ? options.history_stride
                                           : std::max<size_t>(events_ / 8, 1)) {}

  // A model that truncates sees the latest events that fit, unless the options keep fewer.
  HistoryCap(const Options& options, const ModelConfig& config) : HistoryCap(options) {
    const auto most = static_cast<size_t>(std::max<int64_t>(config.max_events(), 1));
    if (!config.truncate_history || (events_ > 0 && events_ <= most)) return;
    events_ = most;
    stride_ = std::clamp<size_t>(options.history_stride, 1, most);
  }

  // This form also applies the model's unknown_items and sort_by_time. It borrows `weights`.
  HistoryCap(const Options& options, const Weights& weights);

  // The fewest whole strides that bring the history within the cap.
  size_t DroppedEvents(size_t events) const {
    return events_ == 0 || events <= events_ ? 0 : RoundUp(events - events_, stride_);
  }
  // Counts the events that are dropped because the model does not know their items.
  size_t UnknownEvents(const Request& request) const;
  // Counts the unknown events, and then the oldest of the rest that exceed the cap.
  size_t DroppedEvents(const Request& request) const {
    const size_t unknown = UnknownEvents(request);
    return unknown + DroppedEvents(request.items.size() - unknown);
  }
  // The request without its dropped events.
  Request Apply(const Request& request) const;

 private:
  size_t events_;
  size_t stride_;
  const IdTable* known_items_ = nullptr;  // It is null unless the model drops unknown items.
  bool sort_by_time_ = false;
};

// Checks every id, and the length that `cap` leaves. Everything below takes only requests that have
// passed this and have been capped.
Status CheckRequest(const Weights& weights, const HistoryCap& cap, const Request& request);

// Says which request an error is about, if the batch has several.
inline Status AtRequest(const Status& error, size_t index, size_t batch_size) {
  return batch_size == 1 ? error : error.At("batch[" + std::to_string(index) + ']');
}

inline int32_t HistoryTokens(const Request& request) {
  return static_cast<int32_t>(request.context.size() + request.items.size() +
                              request.actions.size());
}

// Of a request to a retrieval model. Otherwise it only warms the cache.
inline bool WantsState(const Request& request) {
  return request.retrieve > 0 || request.user_vector || !request.candidates.empty();
}

struct Token {
  int32_t table;  // Index into Weights::embeddings.
  int64_t id;
};

inline int32_t ItemTable(const Request& request) {
  return static_cast<int32_t>(request.context.size());
}

inline Token TokenAt(const Request& request, int32_t position) {
  const int32_t item_table = ItemTable(request);
  if (position < item_table) return {position, request.context[position]};
  const int32_t index = position - item_table;
  if (request.actions.empty()) return {item_table, request.items[index]};
  if (index % 2 == 0) return {item_table, request.items[index / 2]};
  return {item_table + 1, request.actions[index / 2]};
}

// The history's ids. A position implies its table, so the bare ids are unambiguous.
std::vector<uint64_t> CacheTokens(const Request& request);

}  // namespace reckv
