#include "hstu/weights/files/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/config/nearest_name.h"
#include "base/status.h"
#include "hstu/weights/files/model_json.h"

namespace reckv {
namespace {

constexpr int kMaxWidth = 1 << 16;  // Of x, of all heads together, and of a head layer.
constexpr int kMaxLayers = 1024;
constexpr size_t kMaxHeadLayers = 64;
constexpr size_t kMaxContextTables = 1024;
constexpr size_t kMaxActionValues = 1 << 16;
constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxBuckets = 1 << 16;

// Settings of other HSTU implementations. Each is accepted at the one value that RecKV computes.
struct FixedSetting {
  std::string_view key;
  std::string_view value;
  const char* otherwise;
};

constexpr auto kFixedSettings = std::to_array<FixedSetting>({
    {"causal", "true", "non-causal attention"},
    {"is_causal", "true", "non-causal attention"},
    {"disable_contextual_mask", "true", "context that attends to the history"},
    {"contextual_seq_len", "0", "context that attends to the history"},
    {"time_encoding", "false", "time encoding relative to the request"},
    {"use_time_encoding", "false", "time encoding relative to the request"},
    {"num_time_buckets", "0", "time encoding relative to the request"},
});

Status CheckFixedSettings(JsonValue object) {
  for (const auto& [key, value, otherwise] : kFixedSettings) {
    const JsonValue found = object[key];
    const std::string seen = found.number() == 0.0 ? "0" : found.Excerpt();
    if (found.is_absent() || seen == value) continue;
    return InvalidArgument(
        "%s is %s: with %s, later events change earlier K and V, so no cache can be exact; "
        "train the model with %s = %s",
        key, seen, otherwise, key, value);
  }
  return {};
}

// Reads the keys of one object. After an error it gives placeholders, and Finish reports the first.
class Fields {
 public:
  explicit Fields(JsonValue object) : object_(object) {}

  JsonValue Get(const char* key) {
    known_.emplace_back(key);
    return object_[key];
  }
  // Whether an optional key has a value.
  bool Has(const char* key) { return !Get(key).is_null_or_absent(); }

  int Integer(const char* key, int least, int most) {
    return AsInteger(key, Get(key), least, most);
  }
  std::string Name(const char* key) { return AsName(key, Get(key)); }

  bool Boolean(const char* key) {
    const JsonValue value = Get(key);
    return Expect(value.boolean().has_value(), key, value, "true or false") &&
           value.boolean() == true;
  }

  float Positive(const char* key) {
    const JsonValue value = Get(key);
    const double number = value.number().value_or(0);
    const bool valid = number >= 1e-30 && number <= 1e30;
    return Expect(valid, key, value, "a constant above 0") ? static_cast<float>(number) : 1;
  }

  // The index of the key's value among `words`.
  size_t Choice(const char* key, const std::vector<std::string>& words) {
    const JsonValue value = Get(key);
    for (size_t index = 0; index < words.size(); ++index) {
      if (value.string() == words[index]) return index;
    }
    Expect(false, key, value, absl::StrFormat("\"%s\"", absl::StrJoin(words, "\" or \"")));
    return 0;
  }

  JsonValue List(const char* key, size_t least, size_t most) {
    const JsonValue value = Get(key);
    const bool valid = value.is_list() && value.size() >= least && value.size() <= most;
    const std::string wanted = absl::StrFormat("a list of %d to %d entries", least, most);
    return Expect(valid, key, value, wanted) ? value : JsonValue();
  }

  int AsInteger(const std::string& what, JsonValue value, int least, int most) {
    const double number = value.number().value_or(-1);
    const bool valid = number >= least && number <= most && number == std::floor(number);
    const std::string wanted = absl::StrFormat("a whole number from %d to %d", least, most);
    return Expect(valid, what, value, wanted) ? static_cast<int>(number) : least;
  }

  std::string AsName(const std::string& what, JsonValue value) {
    const std::string name(value.string().value_or(""));
    const bool valid = !name.empty() && name.size() <= kMaxNameBytes &&
                       std::ranges::none_of(name, [](unsigned char c) { return c < ' '; });
    return Expect(valid, what, value, "the name of an embedding table") ? name : "";
  }

  bool Expect(bool valid, const std::string& what, JsonValue value, const std::string& wanted) {
    if (!valid && status_.ok()) {
      status_ = value.is_absent()
                    ? InvalidArgument("%s is missing; add it, as %s", what, wanted)
                    : InvalidArgument("%s is %s; it must be %s", what, value.Excerpt(), wanted);
    }
    return valid;
  }

  bool Switch(const char* key) { return Has(key) && Boolean(key); }
  // Whether an optional key has the second of two words.
  bool Is(const char* key, const char* usual, const char* other) {
    return Has(key) && Choice(key, {usual, other}) == 1;
  }

  std::vector<int64_t> Bounds(const char* key) {
    std::vector<int64_t> bounds;
    if (!Has(key)) return bounds;
    const JsonValue list = List(key, 1, kMaxBuckets);
    for (const JsonValue bound : list) {
      const int64_t seconds = bound.natural().value_or(-1);
      const bool valid = seconds >= (bounds.empty() ? 0 : bounds.back());
      if (!Expect(valid, key, list, "a list of whole numbers of seconds, in ascending order"))
        break;
      bounds.push_back(seconds);
    }
    return bounds;
  }

  const Status& status() const { return status_; }

  // An unknown key comes first: it is often the misspelling of one that seems to be missing.
  Status Finish() const {
    for (const JsonValue value : object_) {
      const std::string_view key = value.key();
      if (std::ranges::count(known_, key) == 0 &&
          std::ranges::count(kFixedSettings, key, &FixedSetting::key) == 0)
        return UnknownName("key", key, known_);
    }
    return status_;
  }

