#include "hstu/input/id_request.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "hstu/input/request_times.h"

namespace reckv {
namespace {

// A request to a retrieval model that wants no state only warms the cache.
bool WantsState(const Request& request) {
  return request.retrieve > 0 || request.user_vector || !request.candidates.empty();
}

Status CheckId(const IdTable& table, const char* field, size_t index, int64_t id) {
  if (table.Accepts(id)) return {};
  return InvalidArgument("%s[%d] is %d, out of range for table \"%s\"; use an id from 0 to %d",
                         field, index, id, table.name(), table.rows() - 1);
}

Status CheckIds(const IdTable& table, const char* field, std::span<const int64_t> ids) {
  if (table.AcceptsAll(ids)) return {};
  for (size_t index = 0; index < ids.size(); ++index)
    RECKV_RETURN_IF_ERROR(CheckId(table, field, index, ids[index]));
  return {};
}

Status CheckLengths(const ModelConfig& config, const Request& request) {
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

Status CheckRequest(const Weights& weights, const Request& request) {
  const ModelConfig& config = weights.config;
  RECKV_RETURN_IF_ERROR(CheckLengths(config, request));
  if (config.uses_time() || (config.sort_by_time && !request.timestamps.empty()))
    RECKV_RETURN_IF_ERROR(CheckTimes(request.items.size(), request.timestamps, request.time));
  RECKV_RETURN_IF_ERROR(CheckRetrieval(config, request));
  for (size_t i = 0; i < request.context.size(); ++i) {
    RECKV_RETURN_IF_ERROR(CheckId(weights.id_tables[i], "context", i, request.context[i]));
  }
  const IdTable& items = weights.item_ids();
  RECKV_RETURN_IF_ERROR(CheckIds(items, "items", request.items));
  RECKV_RETURN_IF_ERROR(CheckIds(weights.id_tables.back(), "actions", request.actions));
  RECKV_RETURN_IF_ERROR(CheckIds(items, "candidates", request.candidates));
  if (config.unknown_items == UnknownItems::kZero) return {};
  if (config.unknown_items == UnknownItems::kRefuse)
    RECKV_RETURN_IF_ERROR(CheckListed(items, "items", request.items));
  return CheckListed(items, "candidates", request.candidates);
}

// `events` is `request`, or what a cap has kept of it.
PreparedRequest WithEvents(const ModelConfig& config, const Request& request,
                           const Request& events) {
  PreparedRequest prepared = {
      .user = request.user,
      .inputs = IdInputs{request.context, events.items, events.actions, request.candidates},
      .history_tokens = static_cast<int32_t>(config.Tokens(std::ssize(events.items))),
      .candidates = request.candidates.size(),
      .given = &request};
  SetTimes(config, events.timestamps, request.time, prepared);
  return prepared;
}

}  // namespace

Result<PreparedRequest> PrepareIds(const Weights& weights, const HistoryCap& cap,
                                   const Request& request) {
  const ModelConfig& config = weights.config;
  RECKV_RETURN_IF_ERROR(CheckRequest(weights, request));
  auto [kept, unknown_events] = cap.Apply(request);
  const Request& events = kept ? *kept : request;
  if (const int64_t tokens = config.Tokens(std::ssize(events.items)); tokens > config.max_seq_len) {
    return InvalidArgument(
        "%d history tokens exceed the model's max_seq_len of %d; send fewer, or set "
        "max_history_len",
        tokens, config.max_seq_len);
  }
  const bool retrieves = config.kind == ModelKind::kRetrieval;
  if (retrieves && events.items.empty() && WantsState(request)) {
    return InvalidArgument(
        "the model knows none of the history's %d items; give at least one that it was trained on",
        request.items.size());
  }

  PreparedRequest prepared = WithEvents(config, request, events);
  prepared.dropped_events = request.items.size() - unknown_events - events.items.size();
  prepared.kept_events = std::move(kept);
  prepared.unknown_events = unknown_events;
  if (retrieves) DetachLastItem(config, WantsState(request), prepared);
  return prepared;
}

PreparedRequest TrustIds(const ModelConfig& config, const Request& request) {
  return WithEvents(config, request, request);
}

void DetachLastItem(const ModelConfig& config, bool wanted, PreparedRequest& request) {
  auto& ids = std::get<IdInputs>(request.inputs);
  if (ids.items.empty()) return;
  ids.candidates = ids.items.last(wanted ? 1 : 0);
  ids.items = ids.items.first(ids.items.size() - 1);
  if (!ids.actions.empty()) ids.actions = ids.actions.first(ids.items.size());
  request.history_tokens -= config.tokens_per_event();
  request.candidates = ids.candidates.size();
  request.last_token_is_candidate = wanted;
}

}  // namespace reckv
