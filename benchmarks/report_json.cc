// JSON, and CSV with the same fields.
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "benchmarks/report.h"
#include "cli/json.h"

namespace reckv::bench {
namespace {

using Json = nlohmann::ordered_json;

// Without ".0" when it is whole, as it is when every sample did the same.
Json MeanCount(const Row& row, uint64_t total) {
  const uint64_t samples = row.samples_ms.size();
  return total % samples == 0 ? Json(total / samples) : Json(row.PerSample(total));
}

Json RowJson(const Report& report, const Row& row) {
  const Summary summary = Summarize(row.samples_ms);
  const std::optional<double> speed_up = SpeedUp(report, row);
  Json tokens;
  for (const TokenSource& source : kTokenSources) {
    tokens[std::string(source.name)] = MeanCount(row, row.tokens.*source.tokens);
  }
  return {{"scenario", row.scenario.name},
          {"history_len", row.point.history_len},
          {"batch_size", row.point.batch_size},
          {"restore", row.restore},
          {"append_history_len", report.settings.append_history_len},
          {"num_candidates", report.settings.num_candidates},
          {"samples_ms", row.samples_ms},
          {"mean_ms", summary.mean_ms},
          {"min_ms", summary.min_ms},
          {"p50_ms", summary.p50_ms},
          {"p99_ms", summary.p99_ms},
          {"max_ms", summary.max_ms},
          {"speedup", speed_up ? Json(*speed_up) : Json()},
          {"tokens", tokens},
          {"bytes_loaded", MeanCount(row, row.bytes_loaded)},
          {"stall_ms", row.stall_ms()},
          {"max_abs_error", row.max_abs_error},
          {"note", row.note()}};
}

Json MachineJson(const Report& report) {
  return {
      {"device", report.device}, {"io_engine", report.io_engine}, {"direct_io", report.direct_io}};
}

// No cell holds a user's text, so none can be taken for a formula.
std::string CsvCell(const Json& value) {
  if (value.is_null()) return "";
  if (!value.is_string()) return value.dump();
  const auto& text = value.get_ref<const std::string&>();
  if (text.find_first_of(",\"") == std::string::npos) return text;
  return '"' + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + '"';
}

}  // namespace

std::string FormatJson(const Report& report) {
  Json json = MachineJson(report);
  json["model"] = report.model;
  json["options"] = Json::parse(cli::OptionsJson(report.options));
  for (const Row& row : report.rows) json["results"].push_back(RowJson(report, row));
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string FormatCsv(const Report& report) {
  std::string csv;
  for (const Row& row : report.rows) {
    Json fields = RowJson(report, row);
    fields.erase("samples_ms");
    fields.update(MachineJson(report));
    const Json flat = fields.flatten();  // "/tokens/gpu" becomes the column tokens_gpu.
    std::vector<std::string> names;
    std::vector<std::string> cells;
    for (const auto& field : flat.items()) {
      names.push_back(absl::StrReplaceAll(field.key().substr(1), {{"/", "_"}}));
      cells.push_back(CsvCell(field.value()));
    }
    if (csv.empty()) csv = absl::StrJoin(names, ",") + '\n';
    csv += absl::StrJoin(cells, ",") + '\n';
  }
  return csv;
}

}  // namespace reckv::bench
