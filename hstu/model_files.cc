#include "hstu/model_files.h"

#include <algorithm>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"
#include "hstu/model_config.h"
#include "hstu/safetensors.h"

namespace reckv {
namespace {

constexpr size_t kMaxConfigBytes = 4 * kMiB;
constexpr int64_t kAnyRows = -1;
enum class Need : uint8_t { kRequired, kOptional };

std::string ShapeText(const std::vector<int64_t>& shape) {
  const auto append = [](std::string* text, int64_t size) {
    *text += size == kAnyRows ? "rows" : std::to_string(size);
  };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", append), "]");
}

// Hands out a file's tensors by name and shape, and remembers which were asked for.
class TensorPicker {
 public:
  explicit TensorPicker(StoredTensors tensors) : tensors_(std::move(tensors)) {}

  bool Has(const std::string& name) const { return tensors_.contains(name); }

  Result<Tensor> Floats(const std::string& name, const std::vector<int64_t>& shape,
                        Need need = Need::kRequired) {
    if (need == Need::kOptional && !Has(name)) return Tensor();
    RECKV_ASSIGN_OR_RETURN(const StoredTensor* stored, Pick(name, shape));
    static const std::map<std::string, DType> kTypes = {
        {"BF16", DType::kBf16}, {"F16", DType::kFp16}, {"F32", DType::kFp32}};
    const auto type = kTypes.find(stored->dtype);
    if (type == kTypes.end()) return WrongType(name, *stored, "BF16, F16 or F32");
    return Tensor{.data = stored->bytes.data(),
                  .dtype = type->second,
                  .rows = shape.size() == 1 ? 1 : stored->shape.front(),
                  .columns = shape.back()};
  }

  // The pair `name`.weight and `name`.bias.
  Result<Affine> Pair(const std::string& name, const std::vector<int64_t>& shape,
                      Need bias = Need::kRequired) {
    Affine pair;
    RECKV_ASSIGN_OR_RETURN(pair.weight, Floats(name + ".weight", shape));
    RECKV_ASSIGN_OR_RETURN(pair.bias, Floats(name + ".bias", {shape.front()}, bias));
    return pair;
  }

  Result<IdTable> Ids(const std::string& table, int64_t rows) {
    const std::string name = "embeddings." + table + ".ids";
    if (!Has(name)) return IdTable(table, rows);
    RECKV_ASSIGN_OR_RETURN(const StoredTensor* stored, Pick(name, {rows}));
    if (stored->dtype != "I64") return WrongType(name, *stored, "I64");
    Result<IdTable> ids = IdTable::Listed(table, stored->bytes);
    if (!ids.ok()) return ids.status().At("tensor " + name);
    return ids;
  }

  // A tensor that looks like part of the model but is not used would mean silently wrong scores.
  Status CheckLeftovers() const {
    std::vector<std::string> ignored;
    for (const auto& [name, tensor] : tensors_) {
      if (picked_.contains(name)) continue;
      if (name.find("time") != std::string::npos && !name.starts_with("embeddings.")) {
        return InvalidArgument(
            "tensor %s is a time encoding: it makes K and V depend on the time of the request, so "
            "no cache can be exact; train the model without it",
            name);
      }
      for (const char* part : {"embeddings.", "positions.", "layers.", "head."}) {
        if (!name.starts_with(part)) continue;
        return InvalidArgument(
            "tensor %s has no place in the model that config.json describes; correct the "
            "configuration, or remove the tensor",
            name);
      }
      ignored.push_back(name);
    }
    if (!ignored.empty()) {
      LogWarning("model.safetensors: ignoring %d tensors that are no part of the model, such as %s",
                 ignored.size(), ignored.front());
    }
    return {};
  }

 private:
  Result<const StoredTensor*> Pick(const std::string& name, const std::vector<int64_t>& shape) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) {
      return InvalidArgument("tensor %s %s is missing; add it, or correct config.json", name,
                             ShapeText(shape));
    }
    const auto fits = [](int64_t size, int64_t wanted) {
      return wanted == kAnyRows ? size >= 1 && size <= IdTable::kMaxRows : size == wanted;
    };
    if (!std::ranges::equal(found->second.shape, shape, fits)) {
      return InvalidArgument("tensor %s is %s, but the model needs %s; correct it or config.json",
                             name, ShapeText(found->second.shape), ShapeText(shape));
    }
    picked_.insert(name);
    return &found->second;
  }

  static Status WrongType(const std::string& name, const StoredTensor& stored, const char* wanted) {
    return InvalidArgument("tensor %s has type %s; convert it to %s", name,
                           absl::CEscape(stored.dtype.substr(0, 16)), wanted);
  }

  StoredTensors tensors_;
  std::set<std::string> picked_;
};

