#include "hstu/backend/cuda/workspace.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/units.h"

namespace reckv::cuda {
namespace {

size_t TokenBytes(const Dimensions& dims) { return 2 * ElementBytes(dims.dtype) * dims.width; }

// Each history of an uncached pass ends in a page that is partly empty.
size_t ScratchBytes(const DeviceModel& model, const PassSizes& sizes) {
  return 2 * TokenBytes(model.dims) * sizes.rows.all;
}

size_t OutputBytes(const DeviceModel& model, const PassSizes& sizes) {
  return sizeof(float) * sizes.rows.candidates * model.config.pass_outputs();
}

}  // namespace

Result<std::unique_ptr<Workspace>> Workspace::Open(const DeviceModel& model, bool to_reserve) {
  // This is never released, and a burst of callers opens many workspaces.
  const size_t cublas_bytes = to_reserve ? Linears::AdvisedWorkspaceBytes(model.gpu) : kMiB;
  RECKV_ASSIGN_OR_RETURN(OwnedStream stream, MakeStream(model.gpu.ordinal));
  RECKV_ASSIGN_OR_RETURN(OwnedEvent inputs_sent, MakeEvent(model.gpu.ordinal));
  RECKV_ASSIGN_OR_RETURN(OwnedEvent throttled, MakeEvent(model.gpu.ordinal));
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Linears> linears, Linears::Open(model.gpu, cublas_bytes));
  return std::make_unique<Workspace>(model, std::move(stream), std::move(inputs_sent),
                                     std::move(throttled), std::move(linears));
}

Workspace::Workspace(const DeviceModel& model, OwnedStream stream, OwnedEvent inputs_sent,
                     OwnedEvent throttled, std::unique_ptr<Linears> linears)
    : model_(model),
      stream_(std::move(stream)),
      inputs_sent_(std::move(inputs_sent)),
      throttled_(std::move(throttled)),
      linears_(std::move(linears)),
      layout_(model),
      stages_{.model = model, .linears = *linears_, .stream = stream_.get()} {}

size_t Workspace::DeviceBytesToReserve(const DeviceModel& model, const PassSizes& sizes) {
  return sizes.PlaceInputs(nullptr).bytes + sizes.PlaceActivations(model, nullptr).bytes +
         ScratchBytes(model, sizes) + Linears::AdvisedWorkspaceBytes(model.gpu);
}

Status Workspace::Reserve(const PassSizes& sizes) {
  const auto reserve = [&](auto& buffer, size_t bytes) -> Status {
    RECKV_ASSIGN_OR_RETURN(buffer.reserved, buffer.Allocate(model_.gpu.ordinal, bytes));
    buffer.reserved_bytes = bytes;
    return {};
  };
  RECKV_RETURN_IF_ERROR(reserve(host_inputs_, sizes.PlaceInputs(nullptr).bytes));
  RECKV_RETURN_IF_ERROR(reserve(host_outputs_, OutputBytes(model_, sizes)));
  RECKV_RETURN_IF_ERROR(reserve(device_inputs_, host_inputs_.reserved_bytes));
  RECKV_RETURN_IF_ERROR(reserve(activations_, sizes.PlaceActivations(model_, nullptr).bytes));
  RECKV_RETURN_IF_ERROR(reserve(scratch_pages_, ScratchBytes(model_, sizes)));
  reserved_ = sizes;
  return WarmUp();
}

// Runs every stage on rows that only pad, since a kernel's first launch may stop the GPU to load
// it.
Status Workspace::WarmUp() {
  const PassInputs host = reserved_.PlaceInputs(host_inputs_.reserved.get());
  const PassInputs device = reserved_.PlaceInputs(device_inputs_.reserved.get());
  const bool restores = reserved_.rows.restored > 0;
  stages_.rows = {BucketRows(1), BucketRows(1), restores ? BucketRows(1) : 0};
  stages_.stores_inputs = restores;
  stages_.view = device.view;
  stages_.sources = device.sources;
  stages_.memory = reserved_.PlaceActivations(model_, activations_.reserved.get());

  *host.view = {.outputs = reinterpret_cast<float*>(host_outputs_.reserved.get())};
  const auto* const end =
      std::fill_n(host.sources, stages_.rows.all + stages_.rows.restored, RowSource());
  const size_t bytes = reinterpret_cast<const std::byte*>(end) - host_inputs_.reserved.get();
  RECKV_CUDA_TRY(LaunchTransfer({device.view, host.view, RoundUp<size_t>(bytes, 16)}, stream()));
  const int layers = model_.config.num_layers;
  RECKV_RETURN_IF_ERROR(RunStages(stages_, 0, layers + 1, layers));
  if (restores) RECKV_RETURN_IF_ERROR(stages_.Restore(layers - 1));
  return Check(cudaStreamSynchronize(stream()), "the first pass on the GPU");
}

