// A seeded model, and a release that changes one thing about it. What that change may cost follows
// from the documented rules, and from none of the code that makes keys.
#pragma once

#include <array>
#include <numeric>
#include <random>
#include <utility>

#include "absl/strings/match.h"
#include "hstu/weights/files/model_config.h"
#include "tests/support/checkpoint.h"
#include "tests/support/status.h"

namespace reckv {

class RandomRelease {
 public:
  // Every table has the ids below this at first. One that lists them has kFarId in place of
  // kUnknownId.
  static constexpr int64_t kIds = 12;
  static constexpr int64_t kUnknownId = 5;
  static constexpr int64_t kFarId = 1'000'000'007;

  enum class Cost : uint8_t {
    kRows,   // Only the tokens whose rows differ.
    kTrunk,  // Every block.
    kShape,  // The blocks do not even fit the same cache.
  };

  explicit RandomRelease(uint64_t seed) : random_(seed) {
    kind_ = std::array{kFormat1, kRanking, kRetrieval, kStack}[seed % 4];
    layers_ = 1 + static_cast<int>(Below(3));
    before.config["num_layers"] = std::to_string(layers_);
    SetKind(before);
    for (const Setting& setting : Settings()) {
      if (Has(setting)) before.config[setting.key] = setting.values[Below(2)];
    }
    if (kind_ != kFormat1 && Below(2) == 0) {
      before.config.erase("time_buckets");
      before.config.erase("query_time");
    }
    Fit(before);
    for (const std::string& table : ConfigOf(before).tables()) {
      if (Below(2) == 0) continue;
      std::vector<int64_t>& ids = before.ids[table] = Iota(kIds);
      ids[kUnknownId] = kFarId;
      std::ranges::shuffle(ids, random_);
    }

    after = before;
    const size_t choice = Below(kind_ == kStack ? 6 : 10);
    if (choice < 2) {
      ChangeSetting();
    } else if (choice < 4) {
      ChangeTensor();
    } else if (choice < 5) {
      ChangeLastProjection();
    } else if (choice < 6) {
      Below(2) == 0 ? Retype() : ChangeKind();
    } else {
      ChangeTable();
    }
  }

  static ModelConfig ConfigOf(const Checkpoint& model) {
    return Must(ParseModelConfig(model.ConfigText()));
  }

  Checkpoint before;
  Checkpoint after;
  std::string change;  // It starts with the name of what changed.
  Cost cost = Cost::kRows;

 private:
  // Each is a bit, so that a setting can name the kinds that have it.
  static constexpr int kFormat1 = 1, kRanking = 2, kRetrieval = 4, kStack = 8;
  static constexpr int kAny = 15, kFormat2 = 14, kHeaded = 3, kIded = 7, kIded2 = 6;

  struct Setting {
    const char* key;
    std::array<const char*, 2> values;
    int kinds;
    Cost cost;
    bool acts_in_attention = false;  // Then the K and V of a model with one layer never see it.
  };

  static std::vector<Setting> Settings() {
    using enum Cost;
    return {{"dtype", {R"("bf16")", R"("fp32")"}, kAny, kShape},
            {"hidden_size", {"8", "12"}, kAny, kShape},
            {"num_heads", {"1", "2"}, kAny, kShape},
            {"head_dim", {"16", "24"}, kAny, kShape},
            {"layernorm_epsilon", {"1e-5", "1e-3"}, kAny, kTrunk},
            {"residual", {"true", "false"}, kAny, kTrunk, true},
            {"scaling_seqlen", {"8", "16"}, kAny, kTrunk, true},
            {"max_seq_len", {"64", "100"}, kAny, kRows},
            {"position_buckets", {"0", "40"}, kIded, kTrunk},
            {"head_sizes", {"[2]", "[5, 1]"}, kHeaded, kRows},
            {"head_activation", {R"("relu")", R"("gelu")"}, kHeaded, kRows},
            {"action_table", {"null", R"("action")"}, kIded, kTrunk},
            {"context_tables", {"[]", R"(["user", "city"])"}, kIded, kTrunk},
            {"silu", {R"("uvqk")", R"("u")"}, kFormat2, kTrunk},
            {"attention_scale", {"null", "0.3"}, kFormat2, kTrunk, true},
            {"value_dim", {"null", "3"}, kFormat2, kTrunk, true},
            {"output_norm", {R"("layer")", R"("group")"}, kFormat2, kTrunk, true},
            {"concat_output", {"false", "true"}, kFormat2, kTrunk, true},
            {"attention_window", {"0", "9"}, kFormat2, kTrunk, true},
            {"time_buckets", {"[1, 20]", "[2, 20]"}, kFormat2, kTrunk},
            {"query_time", {R"("own")", R"("next")"}, kFormat2, kTrunk},
            {"embedding_scale", {"null", "2"}, kIded2, kTrunk},
            {"positions_from", {R"("start")", R"("end")"}, kIded2, kTrunk},
            {"age_buckets", {"null", "[10, 30]"}, kIded2, kTrunk},
            {"normalize_state", {"false", "true"}, kRetrieval, kRows},
            {"truncate_history", {"false", "true"}, kRetrieval, kRows},
            {"sort_by_time", {"false", "true"}, kRetrieval, kRows}};
  }

