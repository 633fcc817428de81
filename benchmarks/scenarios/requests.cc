#include "benchmarks/scenarios/requests.h"

#include <random>
#include <utility>

#include "absl/strings/str_format.h"

namespace reckv::bench {
namespace {

SweepPoint MakePoint(const Settings& settings, const ModelConfig& config, int history_len,
                     int batch_size) {
  const int floor = settings.chosen.options.prefix_cache_min_tokens;
  const int page_size = settings.chosen.options.page_size;
  const int64_t tokens = config.CacheableTokens(history_len);
  const int64_t whole = tokens - tokens % page_size;
  const int events = history_len + settings.append_history_len;
  SweepPoint point{history_len, batch_size,
                   config.CacheableTokens(events) + (config.kind == ModelKind::kRetrieval ? 1 : 0)};
  if (tokens == 0) {
    point.why_uncached = "the history is empty";
  } else if (tokens < floor) {
    point.why_uncached = absl::StrFormat(
        "the history's %d tokens are under the reuse floor (prefix_cache_min_tokens is %d)", tokens,
        floor);
  } else if (whole == 0) {
    point.why_uncached = absl::StrFormat(
        "the history's %d tokens fill no whole page (page_size is %d)", tokens, page_size);
  } else if (whole < floor) {
    point.why_uncached = absl::StrFormat(
        "the history's whole pages hold %d tokens, under the reuse floor (prefix_cache_min_tokens "
        "is %d)",
        whole, floor);
  } else {
    point.cached_tokens = whole;
    point.unread_tokens = UnreadTokens(config, whole, page_size);
  }
  return point;
}

}  // namespace

std::vector<SweepPoint> SweepPoints(const Settings& settings, const ModelConfig& config) {
  std::vector<SweepPoint> points;
  for (const int history_len : settings.history_lens) {
    for (const int batch_size : settings.batch_sizes) {
      points.push_back(MakePoint(settings, config, history_len, batch_size));
    }
  }
  return points;
}

Request MakeRequest(const Weights& shape, uint64_t seed, uint32_t index, int events,
                    int candidates) {
  std::seed_seq seeds{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32), index};
  std::mt19937_64 random(seeds);
  bool first = true;
  const auto draw = [&](const IdTable& table) {
    return table.IdOfRow((std::exchange(first, false) ? index : random()) % table.rows());
  };
  Request request = {.user = index};
  for (size_t table = 0; table < shape.config.context_tables.size(); ++table) {
    request.context.push_back(draw(shape.id_tables[table]));
  }
  for (int event = 0; event < events; ++event) {
    request.items.push_back(draw(shape.item_ids()));
    if (shape.config.action_table) request.actions.push_back(draw(shape.id_tables.back()));
  }
  InventTimes(shape.config, 0, request);
  request.candidates.resize(candidates);
  for (int64_t& candidate : request.candidates) candidate = draw(shape.item_ids());
  return request;
}

}  // namespace reckv::bench
