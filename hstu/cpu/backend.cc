#include "hstu/cpu/backend.h"

#include "base/status.h"
#include "hstu/cpu/pass.h"

namespace reckv::cpu {
namespace {

// The order of the four quarters of a uvqk layer.
enum Quarter : uint8_t { kU, kV, kQ, kK };

Affine QuarterOf(const Affine& uvqk, Quarter quarter) {
  const int64_t width = uvqk.weight.rows / 4;
  Affine part = uvqk;
  part.weight.data = uvqk.weight.row(quarter * width);
  part.weight.rows = width;
  part.bias.data += quarter * width * ElementBytes(part.bias.dtype);
  part.bias.columns = width;
  return part;
}

}  // namespace

Result<std::unique_ptr<Backend>> CpuBackend::Create(const Weights& weights, int threads,
                                                    const Kernels& kernels) {
  std::unique_ptr<CpuBackend> backend(new CpuBackend(weights, kernels));
  RECKV_ASSIGN_OR_RETURN(backend->pool_, ThreadPool::Start(threads));
  RECKV_RETURN_IF_ERROR(backend->Pack().At("the model's packed weights"));
  return std::unique_ptr<Backend>(std::move(backend));
}

Status CpuBackend::Pack() {
  std::vector<Affine> sources;
  for (const LayerWeights& layer : weights_.layers) {
    for (const Quarter part : {kV, kK, kU, kQ}) sources.push_back(QuarterOf(layer.uvqk, part));
    sources.push_back({.weight = layer.proj});
  }
  sources.insert(sources.end(), weights_.head.begin(), weights_.head.end());
  RECKV_ASSIGN_OR_RETURN(PackedLinears packed, PackLinears(kernels_, *pool_, sources));
  for (const Affine& source : sources) weights_.Release(source.weight);

  const ModelConfig& config = weights_.config;
  auto next = packed.linears.begin();
  for (const LayerWeights& layer : weights_.layers) {
    layers_.push_back({.input_norm = WidenNorm(layer.input_norm, config.hidden_size),
                       .v = *next++,
                       .k = *next++,
                       .u = *next++,
                       .q = *next++,
                       .output_norm = WidenNorm(layer.output_norm, config.attention_width()),
                       .proj = *next++});
  }
  head_.assign(next, packed.linears.end());
  packed_ = std::move(packed.memory);
  return {};
}

NormWeights CpuBackend::WidenNorm(const Affine& norm, int size) {
  float* const scale = norms_.emplace_back(size, 1.0F).data();
  float* const shift = norms_.emplace_back(size, 0.0F).data();
  for (int64_t i = 0; i < norm.weight.columns; ++i) scale[i] = norm.weight.at(0, i);
  for (int64_t i = 0; i < norm.bias.columns; ++i) shift[i] = norm.bias.at(0, i);
  return {scale, shift, size, weights_.config.layernorm_epsilon};
}

Result<std::unique_ptr<Pass>> CpuBackend::StartPass() {
  return std::unique_ptr<Pass>(std::make_unique<CpuPass>(*this));
}

Workspace CpuBackend::TakeWorkspace() {
  const MutexLock lock(mutex_);
  if (idle_.empty()) {
    idle_.reserve(++workspaces_);  // A destructor returns it, and so must not need memory.
    return {};
  }
  Workspace workspace = std::move(idle_.back());
  idle_.pop_back();
  return workspace;
}

void CpuBackend::ReturnWorkspace(Workspace workspace) {
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(workspace));
}

}  // namespace reckv::cpu