  bool Has(const Setting& setting) const { return (setting.kinds & kind_) != 0; }
  size_t Below(size_t limit) { return random_() % limit; }
  template <typename Range>
  auto& Any(Range& range) {
    return *std::next(range.begin(), static_cast<ptrdiff_t>(Below(range.size())));
  }
  static std::vector<int64_t> Iota(int64_t count) {
    std::vector<int64_t> values(count);
    std::iota(values.begin(), values.end(), 0);
    return values;
  }
  // Every type holds these exactly. None is zero, so changing its sign changes it.
  float Value() { return static_cast<float>(2 * static_cast<int>(Below(64)) - 63) / 128; }

  void SetKind(Checkpoint& model) const {
    model.config["format"] = kind_ == kFormat1 ? R"("reckv-hstu-1")" : R"("reckv-hstu-2")";
    if (kind_ != kStack) model.config["item_table"] = R"("item")";
    if (kind_ == kFormat1) return;
    model.config["kind"] = kind_ == kRanking     ? R"("ranking")"
                           : kind_ == kRetrieval ? R"("retrieval")"
                                                 : R"("stack")";
  }

  // Gives `model` the tensors that its config calls for, and keeps those that it has.
  void Fit(Checkpoint& model) {
    const ModelConfig config = ConfigOf(model);
    const int64_t hidden = config.hidden_size;
    const int64_t width = config.attention_width();
    const std::map<std::string, Checkpoint::Matrix> had = std::exchange(model.tensors, {});
    const auto want = [&](const std::string& name, const std::vector<int64_t>& shape,
                          float mean = 0) {
      Checkpoint::Matrix& matrix = model.tensors[name];
      if (had.contains(name) && had.at(name).shape == shape) return void(matrix = had.at(name));
      matrix = {shape, std::vector<float>(shape.size() == 1 ? shape[0] : shape[0] * shape[1]),
                static_cast<DType>(Below(3))};
      for (float& value : matrix.values) value = mean + Value();
    };
    const auto pair = [&](const std::string& name, const std::vector<int64_t>& shape) {
      want(name + ".weight", shape, shape.size() == 1 ? 1 : 0);
      want(name + ".bias", {shape[0]});
    };
    const std::vector<std::string> tables = config.tables();
    for (const std::string& table : tables) {
      const std::string name = Checkpoint::TableTensor(table);
      want(name, {had.contains(name) ? had.at(name).rows() : kIds, hidden});
    }
    std::erase_if(model.ids, [&](auto& ids) { return std::ranges::count(tables, ids.first) == 0; });
    if (config.position_buckets > 0) want("positions.weight", {config.position_buckets, hidden});
    if (!config.age_buckets.empty()) want("ages.weight", {3, hidden});
    for (int layer = 0; layer < config.num_layers; ++layer) {
      const std::string prefix = absl::StrCat("layers.", layer, ".");
      pair(prefix + "input_norm", {hidden});
      pair(prefix + "uvqk", {4 * width, hidden});
      pair(prefix + "output_norm", {width});
      want(prefix + "proj.weight", {hidden, config.projected_width()});
      if (before.config.at("format") == R"("reckv-hstu-1")") continue;
      want(prefix + "proj.bias", {hidden});
      want(prefix + "position_bias", {config.num_heads, 6});
      if (!config.form.time_buckets.empty()) want(prefix + "time_bias", {1, 3});
    }
    int64_t inputs = hidden;
    for (size_t i = 0; i < config.head_sizes.size(); inputs = config.head_sizes[i++])
      pair(absl::StrCat("head.", i), {config.head_sizes[i], inputs});
    if (config.kind == ModelKind::kRetrieval)
      pair("catalogue", {model.tensors.at("embeddings.item.weight").rows(), hidden});
  }