Status PickTables(TensorPicker& picker, Weights& weights) {
  const ModelConfig& config = weights.config;
  for (const std::string& table : config.tables()) {
    RECKV_ASSIGN_OR_RETURN(const Tensor rows, picker.Floats("embeddings." + table + ".weight",
                                                            {kAnyRows, config.hidden_size}));
    RECKV_ASSIGN_OR_RETURN(IdTable ids, picker.Ids(table, rows.rows));
    weights.embeddings.push_back(rows);
    weights.id_tables.push_back(std::move(ids));
  }
  const int64_t action_rows = weights.embeddings.back().rows;
  if (!config.action_values.empty() && std::ssize(config.action_values) != action_rows) {
    return InvalidArgument(
        "the action table has %d rows, but action_values in config.json has %d; give one for each",
        action_rows, config.action_values.size());
  }
  if (config.position_buckets == 0) return {};
  const std::vector<int64_t> shape = {config.position_buckets, config.hidden_size};
  RECKV_ASSIGN_OR_RETURN(weights.positions, picker.Floats("positions.weight", shape));
  return {};
}

Result<LayerWeights> PickLayer(TensorPicker& picker, const ModelConfig& config, int index) {
  const std::string prefix = absl::StrCat("layers.", index, ".");
  const int64_t hidden = config.hidden_size;
  const int64_t width = config.attention_width();
  LayerWeights layer;
  if (picker.Has(prefix + "input_norm.weight") || picker.Has(prefix + "input_norm.bias")) {
    RECKV_ASSIGN_OR_RETURN(layer.input_norm, picker.Pair(prefix + "input_norm", {hidden}));
  }
  RECKV_ASSIGN_OR_RETURN(layer.uvqk, picker.Pair(prefix + "uvqk", {4 * width, hidden}));
  RECKV_ASSIGN_OR_RETURN(layer.output_norm, picker.Pair(prefix + "output_norm", {width}));
  RECKV_ASSIGN_OR_RETURN(layer.proj, picker.Floats(prefix + "proj.weight", {hidden, width}));
  return layer;
}

Status ReadConfig(const std::filesystem::path& path, Weights& weights) {
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  Result<ModelConfig> config = ParseModelConfig(text);
  if (!config.ok()) return config.status().At(path.native());
  weights.config = *std::move(config);
  return {};
}

Status ReadTensors(const std::filesystem::path& path, Weights& weights) {
  RECKV_ASSIGN_OR_RETURN(const auto file, MappedFile::Open(path));
  weights.storage = file;
  weights.file = file.get();
  RECKV_ASSIGN_OR_RETURN(StoredTensors tensors, ParseSafetensors(file->bytes()));
  TensorPicker picker(std::move(tensors));

  const ModelConfig& config = weights.config;
  RECKV_RETURN_IF_ERROR(PickTables(picker, weights));
  for (int index = 0; index < config.num_layers; ++index) {
    RECKV_ASSIGN_OR_RETURN(const LayerWeights layer, PickLayer(picker, config, index));
    weights.layers.push_back(layer);
  }
  int inputs = config.hidden_size;
  for (const int outputs : config.head_sizes) {
    const std::string name = absl::StrCat("head.", weights.head.size());
    RECKV_ASSIGN_OR_RETURN(Affine layer, picker.Pair(name, {outputs, inputs}, Need::kOptional));
    weights.head.push_back(layer);
    inputs = outputs;
  }
  return picker.CheckLeftovers();
}

}  // namespace

Result<Weights> LoadWeights(const std::filesystem::path& folder) {
  const std::filesystem::path tensors_path = folder / "model.safetensors";
  Weights weights;
  RECKV_RETURN_IF_ERROR(ReadConfig(folder / "config.json", weights));
  RECKV_RETURN_IF_ERROR(ReadTensors(tensors_path, weights).At(tensors_path.native()));
  return weights;
}

}  // namespace reckv
