#include "hstu/input/id_request.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "hstu/input/request_times.h"

namespace reckv {
namespace {

Status CheckId(const IdTable& table, const char* field, size_t index, int64_t id) {
  if (table.Accepts(id)) return {};
  return InvalidArgument("%s[%d] is %d, out of range for table \"%s\"; use an id from 0 to %d",
                         field, index, id, table.name(), table.rows() - 1);
}

Status CheckIds(const IdTable& table, const char* field, std::span<const int64_t> ids) {
  for (size_t index = 0; index < ids.size(); ++index) {
    if (!table.Accepts(ids[index])) return CheckId(table, field, index, ids[index]);
  }
  return {};
}

Status CheckLengths(const ModelConfig& config, const HistoryCap& cap, const Request& request) {
  if (request.context.size() != config.context_tables.size()) {
    if (config.context_tables.empty()) {
      return InvalidArgument("context has %d ids, but the model has no context table; leave it out",
                             request.context.size());
    }
    return InvalidArgument("context has %d ids; give one for each of the model's tables: %s",
                           request.context.size(), absl::StrJoin(config.context_tables, ", "));
  }
  if (config.action_table && request.actions.size() != request.items.size()) {
    return InvalidArgument("actions has %d ids and items has %d; give one action for each item",
                           request.actions.size(), request.items.size());
  }
  if (!config.action_table && !request.actions.empty()) {
    return InvalidArgument("actions has %d ids, but the model has no action table; leave it out",
                           request.actions.size());
  }
  const int64_t history = config.Tokens(std::ssize(request.items) - cap.DroppedEvents(request));
  if (history > config.max_seq_len) {
    return InvalidArgument(
        "%d history tokens exceed the model's max_seq_len of %d; send fewer, or set "
        "max_history_len",
        history, config.max_seq_len);
  }
  if (request.candidates.size() > kMaxCandidates) {
    return InvalidArgument(
        "candidates has %d ids, over the limit of %d; send them in several requests",
        request.candidates.size(), kMaxCandidates);
  }
  return {};
}

Status CheckRetrieval(const ModelConfig& config, const Request& request) {
  if (config.kind != ModelKind::kRetrieval) {
    if (request.retrieve == 0 && !request.user_vector && !request.exclude_seen) return {};
    return InvalidArgument(
        "retrieve, exclude_seen and user_vector need a retrieval model, and this one ranks; give "
        "candidates");
  }
  if (request.retrieve < 0)
    return InvalidArgument("retrieve is %d; give the number of items to keep", request.retrieve);
  if (request.retrieve > 0 && !request.candidates.empty()) {
    return InvalidArgument("the request has both retrieve and candidates; give one of them");
  }
  if (request.exclude_seen && request.retrieve == 0)
    return InvalidArgument("exclude_seen is set without retrieve; add that");
  if (request.items.empty() && WantsState(request)) {
    return InvalidArgument(
        "items is empty, but a retrieval model starts from the last item; give at least one");
  }
  return {};
}

Status CheckListed(const IdTable& table, const char* field, std::span<const int64_t> ids) {
  for (size_t index = 0; index < ids.size(); ++index) {
    if (table.RowOfId(ids[index]) != IdTable::kUnlisted) continue;
    return InvalidArgument("%s[%d] is %d, which is no item that the model knows; leave it out",
                           field, index, ids[index]);
  }
  return {};
}

Status CheckUnknownItems(const Weights& weights, const HistoryCap& cap, const Request& request) {
  const UnknownItems rule = weights.config.unknown_items;
  if (rule == UnknownItems::kZero) return {};
  const IdTable& items = weights.id_tables[ItemTable(request)];
  if (rule == UnknownItems::kRefuse) {
    RECKV_RETURN_IF_ERROR(CheckListed(items, "items", request.items));
  } else if (WantsState(request) && cap.UnknownEvents(request) == request.items.size()) {
    return InvalidArgument(
        "the model knows none of the history's %d items; give at least one that it was trained on",
        request.items.size());
  }
  return CheckListed(items, "candidates", request.candidates);
}

std::vector<int64_t> Select(std::span<const int64_t> values, std::span<const size_t> indices) {
  std::vector<int64_t> selected;
  selected.reserve(indices.size());
  for (const size_t index : indices) selected.push_back(values[index]);
  return selected;
}

}  // namespace

HistoryCap::HistoryCap(const Options& options, const Weights& weights)
    : HistoryCap(options, weights.config) {
  const ModelConfig& config = weights.config;
  if (config.unknown_items == UnknownItems::kDrop)
    known_items_ = &weights.id_tables[config.context_tables.size()];
  sort_by_time_ = config.sort_by_time;
}

size_t HistoryCap::UnknownEvents(const Request& request) const {
  if (known_items_ == nullptr) return 0;
  return std::ranges::count_if(request.items, [&](int64_t item) {
    return known_items_->RowOfId(item) == IdTable::kUnlisted;
  });
}

Request HistoryCap::Apply(const Request& request) const {
  std::vector<size_t> events;
  events.reserve(request.items.size());
  for (size_t event = 0; event < request.items.size(); ++event) {
    if (known_items_ == nullptr ||
        known_items_->RowOfId(request.items[event]) != IdTable::kUnlisted)
      events.push_back(event);
  }
  if (sort_by_time_ && !request.timestamps.empty())
    std::ranges::stable_sort(events, {}, [&](size_t event) { return request.timestamps[event]; });
  const auto kept = std::span(events).subspan(DroppedEvents(events.size()));

  Request capped = request;
  capped.items = Select(request.items, kept);
  if (!request.actions.empty()) capped.actions = Select(request.actions, kept);
  if (request.timestamps.size() == request.items.size())
    capped.timestamps = Select(request.timestamps, kept);
  return capped;
}

Status CheckRequest(const Weights& weights, const HistoryCap& cap, const Request& request) {
  RECKV_RETURN_IF_ERROR(CheckLengths(weights.config, cap, request));
  if (weights.config.uses_time() || (weights.config.sort_by_time && !request.timestamps.empty()))
    RECKV_RETURN_IF_ERROR(CheckTimes(request));
  RECKV_RETURN_IF_ERROR(CheckRetrieval(weights.config, request));
  if (weights.config.kind == ModelKind::kStack) return {};
  for (size_t i = 0; i < request.context.size(); ++i) {
    RECKV_RETURN_IF_ERROR(CheckId(weights.id_tables[i], "context", i, request.context[i]));
  }
  const IdTable& items = weights.id_tables[ItemTable(request)];
  RECKV_RETURN_IF_ERROR(CheckIds(items, "items", request.items));
  RECKV_RETURN_IF_ERROR(CheckIds(weights.id_tables.back(), "actions", request.actions));
  RECKV_RETURN_IF_ERROR(CheckIds(items, "candidates", request.candidates));
  return CheckUnknownItems(weights, cap, request);
}

std::vector<uint64_t> CacheTokens(const Request& request) {
  std::vector<uint64_t> tokens(HistoryTokens(request));
  for (int32_t position = 0; position < std::ssize(tokens); ++position) {
    tokens[position] = static_cast<uint64_t>(TokenAt(request, position).id);
  }
  return tokens;
}

}  // namespace reckv