Status Workspace::RecordGraphs(int32_t rows) {
  // With more rows, a layer keeps the GPU busy for as long as its launches take.
  constexpr int32_t kMaxRowsOfLayerGraphs = 512;
  const int layers = model_.config.num_layers;
  stages_.rows = {.all = rows, .candidates = rows};
  const auto record = [&](int first, int end) -> Status {
    const auto launch = [&] { return RunStages(stages_, first, end, layers); };
    RECKV_ASSIGN_OR_RETURN(Graph graph, Capture(model_.gpu.ordinal, stream(), launch));
    graphs_.try_emplace({first, end, rows}, std::move(graph));
    return {};
  };
  RECKV_RETURN_IF_ERROR(record(0, layers));
  if (layers > 1 && rows <= kMaxRowsOfLayerGraphs) {
    for (int layer = 0; layer < layers; ++layer) RECKV_RETURN_IF_ERROR(record(layer, layer + 1));
  }
  return record(layers, layers + 1);
}

size_t Workspace::held_bytes() const {
  size_t bytes = 0;
  ForEachBuffer(*this, [&](const auto& buffer) { bytes += buffer.extra_bytes; });
  return bytes;
}

size_t Workspace::TakeNeededBytes() {
  size_t bytes = 0;
  ForEachBuffer(*this, [&](auto& buffer) { bytes += std::exchange(buffer.needed_bytes, 0); });
  return bytes;
}

void Workspace::ReleaseMemory() {
  Drain(stream_);  // An abandoned pass may still be running.
  ForEachBuffer(*this, [](auto& buffer) {
    buffer.extra = nullptr;
    buffer.extra_bytes = 0;
  });
}

Result<std::byte*> Workspace::Obtain(auto& buffer, size_t bytes) {
  if (bytes <= buffer.reserved_bytes) return buffer.reserved.get();
  buffer.needed_bytes = std::max(buffer.needed_bytes, bytes);
  if (bytes <= buffer.extra_bytes) return buffer.extra.get();

  RECKV_CUDA_TRY(cudaStreamSynchronize(stream()));  // A free need not wait for an abandoned pass.
  buffer.extra = nullptr;
  buffer.extra_bytes = 0;
  // With room to spare if there is any, because histories grow a little with every request.
  size_t capacity = bytes + bytes / 2;
  auto memory = buffer.Allocate(model_.gpu.ordinal, capacity);
  if (memory.status().code() == StatusCode::kResourceExhausted) {
    capacity = bytes;
    memory = buffer.Allocate(model_.gpu.ordinal, capacity);
  }
  if (memory.status().code() == StatusCode::kResourceExhausted) {
    return ResourceExhausted("no room for this batch: %s; send a smaller one or lower gpu_cache_gb",
                             memory.status().message());
  }
  RECKV_ASSIGN_OR_RETURN(buffer.extra, std::move(memory));
  buffer.extra_bytes = capacity;
  return buffer.extra.get();
}

Result<PagePool> Workspace::ScratchPool(int32_t pages, int32_t page_size, int layers) {
  const size_t bytes = TokenBytes(model_.dims) * pages * page_size;
  RECKV_ASSIGN_OR_RETURN(std::byte* const data, Obtain(scratch_pages_, bytes * layers));
  return PagePool{.data = data,
                  .layer_stride_bytes = layers > 1 ? bytes : 0,
                  .pages = pages,
                  .page_size = page_size,
                  .cuda_device = model_.gpu.ordinal};
}

Result<std::vector<uint64_t>> Workspace::HashRows(std::span<const Vectors> matrices,
                                                  cudaStream_t after) {
  size_t rows = 0;
  for (const Vectors& matrix : matrices) rows += matrix.rows;
  RECKV_ASSIGN_OR_RETURN(std::byte* const in, Obtain(host_inputs_, rows * sizeof(HashedRow)));
  RECKV_ASSIGN_OR_RETURN(std::byte* const out, Obtain(host_outputs_, rows * sizeof(uint64_t)));
  RECKV_CUDA_TRY(cudaEventSynchronize(inputs_sent_.get()));
  auto* const list = reinterpret_cast<HashedRow*>(in);
  auto* const hashes = reinterpret_cast<uint64_t*>(out);
  HashedRow* next = list;
  for (const Vectors& matrix : matrices) {
    const size_t row_bytes = model_.dims.hidden * ElementBytes(matrix.dtype);
    for (int64_t row = 0; row < matrix.rows; ++row)
      *next++ = {static_cast<const std::byte*>(matrix.data) + row * row_bytes, matrix.dtype};
  }
  RECKV_CUDA_TRY(cudaEventRecord(inputs_sent_.get(), after));
  RECKV_CUDA_TRY(cudaStreamWaitEvent(stream(), inputs_sent_.get(), 0));
  if (rows > 0) {
    RECKV_CUDA_TRY(
        LaunchHashRows({list, model_.dims.hidden, hashes}, static_cast<int>(rows), stream()));
  }
  RECKV_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream()), "reading vectors on the GPU"));
  return std::vector(hashes, hashes + rows);
}

