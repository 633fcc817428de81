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

Status CopyTensor(WeightsFile& file, Tensor& tensor, Arenas& owner) {
  RECKV_ASSIGN_OR_RETURN(const auto bytes, CopyRange(file, tensor.file_range(), owner));
  tensor.data = bytes.data();
  return {};
}

// Finds the model's tensors in a file by name and shape, without their data. From the first error
// on, which status() reports, it leaves every tensor absent.
class TensorPicker {
 public:
  explicit TensorPicker(StoredTensors tensors) : tensors_(std::move(tensors)) {}

  bool Has(const std::string& name) const { return tensors_.contains(name); }
  const Status& status() const { return status_; }
  const std::vector<NamedTensor>& floats() const { return floats_; }

  // `tensor` must stay where it is, since floats() points to it.
  void Floats(Tensor& tensor, const std::string& name, const std::vector<int64_t>& shape,
              Need need = Need::kRequired) {
    if (need == Need::kOptional && !Has(name)) return;
    const StoredTensor* const stored = Pick(name, shape);
    if (stored == nullptr) return;
    const std::optional<DType> dtype = stored->FloatType();
    if (!dtype) return Fail(WrongType(name, *stored, "BF16, F16 or F32"));
    tensor = {.dtype = *dtype,
              .rows = shape.size() == 1 ? 1 : stored->shape.front(),
              .columns = stored->shape.back(),
              .file_offset = stored->range.offset};
    floats_.push_back({name, &tensor});
  }

  // The pair `name`.weight and `name`.bias.
  void Pair(Affine& pair, const std::string& name, const std::vector<int64_t>& shape, Need bias) {
    Floats(pair.weight, name + ".weight", shape);
    Floats(pair.bias, name + ".bias", {shape.front()}, bias);
  }

  // A table with a row for each head or one for all. kAnyRows takes any number of columns.
  void HeadTable(Tensor& table, const std::string& name, int heads, int64_t columns, Need need) {
    if (Has(name) && tensors_.at(name).shape.size() == 2) {
      const std::vector<int64_t>& shape = tensors_.at(name).shape;
      if (shape[0] == 1) heads = 1;
      if (columns == kAnyRows) columns = std::max<int64_t>(shape[1], 1);
    }
    Floats(table, name, {heads, columns}, need);
  }

  // Copies the table's ids to `owner`, if it lists any.
  Result<IdTable> Ids(const std::string& table, int64_t rows, WeightsFile& file, Arenas& owner) {
    const std::string name = "embeddings." + table + ".ids";
    const StoredTensor* const stored = Has(name) ? Pick(name, {rows}) : nullptr;
    RECKV_RETURN_IF_ERROR(status_);
    if (stored == nullptr) return IdTable(table, rows);
    if (stored->dtype != "I64") return WrongType(name, *stored, "I64");
    RECKV_ASSIGN_OR_RETURN(const auto bytes, CopyRange(file, stored->range, owner));
    Result<IdTable> ids = IdTable::Listed(table, bytes);
    if (!ids.ok()) return ids.status().At("tensor " + name);
    return ids;
  }

  void Fail(const Status& error) {
    if (status_.ok()) status_ = error;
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
  // Gives null if it fails.
  const StoredTensor* Pick(const std::string& name, const std::vector<int64_t>& shape) {
    const auto fits = [](int64_t size, int64_t wanted) {
      return wanted == kAnyRows ? size >= 1 && size <= IdTable::kMaxRows : size == wanted;
    };
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) {
      Fail(InvalidArgument("tensor %s %s is missing; add it, or correct config.json", name,
                           ShapeText(shape)));
    } else if (!std::ranges::equal(found->second.shape, shape, fits)) {
      Fail(InvalidArgument("tensor %s is %s, but the model needs %s; correct it or config.json",
                           name, ShapeText(found->second.shape), ShapeText(shape)));
    }
    picked_.insert(name);
    return status_.ok() ? &found->second : nullptr;
  }

  static Status WrongType(const std::string& name, const StoredTensor& stored, const char* wanted) {
    return InvalidArgument("tensor %s has type %s; convert it to %s", name,
                           absl::CEscape(stored.dtype.substr(0, 16)), wanted);
  }

  StoredTensors tensors_;
  std::set<std::string> picked_;
  std::vector<NamedTensor> floats_;
  Status status_;
};

Status PickTables(TensorPicker& picker, Weights& weights, Arenas& storage) {
  const ModelConfig& config = weights.config;
  const int64_t hidden = config.hidden_size;
  const std::vector<std::string> names = config.tables();
  weights.embeddings.reserve(names.size());  // The picker keeps their addresses.
  for (const std::string& name : names) {
    Tensor& table = weights.embeddings.emplace_back();
    picker.Floats(table, "embeddings." + name + ".weight", {kAnyRows, hidden});
    RECKV_ASSIGN_OR_RETURN(IdTable ids, picker.Ids(name, table.rows, *weights.file, storage));
    weights.id_tables.push_back(std::move(ids));
  }
  if (config.kind == ModelKind::kRetrieval) {
    const int64_t items = weights.item_ids().rows();
    if (items > kMaxCatalogueItems) {
      return InvalidArgument(
          "the catalogue has %d items, over the limit of %d; use a stack with an index of your own",
          items, kMaxCatalogueItems);
    }
    picker.Pair(weights.catalogue, "catalogue", {items, hidden}, Need::kOptional);
  }
  if (!config.age_buckets.empty())
    picker.Floats(weights.ages, "ages.weight", {std::ssize(config.age_buckets) + 1, hidden});
  if (const int64_t values = std::ssize(config.action_values);
      values > 0 && values != weights.embeddings.back().rows) {
    picker.Fail(InvalidArgument(
        "the action table has %d rows, but action_values in config.json has %d; give one for each",
        weights.embeddings.back().rows, values));
  }
  if (config.position_buckets > 0)
    picker.Floats(weights.positions, "positions.weight", {config.position_buckets, hidden});
  return picker.status();
}

