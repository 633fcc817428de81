#include "hstu/backend/cuda/device_model.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <set>
#include <span>
#include <utility>

#include "base/log.h"
#include "base/units.h"
#include "hstu/backend/cuda/attention/check.h"
#include "hstu/backend/cuda/attention/time_cells.h"

namespace reckv::cuda {
namespace {

// Where the files, which have u, v, q, k, keep each Part.
constexpr std::array<int, kParts> kPartInFile = {0, 2, 3, 1};

std::vector<std::byte> Convert(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return {tensor.bytes().begin(), tensor.bytes().end()};
  const size_t count = tensor.rows * tensor.columns;
  std::vector<std::byte> converted(count * ElementBytes(dtype));
  for (size_t i = 0; i < count; ++i) {
    StoreElement(dtype, LoadElement(tensor.dtype, tensor.data, i), converted.data(), i);
  }
  return converted;
}

template <typename T>
std::vector<T> InPartOrder(const std::vector<T>& uvqk) {
  const size_t part_size = uvqk.size() / kParts;
  std::vector<T> reordered(uvqk.size());
  for (int part = 0; part < kParts; ++part)
    std::copy_n(&uvqk[kPartInFile[part] * part_size], part_size, &reordered[part * part_size]);
  return reordered;
}

// Copies weights to the GPU, into memory that the model then owns.
class Loader {
 public:
  Loader(DeviceModel& model, cudaStream_t stream) : model_(model), stream_(stream) {}

  // Gives null for an empty array, and from the first failure on, which status() reports.
  template <typename T>
  const T* Put(const std::vector<T>& values) {
    if (!status_.ok()) return nullptr;
    Result<DeviceMemory> copy =
        CopyToDevice(model_.gpu.ordinal, std::as_bytes(std::span(values)), stream_);
    status_ = copy.status();
    if (!copy.ok()) return nullptr;
    return reinterpret_cast<const T*>(model_.memory.emplace_back(*std::move(copy)).get());
  }
  const Status& status() const { return status_; }

  DeviceModel::Layer PutLayer(const LayerWeights& weights) {
    const Dimensions& dims = model_.dims;
    const ModelConfig& config = model_.config;
    const int padding =
        (config.form.group_norm ? 1 : dims.heads) * (dims.head_dim - config.value_dim());
    DeviceModel::Layer layer = {
        .input_norm = PutNorm(weights.input_norm, dims.hidden, /*padding=*/0),
        .uvqk = Put(InPartOrder(Convert(weights.uvqk.weight, dims.dtype))),
        .uvqk_bias = Put(InPartOrder(weights.uvqk.bias.FloatsOr(kParts * dims.width, 0))),
        .output_norm = PutNorm(weights.output_norm, dims.width, padding),
        .proj = Put(Convert(weights.proj, dims.dtype)),
        .proj_bias = Put(weights.proj_bias.Floats()),
        .scoring = {config.attention_scale(), config.form.window, PutBias(weights.position_bias),
                    PutBias(weights.time_bias), Put(config.form.time_buckets)}};
    TimeCells& by_time = layer.scoring.by_time;
    by_time.at = Put(MakeTimeCells(config.form.time_buckets, weights.time_bias.Floats(), by_time));
    return layer;
  }

  HeadLayer PutHeadLayer(const Affine& weights) {
    const auto outputs = static_cast<int32_t>(weights.weight.rows);
    return {static_cast<int32_t>(weights.weight.columns), outputs, Put(weights.weight.Floats()),
            Put(weights.bias.FloatsOr(outputs, 0))};
  }

  Status AddTables(std::span<const Tensor> tables, size_t budget_bytes) {
    std::vector<size_t> by_size(tables.size());
    std::iota(by_size.begin(), by_size.end(), 0);
    std::sort(by_size.begin(), by_size.end(),
              [&](size_t a, size_t b) { return tables[a].size_bytes() < tables[b].size_bytes(); });
    model_.tables.resize(tables.size());
    for (const size_t index : by_size) {
      DeviceModel::Table& table = model_.tables[index];
      table.host = tables[index];
      const size_t bytes = table.host.size_bytes();
      if (bytes > budget_bytes) {
        LogInfo("an embedding table of %.3g GiB stays in host memory, where its rows are gathered",
                ToGiB(bytes));
        continue;
      }
      budget_bytes -= bytes;
      RECKV_RETURN_IF_ERROR(PutTable(table));
    }
    return {};
  }