Status Workspace::Prepare(const PassPlan& plan, const PagePool& pool) {
  if (int64_t{2} * pool.pages * pool.page_size > std::numeric_limits<int32_t>::max()) {
    return InvalidArgument("the gpu tier holds over 2^30 tokens; lower gpu_cache_gb");
  }
  const PassSizes& sizes = layout_.Plan(plan);
  const bool fits = is_reserved() && reserved_.HoldsActivationsOf(sizes);
  const PassSizes& room = fits ? reserved_ : sizes;
  const size_t input_bytes = sizes.PlaceInputs(nullptr).bytes;
  RECKV_ASSIGN_OR_RETURN(std::byte* const host, Obtain(host_inputs_, input_bytes));
  RECKV_ASSIGN_OR_RETURN(std::byte* const device, Obtain(device_inputs_, input_bytes));
  RECKV_ASSIGN_OR_RETURN(std::byte* const activations,
                         Obtain(activations_, room.PlaceActivations(model_, nullptr).bytes));

  if (model_.small_head) {
    RECKV_ASSIGN_OR_RETURN(head_outputs_, Obtain(host_outputs_, OutputBytes(model_, sizes)));
  }

  const PassInputs inputs = sizes.PlaceInputs(device);
  stages_.rows = sizes.rows;
  stages_.stores_inputs = !plan.stored.slot_of_page.empty();
  stages_.restores_normed = plan.stored.codec == OffloadCodec::kInputs;
  stages_.view = inputs.view;
  stages_.sources = inputs.sources;
  stages_.memory = room.PlaceActivations(model_, activations);
  replays_ = fits && device == device_inputs_.reserved.get() &&
             (reserved_.rows.restored > 0 || !stages_.stores_inputs);

  RECKV_CUDA_TRY(cudaEventSynchronize(inputs_sent_.get()));  // Waits only after a replan.
  RECKV_RETURN_IF_ERROR(ReadWeights(model_.file.get(), [&](WeightsFile::Reader& reader) {
    layout_.Write(pool, reader, sizes.PlaceInputs(host), inputs);
  }));
  sizes.PlaceInputs(host).view->outputs = reinterpret_cast<float*>(head_outputs_);
  RECKV_CUDA_TRY(LaunchTransfer({device, host, input_bytes}, stream()));
  RECKV_CUDA_TRY(cudaEventRecord(inputs_sent_.get(), stream()));
  return {};
}

Status Workspace::RunSegments(int first, int end) {
  const int last = model_.config.num_layers;
  if (first < last) RECKV_RETURN_IF_ERROR(Run(first, std::min(end, last), stages_.rows.all));
  return end > last ? Run(last, end, stages_.rows.candidates) : Status();
}

Status Workspace::Run(int first, int end, int32_t rows) {
  if (rows == 0) return {};
  const auto graph = replays_ ? graphs_.find({first, end, rows}) : graphs_.end();
  if (graph == graphs_.end()) return RunStages(stages_, first, end, model_.config.num_layers);
  RECKV_CUDA_TRY(cudaGraphLaunch(graph->second.get(), stream()));
  return {};
}

Status Workspace::Throttle() {
  RECKV_CUDA_TRY(cudaEventSynchronize(throttled_.get()));
  RECKV_CUDA_TRY(cudaEventRecord(throttled_.get(), stream()));
  return {};
}

Status Workspace::ReadOutputs(std::span<float> outputs) {
  std::byte* host = head_outputs_;
  if (!outputs.empty() && !model_.small_head) {
    const size_t bytes = RoundUp<size_t>(outputs.size_bytes(), 16);
    RECKV_ASSIGN_OR_RETURN(host, Obtain(host_outputs_, bytes));
    RECKV_CUDA_TRY(
        LaunchTransfer({host, stages_.memory.head[model_.head.size() % 2], bytes}, stream()));
  }
  RECKV_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream()), "the forward pass on the GPU"));
  if (!outputs.empty()) std::memcpy(outputs.data(), host, outputs.size_bytes());
  return {};
}

}  // namespace reckv::cuda
