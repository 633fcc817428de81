#include "hstu/weights/files/model_files.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"
#include "hstu/weights/files/gaps.h"
#include "hstu/weights/files/model_config.h"
#include "hstu/weights/files/safetensors.h"
#include "storage/arena.h"

namespace reckv {
namespace {

constexpr size_t kMaxConfigBytes = 4 * kMiB;
constexpr int64_t kMaxCatalogueItems = int64_t{1} << 30;
constexpr int64_t kAnyRows = -1;
enum class Need : uint8_t { kRequired, kOptional };

std::string ShapeText(const std::vector<int64_t>& shape) {
  const auto append = [](std::string* text, int64_t size) {
    *text += size == kAnyRows ? "rows" : std::to_string(size);
  };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", append), "]");
}

using Arenas = std::vector<Arena>;

Result<std::span<const std::byte>> CopyRange(WeightsFile& file, FileRange range, Arenas& owner) {
  RECKV_ASSIGN_OR_RETURN(Arena arena, Arena::Map(range.size_bytes));
  RECKV_RETURN_IF_ERROR(file.Copy(range.offset, arena.bytes()));
  return std::span<const std::byte>(owner.emplace_back(std::move(arena)).bytes());
}

Status CopyEach(WeightsFile& file, const std::vector<Tensor*>& tensors, Arenas& owner) {
  for (Tensor* const tensor : tensors) {
    if (!tensor->present()) continue;
    const FileRange range = {tensor->file_offset, tensor->size_bytes()};
    RECKV_ASSIGN_OR_RETURN(const auto bytes, CopyRange(file, range, owner));
    tensor->data = bytes.data();
  }
  return {};
}

// Hands out a file's tensors by name and shape, and remembers which were asked for. Floats come
// without their data.
class TensorPicker {
 public:
  TensorPicker(StoredTensors tensors, WeightsFile& file, Arenas& id_storage)
      : tensors_(std::move(tensors)), file_(file), id_storage_(id_storage) {}

  bool Has(const std::string& name) const { return tensors_.contains(name); }

  Result<Tensor> Floats(const std::string& name, const std::vector<int64_t>& shape,
                        Need need = Need::kRequired) {
    if (need == Need::kOptional && !Has(name)) return Tensor();
    RECKV_ASSIGN_OR_RETURN(const StoredTensor* stored, Pick(name, shape));
    static const std::map<std::string, DType> kTypes = {
        {"BF16", DType::kBf16}, {"F16", DType::kFp16}, {"F32", DType::kFp32}};
    const auto type = kTypes.find(stored->dtype);
    if (type == kTypes.end()) return WrongType(name, *stored, "BF16, F16 or F32");
    names_[stored->range.offset] = name;
    return Tensor{.dtype = type->second,
                  .rows = shape.size() == 1 ? 1 : stored->shape.front(),
                  .columns = stored->shape.back(),
                  .file_offset = stored->range.offset};
  }

  // Of a tensor that Floats has given.
  const std::string& NameOf(const Tensor& tensor) const { return names_.at(tensor.file_offset); }

  // The pair `name`.weight and `name`.bias.
  Result<Affine> Pair(const std::string& name, const std::vector<int64_t>& shape,
                      Need bias = Need::kRequired) {
    Affine pair;
    RECKV_ASSIGN_OR_RETURN(pair.weight, Floats(name + ".weight", shape));
    RECKV_ASSIGN_OR_RETURN(pair.bias, Floats(name + ".bias", {shape.front()}, bias));
    return pair;
  }