  void ChangeSetting() {
    std::vector<Setting> settings = Settings();
    std::erase_if(settings, [&](const Setting& one) { return !before.config.contains(one.key); });
    const Setting& setting = Any(settings);
    std::string& value = after.config[change = setting.key];
    value = setting.values[value == setting.values[0] ? 1 : 0];
    cost = setting.acts_in_attention && layers_ == 1 ? Cost::kRows : setting.cost;
    Fit(after);
  }

  std::string LastLayer() const { return absl::StrCat("layers.", layers_ - 1, "."); }

  void ChangeTensor() {
    auto& [name, matrix] = Any(after.tensors);
    const size_t index = Below(matrix.values.size());
    matrix.values[index] *= -1;
    change = name;
    bool feeds = absl::StartsWith(name, "positions.") || absl::StartsWith(name, "ages.") ||
                 absl::StartsWith(name, "layers.");
    if (absl::StartsWith(name, LastLayer())) {
      const size_t quarter = 4 * index / matrix.values.size();  // They are U, V, Q and K.
      feeds = absl::StrContains(name, "input_norm") ||
              (absl::StrContains(name, "uvqk") && quarter % 2 == 1);
    }
    if (feeds) cost = Cost::kTrunk;
  }

  // A channel that is this large in U or Q changes how int16 is best balanced.
  void ChangeLastProjection() {
    Checkpoint::Matrix& matrix = after.tensors.at(change = LastLayer() + "uvqk.weight");
    const auto quarter = static_cast<int64_t>(Below(4));
    const size_t column = Below(matrix.columns());
    for (int64_t row = 0; row < matrix.rows() / 4; ++row)
      matrix.values[(quarter * matrix.rows() / 4 + row) * matrix.columns() + column] *= 16;
    if (quarter % 2 == 1) cost = Cost::kTrunk;
  }

  void Retype() {
    change = "the tensors' types";
    for (auto& [name, matrix] : after.tensors) matrix.dtype = static_cast<DType>(Below(3));
  }

  // A ranker and a retrieval model count their positions from different ends.
  void ChangeKind() {
    if (kind_ == kStack || ConfigOf(before).positions_from_end) return Retype();
    change = "kind";
    kind_ = kind_ == kRanking ? kRetrieval : kRanking;
    SetKind(after);
    for (const Setting& setting : Settings()) {
      if (!Has(setting)) after.config.erase(setting.key);
      if (Has(setting) && setting.cost == Cost::kRows)
        after.config.emplace(setting.key, setting.values[0]);
    }
    Fit(after);
  }

  void ChangeTable() {
    const std::vector<std::string> tables = ConfigOf(before).tables();
    const std::string& table = Below(2) == 0 ? Any(tables) : *std::ranges::find(tables, "item");
    Checkpoint::Matrix& matrix = after.tensors.at(change = Checkpoint::TableTensor(table));
    const bool listed = before.ids.contains(table);
    std::vector<int64_t> ids = listed ? before.ids.at(table) : Iota(kIds);
    const size_t way = Below(5);
    change += std::array{": a changed row", ": a zeroed row", ": new rows", ": shuffled rows",
                         ": a removed row"}[way];
    const auto row = matrix.values.begin() + static_cast<int64_t>(Below(kIds)) * matrix.columns();
    if (way == 0) row[static_cast<int64_t>(Below(matrix.columns()))] *= -1;
    if (way == 1) std::fill_n(row, matrix.columns(), 0.0F);
    if (way == 2) {
      ids.insert(ids.end(), {kIds, listed && Below(2) == 0 ? kUnknownId : kIds + 1});
      for (int64_t i = 0; i < 2 * matrix.columns(); ++i) matrix.values.push_back(Value());
    }
    if (way >= 3) {
      std::ranges::shuffle(ids, random_);
      if (way == 4) ids.pop_back();
      matrix.values.clear();
      for (const int64_t id : ids)
        std::ranges::copy(before.Embedding(table, id), std::back_inserter(matrix.values));
    }
    matrix.shape[0] = std::ssize(ids);
    if (listed || way >= 3) after.ids[table] = ids;
    Fit(after);
  }

  std::mt19937_64 random_;
  int kind_ = 0;
  int layers_ = 0;
};

}  // namespace reckv
