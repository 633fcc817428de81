#include "hstu/backend/cuda/stages.h"

#include <algorithm>

#include "base/units.h"

namespace reckv::cuda {

// The last layer needs only K and V of the history. Its Mix makes the candidates' U and Q.
Status Stages::Project(int layer) const {
  const Rows all = {0, rows.all};
  RECKV_RETURN_IF_ERROR(RunNorm(layer, all));
  if (stores_inputs && layer > 0) RECKV_RETURN_IF_ERROR(MoveInputs(layer, all, /*store=*/true));
  RECKV_RETURN_IF_ERROR(RunUvqk(layer, all, IsLast(layer) ? kPartK : kPartU, kParts));
  return RunActivate(layer, all,
                     IsLast(layer) ? ActivateArgs::kHistoryWithoutQueries : ActivateArgs::kAll);
}

Status Stages::Restore(int layer) const {
  const Rows restored = {rows.all, rows.restored};
  if (layer > 0) RECKV_RETURN_IF_ERROR(MoveInputs(layer, restored, /*store=*/false));
  if (layer == 0 || !restores_normed) RECKV_RETURN_IF_ERROR(RunNorm(layer, restored));
  RECKV_RETURN_IF_ERROR(RunUvqk(layer, restored, kPartK, kParts));
  return RunActivate(layer, restored, ActivateArgs::kHistoryWithoutQueries);
}

Status Stages::Mix(int layer) const {
  const Dimensions& dims = model.dims;
  const DeviceModel::Layer& weights = model.layers[layer];
  const Rows live = {0, IsLast(layer) ? rows.candidates : rows.all};
  const Schedule schedule = IsLast(layer) ? kCandidateRows : kAllRows;
  if (IsLast(layer)) {
    RECKV_RETURN_IF_ERROR(RunUvqk(layer, live, kPartU, kPartK));
    RECKV_RETURN_IF_ERROR(RunActivate(layer, live, ActivateArgs::kCandidates));
  }

  const AttentionArgs attention{.dims = dims,
                                .pass = view,
                                .layer = layer,
                                .schedule = schedule,
                                .sources = sources,
                                .uvqk = memory.uvqk,
                                .partials = memory.partials,
                                .scoring = weights.scoring};
  RECKV_CUDA_TRY(LaunchAttention(model.attention, attention, model.attention_blocks, stream));

  const bool concat = model.config.form.concat_output;
  float* const divisors = concat && dims.dtype == DType::kFp16 ? memory.divisors : nullptr;
  const GateArgs gate{.dims = dims,
                      .schedule = schedule,
                      .partials = memory.partials,
                      .partial_form = model.attention.partials,
                      .own_weights = memory.own_weights,
                      .sources = sources,
                      .uvqk = memory.uvqk,
                      .bias = weights.uvqk_bias,
                      .norm = weights.output_norm,
                      .gated = memory.gated,
                      .groups = model.config.form.group_norm ? dims.heads : 1,
                      .concat = concat,
                      .divisors = divisors,
                      .x = memory.x,
                      .proj_bias = weights.proj_bias,
                      .residual = model.config.residual};
  RECKV_CUDA_TRY(LaunchGate(gate, live.count, stream));

  RECKV_RETURN_IF_ERROR(linears.Run(Projection(layer, live.count), stream));
  if (divisors == nullptr) return {};
  RECKV_CUDA_TRY(LaunchBias({dims.hidden, nullptr, Nonlinearity::kNone, memory.x, divisors},
                            live.count, stream));
  return {};
}

Status Stages::Head() const {
  const Nonlinearity between =
      model.config.head_activation == Activation::kGelu ? Nonlinearity::kGelu : Nonlinearity::kRelu;
  if (model.small_head) {
    HeadArgs head{view,
                  memory.x,
                  model.config.normalize_state,
                  between,
                  RoundUp(model.config.widest_head_row(), 4),
                  static_cast<int32_t>(model.head.size())};
    std::ranges::copy(model.head, head.layers);
    RECKV_CUDA_TRY(LaunchHead(head, rows.candidates, stream));
    return {};
  }

  const UnitRowsArgs unit{model.dims.hidden, memory.x, memory.head[0], model.config.normalize_state,
                          sources};
  RECKV_CUDA_TRY(LaunchUnitRows(unit, rows.candidates, stream));
  for (size_t i = 0; i < model.head.size(); ++i) {
    const HeadLayer& layer = model.head[i];
    float* output = memory.head[(i + 1) % 2];
    RECKV_RETURN_IF_ERROR(linears.Run({.input_type = DType::kFp32,
                                       .output_type = DType::kFp32,
                                       .rows = rows.candidates,
                                       .inputs = layer.inputs,
                                       .outputs = layer.outputs,
                                       .output_stride = layer.outputs,
                                       .x = memory.head[i % 2],
                                       .weight = layer.weight,
                                       .y = output},
                                      stream));
    const BiasArgs bias{layer.outputs, layer.bias,
                        i + 1 < model.head.size() ? between : Nonlinearity::kNone, output};
    RECKV_CUDA_TRY(LaunchBias(bias, rows.candidates, stream));
  }
  return {};
}

std::byte* Stages::NormedOf(int64_t row) const {
  return memory.normed + row * model.dims.hidden * ElementBytes(model.dims.dtype);
}

std::byte* Stages::UvqkOf(int64_t row, Part part) const {
  return memory.uvqk + (row * kParts + part) * model.dims.width * ElementBytes(model.dims.dtype);
}

Status Stages::RunNorm(int layer, Rows some) const {
  const EmbedArgs embed{sources + some.first, model.positions, model.ages,
                        model.config.input_scale()};
  const NormArgs norm{model.dims, XOf(some.first), model.layers[layer].input_norm,
                      NormedOf(some.first), layer == 0 ? embed : EmbedArgs()};
  RECKV_CUDA_TRY(LaunchNorm(norm, some.count, stream));
  return {};
}

Status Stages::MoveInputs(int layer, Rows some, bool store) const {
  const StoredRowsArgs args{.dims = model.dims,
                            .pass = view,
                            .layer = layer,
                            .rows = some.count,
                            .sources = sources + some.first,
                            .x = XOf(some.first),
                            .normed = NormedOf(some.first)};
  RECKV_CUDA_TRY(LaunchStoredRows(args, store, stream));
  return {};
}

Product Stages::Uvqk(int layer, Rows some, Part first, Part end) const {
  const Dimensions& dims = model.dims;
  const size_t part_bytes = ElementBytes(dims.dtype) * dims.width * dims.hidden;
  return {.input_type = dims.dtype,
          .output_type = dims.dtype,
          .rows = some.count,
          .inputs = dims.hidden,
          .outputs = (end - first) * dims.width,
          .output_stride = kParts * dims.width,
          .x = NormedOf(some.first),
          .weight = model.layers[layer].uvqk + first * part_bytes,
          .y = UvqkOf(some.first, first)};
}

Product Stages::Projection(int layer, int32_t count) const {
  return {.input_type = model.dims.dtype,
          .output_type = DType::kFp32,
          .rows = count,
          .inputs = model.config.projected_width(),
          .outputs = model.dims.hidden,
          .output_stride = model.dims.hidden,
          .x = memory.gated,
          .weight = model.layers[layer].proj,
          .y = memory.x,
          .accumulate = model.config.residual || model.layers[layer].proj_bias != nullptr};
}

std::array<std::vector<Product>, 4> Stages::LargeProducts(int32_t count) const {
  // Each layer has other weights, so a pass seldom finds them in L2.
  constexpr int kLayers = 8;
  std::array<std::vector<Product>, 4> shapes;
  for (int i = 0; i < kLayers; ++i) {
    const int layer = i % model.config.num_layers;
    shapes[0].push_back(Uvqk(layer, {0, count}, kPartU, kParts));
    shapes[1].push_back(Uvqk(layer, {0, count}, kPartK, kParts));
    shapes[2].push_back(Uvqk(layer, {0, count}, kPartU, kPartK));
    shapes[3].push_back(Projection(layer, count));
  }
  return shapes;
}

Status Stages::RunActivate(int layer, Rows some, ActivateArgs::Rows which) const {
  const DeviceModel::Layer& weights = model.layers[layer];
  const ActivateArgs activate{.dims = model.dims,
                              .pass = view,
                              .layer = layer,
                              .rows = some.count,
                              .which = which,
                              .sources = sources + some.first,
                              .bias = weights.uvqk_bias,
                              .uvqk = UvqkOf(some.first, kPartU),
                              .own_weights = memory.own_weights,
                              .silu = !model.config.form.silu_only_on_u,
                              .scoring = weights.scoring};
  RECKV_CUDA_TRY(LaunchActivate(activate, stream));
  return {};
}

}  // namespace reckv::cuda
