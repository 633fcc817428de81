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
  const char* key;
  Json value;
  const char* otherwise;
};

Status CheckFixedSettings(Json& object) {
  constexpr const char* kNonCausal = "non-causal attention";
  constexpr const char* kTimed = "time encoding relative to the request";
  const std::array<FixedSetting, 7> settings = {{
      {"causal", true, kNonCausal},
      {"is_causal", true, kNonCausal},
      {"disable_contextual_mask", true, "context that attends to the history"},
      {"contextual_seq_len", 0, "context that attends to the history"},
      {"time_encoding", false, kTimed},
      {"use_time_encoding", false, kTimed},
      {"num_time_buckets", 0, kTimed},
  }};
  for (const auto& [key, value, otherwise] : settings) {
    if (const auto found = object.find(key); found != object.end() && *found != value) {
      return InvalidArgument(
          "%s is %s: with %s, later events change earlier K and V, so no cache can be exact; "
          "train the model with %s = %s",
          key, Excerpt(*found), otherwise, key, Excerpt(value));
    }
    object.erase(key);
  }
  return {};
}

// Reads the keys of one object. After an error it gives placeholders, and Finish reports the first.
class Fields {
 public:
  explicit Fields(const Json& object) : object_(object) {}

  // Whether an optional key has a value.
  bool Has(const char* key) {
    known_.emplace_back(key);
    return object_.contains(key) && !object_[key].is_null();
  }

  int Integer(const char* key, int least, int most) {
    return AsInteger(key, Get(key), least, most);
  }
  std::string Name(const char* key) { return AsName(key, Get(key)); }

  bool Boolean(const char* key) {
    const Json& value = Get(key);
    return Expect(value.is_boolean(), key, value, "true or false") && value.get<bool>();
  }

  float Positive(const char* key) {
    const Json& value = Get(key);
    const double number = value.is_number() ? value.get<double>() : 0;
    const bool valid = number >= 1e-30 && number <= 1e30;
    return Expect(valid, key, value, "a constant above 0") ? static_cast<float>(number) : 1;
  }

  // The index of the key's value among `words`.
  size_t Choice(const char* key, const std::vector<std::string>& words) {
    const Json& value = Get(key);
    for (size_t index = 0; index < words.size(); ++index) {
      if (value == words[index]) return index;
    }
    Expect(false, key, value, absl::StrFormat("\"%s\"", absl::StrJoin(words, "\" or \"")));
    return 0;
  }

  const Json& List(const char* key, size_t least, size_t most) {
    const Json& value = Get(key);
    const bool valid = value.is_array() && value.size() >= least && value.size() <= most;
    const std::string wanted = absl::StrFormat("a list of %d to %d entries", least, most);
    return Expect(valid, key, value, wanted) ? value : null_;
  }

  int AsInteger(const std::string& what, const Json& value, int least, int most) {
    const double number = value.is_number() ? value.get<double>() : -1;
    const bool valid = number >= least && number <= most && number == std::floor(number);
    const std::string wanted = absl::StrFormat("a whole number from %d to %d", least, most);
    return Expect(valid, what, value, wanted) ? static_cast<int>(number) : least;
  }

  std::string AsName(const std::string& what, const Json& value) {
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    const bool valid = !name.empty() && name.size() <= kMaxNameBytes &&
                       std::ranges::none_of(name, [](unsigned char c) { return c < ' '; });
    return Expect(valid, what, value, "the name of an embedding table") ? name : "";
  }

  bool Expect(bool valid, const std::string& what, const Json& value, const std::string& wanted) {
    if (!valid && status_.ok()) {
      status_ = &value == &null_
                    ? InvalidArgument("%s is missing; add it, as %s", what, wanted)
                    : InvalidArgument("%s is %s; it must be %s", what, Excerpt(value), wanted);
    }
    return valid;
  }

  bool Switch(const char* key, bool otherwise = false) {
    return Has(key) ? Boolean(key) : otherwise;
  }
  // Whether an optional key has the second of two words.
  bool Is(const char* key, const char* usual, const char* other) {
    return Has(key) && Choice(key, {usual, other}) == 1;
  }

  std::vector<int64_t> Bounds(const char* key) {
    std::vector<int64_t> bounds;
    if (!Has(key)) return bounds;
    const Json& list = List(key, 1, kMaxBuckets);
    for (const Json& bound : list) {
      const bool valid = bound.is_number_unsigned() && bound.get<uint64_t>() <= INT64_MAX &&
                         (bounds.empty() || bound.get<int64_t>() >= bounds.back());
      if (!Expect(valid, key, list, "a list of whole numbers of seconds, in ascending order"))
        break;
      bounds.push_back(bound.get<int64_t>());
    }
    return bounds;
  }

  const Status& status() const { return status_; }

  // An unknown key comes first: it is often the misspelling of one that seems to be missing.
  Status Finish() const {
    for (auto entry = object_.begin(); entry != object_.end(); ++entry) {
      if (std::ranges::find(known_, entry.key()) != known_.end()) continue;
      return InvalidArgument("unknown key %s; %s", Excerpt(entry.key()),
                             SuggestName(entry.key(), known_));
    }
    return status_;
  }

 private:
  const Json& Get(const char* key) {
    known_.emplace_back(key);
    return object_.contains(key) ? object_[key] : null_;
  }

  const Json& object_;
  const Json null_;
  std::vector<std::string_view> known_;
  Status status_;
};

void ReadShape(Fields& fields, ModelConfig& config) {
  constexpr std::array kDTypes = {DType::kBf16, DType::kFp16, DType::kFp32};
  config.dtype = kDTypes[fields.Choice("dtype", {"bf16", "fp16", "fp32"})];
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
  fields.Expect(!form.next_time || !form.time_buckets.empty(), "query_time", "next",
                "left out, since the model has no time_buckets");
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
  constexpr std::array kActivations = {Activation::kRelu, Activation::kGelu};
  for (const Json& size : fields.List("head_sizes", 1, kMaxHeadLayers)) {
    config.head_sizes.push_back(fields.AsInteger("an entry of head_sizes", size, 1, kMaxWidth));
  }
  config.head_activation = kActivations[fields.Choice("head_activation", {"relu", "gelu"})];
}

void ReadTables(Fields& fields, ModelConfig& config) {
  config.item_table = fields.Name("item_table");
  if (fields.Has("action_table")) config.action_table = fields.Name("action_table");
  if (fields.Has("context_tables")) {
    for (const Json& name : fields.List("context_tables", 0, kMaxContextTables)) {
      config.context_tables.push_back(fields.AsName("an entry of context_tables", name));
    }
  }
  if (!fields.Has("action_values")) return;
  const Json& values = fields.List("action_values", 0, kMaxActionValues);
  for (const Json& value : values) {
    if (fields.Expect(value.is_number(), "an entry of action_values", value, "a number")) {
      config.action_values.push_back(value.get<double>());
    }
  }
  std::vector<double> sorted = config.action_values;
  std::ranges::sort(sorted);
  fields.Expect(std::ranges::adjacent_find(sorted) == sorted.end(), "action_values", values,
                "a list of different numbers");
  fields.Expect(values.empty() || config.action_table, "action_values", values,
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
  RECKV_ASSIGN_OR_RETURN(Json object, ParseJsonObject(text));
  RECKV_RETURN_IF_ERROR(CheckFixedSettings(object));

  Fields fields(object);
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