 private:
  JsonValue object_;
  std::vector<std::string_view> known_;
  Status status_;
};

void ReadShape(Fields& fields, ModelConfig& config) {
  config.dtype =
      static_cast<DType>(fields.Choice("dtype", {kDTypeNames.begin(), kDTypeNames.end()}));
  config.hidden_size = fields.Integer("hidden_size", 1, kMaxWidth);
  config.num_layers = fields.Integer("num_layers", 1, kMaxLayers);
  config.num_heads = fields.Integer("num_heads", 1, kMaxWidth);
  config.head_dim = fields.Integer("head_dim", 1, kMaxWidth / config.num_heads);
  config.layernorm_epsilon = fields.Positive("layernorm_epsilon");
  config.residual = fields.Boolean("residual");
  config.scaling_seqlen = fields.Positive("scaling_seqlen");
  config.max_seq_len = fields.Integer("max_seq_len", 1, kMaxSeqLen);
}

void ReadLayerForm(Fields& fields, ModelConfig& config) {
  LayerForm& form = config.form;
  form.silu_only_on_u = fields.Is("silu", "uvqk", "u");
  if (fields.Has("attention_scale")) form.attention_scale = fields.Positive("attention_scale");
  if (fields.Has("value_dim")) form.value_dim = fields.Integer("value_dim", 1, config.head_dim);
  form.group_norm = fields.Is("output_norm", "layer", "group");
  form.concat_output = fields.Switch("concat_output");
  if (fields.Has("attention_window"))
    form.window = fields.Integer("attention_window", 0, kMaxSeqLen);
  form.time_buckets = fields.Bounds("time_buckets");
  form.next_time = fields.Is("query_time", "own", "next");
  fields.Expect(!form.next_time || !form.time_buckets.empty(), "query_time",
                fields.Get("query_time"), "left out, since the model has no time_buckets");
}

void ReadInputs(Fields& fields, ModelConfig& config) {
  if (fields.Has("position_buckets")) {
    config.position_buckets = fields.Integer("position_buckets", 0, kMaxSeqLen);
  }
  if (config.format == 1) return;
  config.positions_from_end = fields.Is("positions_from", "start", "end");
  if (fields.Has("embedding_scale")) config.embedding_scale = fields.Positive("embedding_scale");
  config.age_buckets = fields.Bounds("age_buckets");
}

void ReadHead(Fields& fields, ModelConfig& config) {
  for (const JsonValue size : fields.List("head_sizes", 1, kMaxHeadLayers)) {
    config.head_sizes.push_back(fields.AsInteger("an entry of head_sizes", size, 1, kMaxWidth));
  }
  config.head_activation =
      static_cast<Activation>(fields.Choice("head_activation", {"relu", "gelu"}));
}

void ReadTables(Fields& fields, ModelConfig& config) {
  config.item_table = fields.Name("item_table");
  if (fields.Has("action_table")) config.action_table = fields.Name("action_table");
  if (fields.Has("context_tables")) {
    for (const JsonValue name : fields.List("context_tables", 0, kMaxContextTables)) {
      config.context_tables.push_back(fields.AsName("an entry of context_tables", name));
    }
  }
  if (!fields.Has("action_values")) return;
  const JsonValue values = fields.List("action_values", 0, kMaxActionValues);
  for (const JsonValue value : values) {
    fields.Expect(value.number().has_value(), "an entry of action_values", value, "a number");
    config.action_values.push_back(value.number().value_or(0));
  }
  std::vector<double> sorted = config.action_values;
  std::ranges::sort(sorted);
  fields.Expect(std::ranges::adjacent_find(sorted) == sorted.end(), "action_values", values,
                "a list of different numbers");
  fields.Expect(values.size() == 0 || config.action_table, "action_values", values,
                "left out, since the model has no action_table");
}

void ReadRetrieval(Fields& fields, ModelConfig& config) {
  config.normalize_state = fields.Switch("normalize_state");
  config.truncate_history = fields.Switch("truncate_history");
  if (fields.Has("unknown_items")) {
    config.unknown_items =
        static_cast<UnknownItems>(fields.Choice("unknown_items", {"zero", "drop", "refuse"}));
  }
  config.sort_by_time = fields.Switch("sort_by_time");
}

}  // namespace

Result<ModelConfig> ParseModelConfig(std::string_view text) {
  RECKV_ASSIGN_OR_RETURN(const JsonDocument json, ParseModelJson(text));
  RECKV_RETURN_IF_ERROR(CheckFixedSettings(json.root()));

  Fields fields(json.root());
  ModelConfig config;
  config.format = 1 + static_cast<int>(fields.Choice("format", {"reckv-hstu-1", "reckv-hstu-2"}));
  if (config.format > 1) {
    config.kind = static_cast<ModelKind>(fields.Choice("kind", {"ranking", "retrieval", "stack"}));
  }
  RECKV_RETURN_IF_ERROR(fields.status());  // The keys of another format would only confuse.
  ReadShape(fields, config);
  if (config.format > 1) ReadLayerForm(fields, config);
  if (config.kind != ModelKind::kStack) ReadInputs(fields, config);
  if (config.kind == ModelKind::kRanking) ReadHead(fields, config);
  if (config.kind != ModelKind::kStack) ReadTables(fields, config);
  config.normalize_state = config.kind == ModelKind::kRanking;
  if (config.kind == ModelKind::kRetrieval) ReadRetrieval(fields, config);
  RECKV_RETURN_IF_ERROR(fields.Finish());
  return config;
}

}  // namespace reckv
