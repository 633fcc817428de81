#include "serving/server/repository/model_parameters.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "hstu/model.h"

namespace reckv::serving {
namespace {

// The number of rows says which ids a table takes only if they are its row numbers.
std::string RowsOfTables(std::span<const IdTable> tables) {
  return absl::StrJoin(tables, ",", [](std::string* text, const IdTable& table) {
    *text += table.listed_ids().empty() ? absl::StrCat(table.rows()) : "listed";
  });
}

}  // namespace

std::vector<Parameter> DescribeParameters(const Model& model, const Options& options) {
  const Weights& weights = ModelCore::Of(model)->loaded().weights();
  const ModelConfig& config = weights.config;
  const std::span<const IdTable> tables = weights.id_tables;
  const size_t items = config.context_tables.size();
  const auto word = [](bool on) { return on ? "true" : "false"; };
  const auto append_value = [](std::string* text, double value) { AppendJsonNumber(value, *text); };
  std::vector<Parameter> parameters = {
      {"context_rows", RowsOfTables(tables.first(items))},
      {"item_rows", RowsOfTables(tables.subspan(items, 1))},
      {"action_rows", RowsOfTables(tables.subspan(items + 1))},
      {"action_values", absl::StrJoin(config.action_values, ",", append_value)},
      {"max_seq_len", absl::StrCat(config.max_seq_len)},
      {"truncate_history", word(config.truncate_history)},
      {"survives_appends", word(config.survives_appends())},
      {"page_size", absl::StrCat(options.page_size)},
      {"prefix_cache_min_tokens", absl::StrCat(options.prefix_cache_min_tokens)},
      {"share_prefixes", word(options.share_prefixes)},
      {"max_history_len", absl::StrCat(options.max_history_len)},
      {"history_stride", absl::StrCat(options.history_stride)}};
  for (const OptionInfo& option : DescribeOptions(options)) {
    if (option.name == "offload_codec")
      parameters.push_back({"offload_codec", std::get<std::string>(option.value)});
  }
  if (model.device() == "cpu") parameters.push_back({"cpu_math", std::string(model.cpu_math())});
  return parameters;
}

}  // namespace reckv::serving