 private:
  // In pieces, so that a table that is only in the file never lies whole in host memory.
  Status PutTable(DeviceModel::Table& table) {
    const Tensor& host = table.host;
    RECKV_ASSIGN_OR_RETURN(DeviceMemory memory,
                           AllocateDevice(model_.gpu.ordinal, host.size_bytes()));
    const auto piece_rows =
        std::min<int64_t>(host.rows, WeightsFile::kPieceBytes / host.row_bytes());
    std::vector<std::byte> buffer(host.only_in_file() ? piece_rows * host.row_bytes() : 0);
    for (int64_t first = 0; first < host.rows; first += piece_rows) {
      const int64_t count = std::min(piece_rows, host.rows - first);
      const std::byte* piece = nullptr;
      RECKV_RETURN_IF_ERROR(ReadWeights(model_.file.get(), [&](WeightsFile::Reader& reader) {
        piece = host.Rows(first, count, reader, buffer.data());
      }));
      RECKV_CUDA_TRY(cudaMemcpyAsync(memory.get() + first * host.row_bytes(), piece,
                                     count * host.row_bytes(), cudaMemcpyHostToDevice, stream_));
      RECKV_CUDA_TRY(cudaStreamSynchronize(stream_));
    }
    table.device = model_.memory.emplace_back(std::move(memory)).get();
    return {};
  }

  BiasTable PutBias(const Tensor& tensor) {
    const auto columns = static_cast<int32_t>(tensor.columns);
    return {Put(tensor.Floats()), columns, tensor.rows > 1 ? columns : 0};
  }

  NormWeights PutNorm(const Affine& weights, int width, int padding) {
    return {Put(weights.weight.FloatsOr(width, 1)), Put(weights.bias.FloatsOr(width, 0)),
            model_.config.layernorm_epsilon, padding};
  }

  DeviceModel& model_;
  cudaStream_t stream_;
  Status status_;
};

// How many blocks of `kernel` a multiprocessor holds, if it passes its check for every layer.
Result<int> CheckForLayers(const AttentionKernel& kernel, const DeviceModel& model,
                           cudaStream_t stream) {
  std::set<bool> variants;
  for (const DeviceModel::Layer& layer : model.layers) variants.insert(layer.scoring.biased());
  int least = std::numeric_limits<int>::max();
  for (const bool biased : variants) {
    RECKV_ASSIGN_OR_RETURN(const int occupancy,
                           CheckAttention(kernel, model.dims, biased, model.gpu.ordinal, stream));
    least = std::min(least, occupancy);
  }
  return least;
}

void ChooseAttention(DeviceModel& model, cudaStream_t stream) {
  model.attention = SimpleAttention(model.dims);
  model.attention_blocks = model.gpu.multiprocessors;
  const std::optional<AttentionKernel> fused = FusedAttention(model.dims);
  if (!fused) {
    LogInfo("heads of over 256 take the simple attention kernel, which is much slower");
    return;
  }
  const Result<int> occupancy = CheckForLayers(*fused, model, stream);
  if (!occupancy.ok()) {
    LogWarning(
        "the fused attention kernel failed its check on GPU %d (%s); using the simple one, which "
        "is much slower",
        model.gpu.ordinal, occupancy.status().message());
    return;
  }
  model.attention = *fused;
  model.attention_blocks *= *occupancy;
}

}  // namespace

Result<DeviceModel> DeviceModel::Load(const Weights& weights, int ordinal,
                                      const BackendOptions& options) {
  const ModelConfig& config = weights.config;
  if (std::max(config.hidden_size, config.attention_width()) > kMaxRowWidth) {
    return InvalidArgument(
        "hidden_size is %d and num_heads x head_dim is %d, but on a GPU neither may exceed %d; set "
        "device to cpu",
        config.hidden_size, config.attention_width(), kMaxRowWidth);
  }
  RECKV_ON_GPU(ordinal);
  DeviceModel model = {.config = config,
                       .dims = {config.dtype, config.hidden_size, config.num_heads, config.head_dim,
                                config.attention_width()},
                       .file = weights.file};
  RECKV_ASSIGN_OR_RETURN(model.gpu, ReadTraits(ordinal));

  RECKV_ASSIGN_OR_RETURN(const OwnedStream stream, MakeStream(ordinal));
  Loader loader(model, stream.get());
  for (const LayerWeights& layer : weights.layers) model.layers.push_back(loader.PutLayer(layer));
  for (const Affine& layer : weights.head) model.head.push_back(loader.PutHeadLayer(layer));
  model.small_head = FitsOneLaunch(model.head);
  model.positions = loader.Put(weights.positions.Floats());
  model.ages = loader.Put(weights.ages.Floats());
  RECKV_RETURN_IF_ERROR(loader.status());
  RECKV_ASSIGN_OR_RETURN(const size_t free_bytes, FreeBytes());
  RECKV_RETURN_IF_ERROR(
      loader.AddTables(weights.embeddings, options.table_budget_bytes.value_or(free_bytes / 4)));
  ChooseAttention(model, stream.get());
  return model;
}

}  // namespace reckv::cuda
