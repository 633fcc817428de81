#include "hstu/backend/cpu/backend.h"

#include <algorithm>
#include <deque>
#include <tuple>

#include "base/status.h"
#include "hstu/backend/cpu/pass.h"

namespace reckv::cpu {

Result<std::unique_ptr<CpuBackend>> CpuBackend::Create(const Weights& weights, int threads,
                                                       const Kernels& kernels) {
  std::unique_ptr<CpuBackend> backend(new CpuBackend(weights, kernels));
  RECKV_ASSIGN_OR_RETURN(backend->pool_, ThreadPool::Start(threads));
  RECKV_RETURN_IF_ERROR(backend->Pack().At("the model's packed weights"));
  return backend;
}

Status CpuBackend::Pack() {
  using enum Quarter;
  const ModelConfig& config = weights_.config;
  std::vector<LinearSource> sources;
  std::deque<std::vector<float>> factors;
  for (const LayerWeights& layer : weights_.layers) {
    Layer& packed = layers_.emplace_back();
    std::vector<float>& uq_factors = factors.emplace_back();
    std::tie(packed.input_norm, uq_factors) =
        PrepareNorm(layer.input_norm, config.hidden_size, {layer.uvqk.weight});
    if (&layer == &weights_.layers.back() && kernels_.math == CpuMath::kInt16) {
      NormWeights kv_norm;
      std::tie(kv_norm, factors.emplace_back()) = PrepareNorm(
          layer.input_norm, config.hidden_size, {layer.Part(kV).weight, layer.Part(kK).weight});
      if (factors.back() != uq_factors) packed.uq_norm = std::exchange(packed.input_norm, kv_norm);
    }
    for (const Quarter part : {kV, kK}) sources.push_back({layer.Part(part), factors.back()});
    for (const Quarter part : {kU, kQ}) sources.push_back({layer.Part(part), uq_factors});
    std::tie(packed.output_norm, factors.emplace_back()) =
        PrepareNorm(layer.output_norm, config.attention_width(), {layer.proj});
    if (kernels_.math == CpuMath::kInt16)
      packed.balance = BalanceLayer(kernels_, *pool_, config, layer, factors.back());
    sources.push_back({{layer.proj, layer.proj_bias}, factors.back()});
    if (PairBias bias(config, layer); !bias.empty()) packed.bias = std::move(bias);
  }
  RECKV_ASSIGN_OR_RETURN(packed_, PackLinears(kernels_, *pool_, sources));
  auto next = packed_.linears.begin();
  for (Layer& layer : layers_) {
    for (PackedLinear* linear : {&layer.v, &layer.k, &layer.u, &layer.q, &layer.proj})
      *linear = *next++;
  }

  sources.clear();
  for (const Affine& layer : weights_.head) sources.push_back({layer});
  RECKV_ASSIGN_OR_RETURN(head_, PackLinears(InFp32(kernels_), *pool_, sources));
  return {};
}

std::pair<NormWeights, std::vector<float>> CpuBackend::PrepareNorm(
    const Affine& norm, int size, std::initializer_list<Tensor> next) {
  const std::span<float> scale = norms_.emplace_back(norm.weight.FloatsOr(size, 1));
  const std::span<float> shift = norms_.emplace_back(norm.bias.FloatsOr(size, 0));
  return {{scale.data(), shift.data(), size, weights_.config.layernorm_epsilon},
          kernels_.math == CpuMath::kInt16 && next.begin()->columns == size
              ? BalanceChannels(kernels_, next, scale, shift)
              : std::vector<float>()};
}

Result<std::unique_ptr<Pass>> CpuBackend::StartPass() { return {std::make_unique<CpuPass>(*this)}; }

WorkspacePool<Workspace>::Lease CpuBackend::TakeWorkspace() {
  if (auto idle = workspaces_.TakeIdle(); !idle.empty()) return idle;
  return workspaces_.Add(std::make_unique<Workspace>());
}

}  // namespace reckv::cpu
