#include "benchmarks/server/told_shape.h"

#include "absl/strings/str_split.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"
#include "hstu/weights/files/model_config.h"

namespace reckv::bench {
namespace {

class ToldShape {
 public:
  explicit ToldShape(const ModelFacts& facts) : facts_(facts) {}

  std::string Text(const std::string& name) const {
    const auto found = facts_.parameters.find(name);
    return found != facts_.parameters.end() ? found->second : "";
  }

  Status ReadInto(Settings& settings, Weights& weights) const {
    ModelConfig& config = weights.config;
    weights.id_tables.clear();
    for (const std::string& rows : List("context_rows")) {
      RECKV_RETURN_IF_ERROR(AddTable("context", rows, weights));
      config.context_tables.emplace_back("context");
    }
    // A log brings its own items, and a table that lists its ids takes any.
    TraceOptions& trace = settings.workload.trace_options;
    trace.any_items = Text("item_rows") == kListed && !settings.workload.trace.empty() &&
                      !trace.fold_ids && trace.candidates == 0;
    RECKV_RETURN_IF_ERROR(AddTable("item", trace.any_items ? "1" : Text("item_rows"), weights));
    if (Text("action_rows").empty()) {
      config.action_table.reset();
    } else {
      RECKV_RETURN_IF_ERROR(AddTable("action", Text("action_rows"), weights));
    }
    for (const std::string& word : List("action_values")) {
      const std::optional<double> value = ParseDecimal(word);
      if (!value) return Unreadable("action_values", word);
      config.action_values.push_back(*value);
    }
    config.max_seq_len = ParseAll<int>(Text("max_seq_len")).value_or(0);
    if (config.max_seq_len < 1 || config.max_seq_len > kMaxSeqLen)
      return Unreadable("max_seq_len", Text("max_seq_len"));
    config.truncate_history = Text("truncate_history") == "true";
    if (facts_.retrieves) config.kind = ModelKind::kRetrieval;
    // The server does not say in which way these two hold, and any way makes the same requests.
    config.positions_from_end = Text("survives_appends") == "false";
    if (facts_.uses_time) config.form.time_buckets = {1};
    return {};
  }

 private:
  // Stands in for the rows of a table whose ids are not its row numbers.
  static constexpr std::string_view kListed = "listed";

  static Status Unreadable(const std::string& name, const std::string& text) {
    return InvalidArgument("the server gives its model's %s as %s; add --model-dir with its folder",
                           name, Quote(text));
  }

  static Status AddTable(const std::string& name, const std::string& text, Weights& weights) {
    if (text == kListed) {
      return InvalidArgument(
          "the workload needs the ids that the model's %s table lists, which a server does not "
          "tell; add --model-dir with the model's folder",
          name);
    }
    const int64_t rows = ParseAll<int64_t>(text).value_or(0);
    if (rows < 1 || rows > IdTable::kMaxRows) return Unreadable(name + "_rows", text);
    weights.id_tables.emplace_back(name, rows);
    return {};
  }

  std::vector<std::string> List(const std::string& name) const {
    return absl::StrSplit(Text(name), ',', absl::SkipEmpty());
  }

  const ModelFacts& facts_;
};

}  // namespace

Status AdoptToldShape(const ModelFacts& facts, Settings& settings, Weights& weights) {
  const ToldShape told(facts);
  for (const char* name : {"page_size", "prefix_cache_min_tokens", "share_prefixes",
                           "offload_codec", "max_history_len", "history_stride", "cpu_math"}) {
    const std::string text = told.Text(name);
    if (text.empty() || settings.chosen.given.contains(name)) continue;
    RECKV_RETURN_IF_ERROR(settings.chosen.options.Set(name, text).At("the server's config"));
  }
  if (!settings.model_dir.empty()) return {};
  if (!told.Text("item_rows").empty()) return told.ReadInto(settings, weights);
  return InvalidArgument(
      "%s does not tell the features and table sizes of %s; add --model-dir with that model's "
      "folder",
      settings.workload.server.url.shown, Quote(facts.name));
}

}  // namespace reckv::bench
