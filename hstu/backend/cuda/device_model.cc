#include "hstu/backend/cuda/device_model.h"

#include <algorithm>
#include <array>
#include <cstring>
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

std::vector<std::byte> ToFloats(const Tensor& tensor, size_t count, float if_absent) {
  if (tensor.present()) return Convert(tensor, DType::kFp32);
  const std::vector<float> filled(count, if_absent);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(filled));
  return {bytes.begin(), bytes.end()};
}

std::vector<std::byte> InPartOrder(const std::vector<std::byte>& uvqk) {
  const size_t part_bytes = uvqk.size() / kParts;
  std::vector<std::byte> reordered(uvqk.size());
  for (int part = 0; part < kParts; ++part) {
    std::memcpy(&reordered[part * part_bytes], &uvqk[kPartInFile[part] * part_bytes], part_bytes);
  }
  return reordered;
}

class Loader {
 public:
  Loader(DeviceModel& model, cudaStream_t stream) : model_(model), stream_(stream) {}

  Status AddLayer(const LayerWeights& weights) {
    const Dimensions& dims = model_.dims;
    DeviceModel::Layer& layer = model_.layers.emplace_back();
    RECKV_RETURN_IF_ERROR(PutNorm(weights.input_norm, dims.hidden, layer.input_norm));
    RECKV_RETURN_IF_ERROR(Put(InPartOrder(Convert(weights.uvqk.weight, dims.dtype)), layer.uvqk));
    RECKV_RETURN_IF_ERROR(
        Put(InPartOrder(ToFloats(weights.uvqk.bias, kParts * dims.width, 0)), layer.uvqk_bias));
    RECKV_RETURN_IF_ERROR(PutNorm(weights.output_norm, dims.width, layer.output_norm));
    const ModelConfig& config = model_.config;
    layer.output_norm.padding =
        (config.form.group_norm ? 1 : dims.heads) * (dims.head_dim - config.value_dim());
    RECKV_RETURN_IF_ERROR(Put(Convert(weights.proj, dims.dtype), layer.proj));
    RECKV_RETURN_IF_ERROR(PutIfPresent(weights.proj_bias, layer.proj_bias));

    layer.scoring = {config.attention_scale(), config.form.window};
    RECKV_RETURN_IF_ERROR(PutBias(weights.position_bias, layer.scoring.by_distance));
    RECKV_RETURN_IF_ERROR(PutBias(weights.time_bias, layer.scoring.by_bucket));
    if (!weights.time_bias.present()) return {};
    const std::span bounds = config.form.time_buckets;
    std::vector<float> biases(weights.time_bias.rows * weights.time_bias.columns);
    for (size_t i = 0; i < biases.size(); ++i)
      biases[i] = LoadElement(weights.time_bias.dtype, weights.time_bias.data, i);
    const std::vector<TimeCell> cells = MakeTimeCells(bounds, biases, layer.scoring.by_time);
    RECKV_RETURN_IF_ERROR(Put(std::as_bytes(std::span(cells)), layer.scoring.by_time.at));
    return Put(std::as_bytes(bounds), layer.scoring.bucket_bounds);
  }

  Status AddHeadLayer(const Affine& weights) {
    HeadLayer& layer = model_.head.emplace_back();
    layer.inputs = static_cast<int32_t>(weights.weight.columns);
    layer.outputs = static_cast<int32_t>(weights.weight.rows);
    RECKV_RETURN_IF_ERROR(Put(Convert(weights.weight, DType::kFp32), layer.weight));
    return Put(ToFloats(weights.bias, layer.outputs, 0), layer.bias);
  }

  Status PutIfPresent(const Tensor& tensor, const float*& place) {
    return tensor.present() ? Put(Convert(tensor, DType::kFp32), place) : Status();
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

  template <typename T>
  Status Put(std::span<const std::byte> bytes, const T*& place) {
    RECKV_ASSIGN_OR_RETURN(DeviceMemory memory, CopyToDevice(model_.gpu.ordinal, bytes, stream_));
    place = reinterpret_cast<const T*>(memory.get());
    model_.memory.push_back(std::move(memory));
    return {};
  }

  Status PutBias(const Tensor& tensor, BiasTable& table) {
    table.columns = static_cast<int32_t>(tensor.columns);
    table.head_stride = tensor.rows > 1 ? table.columns : 0;
    return PutIfPresent(tensor, table.values);
  }

  Status PutNorm(const Affine& weights, int width, NormWeights& norm) {
    norm.epsilon = model_.config.layernorm_epsilon;
    RECKV_RETURN_IF_ERROR(Put(ToFloats(weights.weight, width, 1), norm.scale));
    return Put(ToFloats(weights.bias, width, 0), norm.shift);
  }

  DeviceModel& model_;
  cudaStream_t stream_;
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

Result<std::unique_ptr<DeviceModel>> DeviceModel::Load(const Weights& weights, int ordinal,
                                                       const BackendOptions& options) {
  const ModelConfig& config = weights.config;
  if (std::max(config.hidden_size, config.attention_width()) > kMaxRowWidth) {
    return InvalidArgument(
        "hidden_size is %d and num_heads x head_dim is %d, but on a GPU neither may exceed %d; set "
        "device to cpu",
        config.hidden_size, config.attention_width(), kMaxRowWidth);
  }
  RECKV_ON_GPU(ordinal);
  auto model = std::make_unique<DeviceModel>();
  RECKV_ASSIGN_OR_RETURN(model->gpu, ReadTraits(ordinal));
  model->config = config;
  model->file = weights.file;
  model->dims = {config.dtype, config.hidden_size, config.num_heads, config.head_dim,
                 config.attention_width()};

  RECKV_ASSIGN_OR_RETURN(const OwnedStream stream, MakeStream(ordinal));
  Loader loader(*model, stream.get());
  for (const LayerWeights& layer : weights.layers) RECKV_RETURN_IF_ERROR(loader.AddLayer(layer));
  for (const Affine& layer : weights.head) RECKV_RETURN_IF_ERROR(loader.AddHeadLayer(layer));
  model->small_head = FitsOneLaunch(model->head);
  RECKV_RETURN_IF_ERROR(loader.PutIfPresent(weights.positions, model->positions));
  RECKV_RETURN_IF_ERROR(loader.PutIfPresent(weights.ages, model->ages));
  RECKV_ASSIGN_OR_RETURN(const size_t free_bytes, FreeBytes());
  RECKV_RETURN_IF_ERROR(
      loader.AddTables(weights.embeddings, options.table_budget_bytes.value_or(free_bytes / 4)));
  ChooseAttention(*model, stream.get());
  return model;
}

}  // namespace reckv::cuda