  // Optional, with a row for each head or one for all. kAnyRows takes any number of columns.
  Result<Tensor> HeadTable(const std::string& name, int heads, int64_t columns, Need need) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || found->second.shape.size() != 2)
      return Floats(name, {heads, columns}, need);
    const std::vector<int64_t>& shape = found->second.shape;
    return Floats(name, {shape[0] == 1 ? 1 : heads,
                         columns == kAnyRows ? std::max<int64_t>(shape[1], 1) : columns});
  }

  Result<IdTable> Ids(const std::string& table, int64_t rows) {
    const std::string name = "embeddings." + table + ".ids";
    if (!Has(name)) return IdTable(table, rows);
    RECKV_ASSIGN_OR_RETURN(const StoredTensor* stored, Pick(name, {rows}));
    if (stored->dtype != "I64") return WrongType(name, *stored, "I64");
    RECKV_ASSIGN_OR_RETURN(const auto bytes, CopyRange(file_, stored->range, id_storage_));
    Result<IdTable> ids = IdTable::Listed(table, bytes);
    if (!ids.ok()) return ids.status().At("tensor " + name);
    return ids;
  }

  // A tensor that looks like part of the model but is not used would mean silently wrong scores.
  Status CheckLeftovers(int format) const {
    std::vector<std::string> ignored;
    for (const auto& entry : tensors_) {
      const std::string& name = entry.first;
      if (picked_.contains(name)) continue;
      if (format == 1 && name.find("time") != std::string::npos &&
          !name.starts_with("embeddings.")) {
        return InvalidArgument(
            "tensor %s is a time encoding: it makes K and V depend on the time of the request, so "
            "no cache can be exact; train the model without it",
            name);
      }
      const auto starts = [&](const char* part) { return name.starts_with(part); };
      if (std::ranges::any_of(std::array{"embeddings.", "positions.", "layers.", "head."},
                              starts) ||
          (format > 1 && (starts("ages.") || starts("catalogue.")))) {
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
  WeightsFile& file_;
  Arenas& id_storage_;
  std::set<std::string> picked_;
  std::map<uint64_t, std::string> names_;  // Of the floats that were picked, by file offset.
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
  if (config.kind == ModelKind::kStack) return {};
  if (config.kind == ModelKind::kRetrieval) {
    const std::vector<int64_t> shape = {weights.embeddings[config.context_tables.size()].rows,
                                        config.hidden_size};
    if (shape[0] > kMaxCatalogueItems) {
      return InvalidArgument(
          "the catalogue has %d items, over the limit of %d; use a stack with an index of your own",
          shape[0], kMaxCatalogueItems);
    }
    RECKV_ASSIGN_OR_RETURN(weights.catalogue, picker.Pair("catalogue", shape, Need::kOptional));
  }
  if (!config.age_buckets.empty()) {
    RECKV_ASSIGN_OR_RETURN(
        weights.ages,
        picker.Floats("ages.weight", {std::ssize(config.age_buckets) + 1, config.hidden_size}));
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
  const bool first_format = config.format == 1;
  const auto has = [&](const char* norm) {
    return picker.Has(prefix + norm + ".weight") || picker.Has(prefix + norm + ".bias");
  };
  const Need bias = first_format ? Need::kRequired : Need::kOptional;
  if (has("input_norm")) {
    RECKV_ASSIGN_OR_RETURN(layer.input_norm, picker.Pair(prefix + "input_norm", {hidden}, bias));
  }
  RECKV_ASSIGN_OR_RETURN(layer.uvqk, picker.Pair(prefix + "uvqk", {4 * width, hidden}, bias));
  if (first_format || has("output_norm")) {
    RECKV_ASSIGN_OR_RETURN(layer.output_norm, picker.Pair(prefix + "output_norm", {width}, bias));
  }
  RECKV_ASSIGN_OR_RETURN(layer.proj,
                         picker.Floats(prefix + "proj.weight", {hidden, config.projected_width()}));
  if (first_format) return layer;

  RECKV_ASSIGN_OR_RETURN(layer.proj_bias,
                         picker.Floats(prefix + "proj.bias", {hidden}, Need::kOptional));
  RECKV_ASSIGN_OR_RETURN(
      layer.position_bias,
      picker.HeadTable(prefix + "position_bias", config.num_heads, kAnyRows, Need::kOptional));
  if (const int64_t bounds = std::ssize(config.form.time_buckets); bounds > 0) {
    RECKV_ASSIGN_OR_RETURN(layer.time_bias, picker.HeadTable(prefix + "time_bias", config.num_heads,
                                                             bounds + 1, Need::kRequired));
  }
  return layer;
}

Status ReadConfig(const std::filesystem::path& path, Weights& weights) {
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  Result<ModelConfig> config = ParseModelConfig(text);
  if (!config.ok()) return config.status().At(path.native());
  weights.config = *std::move(config);
  return {};
}

// The matrices that a backend repacks.
std::vector<Tensor*> Linears(Weights& weights) {
  std::vector<Tensor*> tensors = {&weights.catalogue.weight};
  for (LayerWeights& layer : weights.layers)
    tensors.insert(tensors.end(), {&layer.uvqk.weight, &layer.proj});
  return tensors;
}

// All but the embedding tables and the linears.
std::vector<Tensor*> SmallTensors(Weights& weights) {
  std::vector<Tensor*> tensors = {&weights.positions, &weights.ages, &weights.catalogue.bias};
  for (LayerWeights& layer : weights.layers) {
    tensors.insert(tensors.end(),
                   {&layer.input_norm.weight, &layer.input_norm.bias, &layer.uvqk.bias,
                    &layer.output_norm.weight, &layer.output_norm.bias, &layer.proj_bias,
                    &layer.position_bias, &layer.time_bias});
  }
  for (auto& [weight, bias] : weights.head) tensors.insert(tensors.end(), {&weight, &bias});
  return tensors;
}

FloatRange RangeOf(const std::string& name, const Tensor& tensor) {
  return {name, tensor.dtype, tensor.columns, {tensor.file_offset, tensor.size_bytes()}};
}

Status CopyTensors(const TensorPicker& picker, size_t max_table_bytes, Weights& weights,
                   Arenas& storage) {
  for (size_t index = 0; index < weights.embeddings.size(); ++index) {
    Tensor& table = weights.embeddings[index];
    const bool context = index < weights.config.context_tables.size();
    if (table.size_bytes() > (context ? max_table_bytes / 64 : max_table_bytes)) {
      weights.file->LeaveInFile(RangeOf(picker.NameOf(table), table));
    } else {
      RECKV_RETURN_IF_ERROR(CopyEach(*weights.file, {&table}, storage));
    }
  }
  RECKV_RETURN_IF_ERROR(CopyEach(*weights.file, SmallTensors(weights), storage));
  return CopyLinears(weights);
}

Status CheckValues(const TensorPicker& picker, Weights& weights) {
  std::vector<NamedTensor> tensors;
  const auto add = [&](const Tensor& tensor) {
    if (tensor.present()) tensors.push_back({picker.NameOf(tensor), tensor});
  };
  for (const Tensor& table : weights.embeddings) add(table);
  for (const Tensor* const tensor : SmallTensors(weights)) add(*tensor);
  for (const Tensor* const tensor : Linears(weights)) add(*tensor);
  std::ranges::sort(tensors, {}, [](const NamedTensor& named) { return named.tensor.file_offset; });

  for (const auto& [name, tensor] : tensors) {
    if (tensor.only_in_file()) continue;
    if (const auto element = FindNonFinite(tensor.dtype, tensor.bytes(), tensor.file_offset))
      return InvalidArgument("%s", RangeOf(name, tensor).Describe(*element));
  }
  return CheckNoGaps(*weights.file, tensors);
}

Status ReadTensors(size_t max_table_bytes, Weights& weights) {
  const auto storage = std::make_shared<Arenas>();
  weights.storage = storage;
  RECKV_ASSIGN_OR_RETURN(StoredTensors tensors, ReadSafetensors(*weights.file));
  TensorPicker picker(std::move(tensors), *weights.file, *storage);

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
  RECKV_RETURN_IF_ERROR(picker.CheckLeftovers(config.format));
  RECKV_RETURN_IF_ERROR(CopyTensors(picker, max_table_bytes, weights, *storage));
  return CheckValues(picker, weights);
}

// Hugging Face saves a large model as model-00001-of-00004.safetensors and so on.
Status RefuseShards(const std::filesystem::path& whole) {
  std::error_code error;
  if (std::filesystem::exists(whole, error)) return {};
  for (std::filesystem::directory_iterator entry(whole.parent_path(), error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.ends_with(".safetensors.index.json") ||
        (name.ends_with(".safetensors") && name.find("-of-") != std::string::npos)) {
      return InvalidArgument(
          "%s holds sharded safetensors (%s), which RecKV does not read; load the shards with "
          "safetensors.torch.load_file, and save all their tensors as one model.safetensors",
          whole.parent_path().native(), Quote(name));
    }
  }
  return {};
}

}  // namespace

Result<Weights> LoadWeights(const std::filesystem::path& folder, size_t max_copied_table_bytes) {
  const std::filesystem::path tensors_path = folder / "model.safetensors";
  Weights weights;
  RECKV_RETURN_IF_ERROR(ReadConfig(folder / "config.json", weights));
  RECKV_RETURN_IF_ERROR(RefuseShards(tensors_path));
  RECKV_ASSIGN_OR_RETURN(weights.file, WeightsFile::Open(tensors_path));
  const Status status = ReadTensors(max_copied_table_bytes, weights);
  if (status.ok()) return weights;
  // Only the file's own errors are kUnavailable, and they name it already.
  return status.code() == StatusCode::kUnavailable ? status : status.At(tensors_path.native());
}

Status CopyLinears(Weights& weights) {
  if (weights.file == nullptr || weights.linear_storage != nullptr) return {};
  const auto storage = std::make_shared<Arenas>();
  weights.linear_storage = storage;
  return CopyEach(*weights.file, Linears(weights), *storage);
}

}  // namespace reckv