void PickLayer(TensorPicker& picker, const ModelConfig& config, int index, LayerWeights& layer) {
  const std::string prefix = absl::StrCat("layers.", index, ".");
  const int64_t hidden = config.hidden_size;
  const int64_t width = config.attention_width();
  const bool first_format = config.format == 1;
  const auto has = [&](const char* norm) {
    return picker.Has(prefix + norm + ".weight") || picker.Has(prefix + norm + ".bias");
  };
  const Need bias = first_format ? Need::kRequired : Need::kOptional;
  if (has("input_norm")) picker.Pair(layer.input_norm, prefix + "input_norm", {hidden}, bias);
  picker.Pair(layer.uvqk, prefix + "uvqk", {4 * width, hidden}, bias);
  if (first_format || has("output_norm"))
    picker.Pair(layer.output_norm, prefix + "output_norm", {width}, bias);
  picker.Floats(layer.proj, prefix + "proj.weight", {hidden, config.projected_width()});
  if (first_format) return;

  picker.Floats(layer.proj_bias, prefix + "proj.bias", {hidden}, Need::kOptional);
  picker.HeadTable(layer.position_bias, prefix + "position_bias", config.num_heads, kAnyRows,
                   Need::kOptional);
  if (const int64_t bounds = std::ssize(config.form.time_buckets); bounds > 0) {
    picker.HeadTable(layer.time_bias, prefix + "time_bias", config.num_heads, bounds + 1,
                     Need::kRequired);
  }
}

Status ReadConfig(const std::filesystem::path& path, Weights& weights) {
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  Result<ModelConfig> config = ParseModelConfig(text);
  if (!config.ok()) return config.status().At(path.native());
  weights.config = *std::move(config);
  return {};
}

FloatRange RangeOf(const std::string& name, const Tensor& tensor) {
  return {name, tensor.dtype, tensor.columns, tensor.file_range()};
}

// Whether `tensor` is an embedding table that is too large to copy.
bool StaysInFile(const Weights& weights, const Tensor& tensor, size_t max_table_bytes) {
  for (size_t index = 0; index < weights.embeddings.size(); ++index) {
    if (&tensor != &weights.embeddings[index]) continue;
    const bool context = index < weights.config.context_tables.size();
    return tensor.size_bytes() > (context ? max_table_bytes / 64 : max_table_bytes);
  }
  return false;
}

Status CheckValues(WeightsFile& file, std::vector<NamedTensor> tensors) {
  std::ranges::sort(tensors, {},
                    [](const NamedTensor& named) { return named.tensor->file_offset; });
  for (const auto& [name, tensor] : tensors) {
    if (tensor->only_in_file()) continue;
    if (const auto element = FindNonFinite(tensor->dtype, tensor->bytes(), tensor->file_offset))
      return InvalidArgument("%s", RangeOf(name, *tensor).Describe(*element));
  }
  return CheckNoGaps(file, tensors);
}

// Their memory is released apart from the rest, by Weights::ReleaseLinears.
Status CopyLinears(Weights& weights) {
  const auto storage = std::make_shared<Arenas>();
  weights.linear_storage = storage;
  for (LayerWeights& layer : weights.layers) {
    RECKV_RETURN_IF_ERROR(CopyTensor(*weights.file, layer.uvqk.weight, *storage));
    RECKV_RETURN_IF_ERROR(CopyTensor(*weights.file, layer.proj, *storage));
  }
  Tensor& catalogue = weights.catalogue.weight;
  return catalogue.present() ? CopyTensor(*weights.file, catalogue, *storage) : Status();
}

Status ReadTensors(size_t max_table_bytes, Weights& weights) {
  const auto storage = std::make_shared<Arenas>();
  weights.storage = storage;
  RECKV_ASSIGN_OR_RETURN(StoredTensors tensors, ReadSafetensors(*weights.file));
  TensorPicker picker(std::move(tensors));

  const ModelConfig& config = weights.config;
  RECKV_RETURN_IF_ERROR(PickTables(picker, weights, *storage));
  weights.layers.resize(config.num_layers);
  for (int index = 0; index < config.num_layers; ++index)
    PickLayer(picker, config, index, weights.layers[index]);
  weights.head.resize(config.head_sizes.size());
  for (size_t index = 0; index < weights.head.size(); ++index) {
    const int inputs = index == 0 ? config.hidden_size : config.head_sizes[index - 1];
    picker.Pair(weights.head[index], absl::StrCat("head.", index),
                {config.head_sizes[index], inputs}, Need::kOptional);
  }
  RECKV_RETURN_IF_ERROR(picker.status());
  RECKV_RETURN_IF_ERROR(picker.CheckLeftovers(config.format));

  RECKV_RETURN_IF_ERROR(CopyLinears(weights));
  for (const auto& [name, tensor] : picker.floats()) {
    if (StaysInFile(weights, *tensor, max_table_bytes)) {
      weights.file->LeaveInFile(RangeOf(name, *tensor));
    } else if (tensor->only_in_file()) {
      RECKV_RETURN_IF_ERROR(CopyTensor(*weights.file, *tensor, *storage));
    }
  }
  return CheckValues(*weights.file, picker.floats());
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

}  // namespace reckv
