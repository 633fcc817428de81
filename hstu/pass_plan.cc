#include "hstu/pass_plan.h"

#include <algorithm>

#include "hstu/request.h"

namespace reckv {

PassPlan MakePassPlan(const Weights& weights, std::span<const RequestWork> batch) {
  PassPlan plan;
  const int32_t last_position_row = std::max(weights.config.position_buckets - 1, 0);
  const auto add_row = [&](Token token, int32_t position) {
    plan.inputs.push_back({.table_row = weights.id_tables[token.table].RowOfId(token.id),
                           .table = token.table,
                           .position_row = std::min(position, last_position_row)});
  };

  for (const RequestWork& work : batch) {
    const auto first_page = static_cast<int32_t>(plan.pages.size());
    plan.pages.insert(plan.pages.end(), work.pages.begin(), work.pages.end());
    for (const auto [begin, end] : work.compute) {
      if (begin == end) continue;
      plan.runs.push_back({plan.rows(), end - begin, begin, first_page, /*candidates=*/false});
      for (int32_t position = begin; position < end; ++position) {
        add_row(TokenAt(*work.request, position), position);
      }
    }
  }
  plan.history_rows = plan.rows();

  int32_t first_page = 0;
  for (const RequestWork& work : batch) {
    const Request& request = *work.request;
    const int32_t position = HistoryTokens(request);
    if (const auto rows = static_cast<int32_t>(request.candidates.size()); rows > 0) {
      plan.runs.push_back({plan.rows(), rows, position, first_page, /*candidates=*/true});
    }
    for (const int64_t id : request.candidates) add_row({ItemTable(request), id}, position);
    first_page += static_cast<int32_t>(work.pages.size());
  }
  return plan;
}

uint64_t RowBytes(const ModelConfig& config) {
  // x and its norm, then u, q and one layer's K and V, as floats; then padding and the plan.
  const uint64_t hidden = config.hidden_size;
  const uint64_t width = config.attention_width();
  return (hidden + std::max(hidden, width) + 4 * width) * sizeof(float) + 512;
}

size_t RequestsInNextPass(const ModelConfig& config, std::span<const RequestWork> batch,
                          uint64_t max_pass_bytes) {
  uint64_t rows = 0;
  for (size_t count = 0; count < batch.size(); ++count) {
    rows += batch[count].request->candidates.size();
    for (const TokenRange& range : batch[count].compute) rows += range.end - range.begin;
    if (count > 0 && rows * RowBytes(config) > max_pass_bytes) return count;
  }
  return batch.size();
}

}  // namespace reckv
