#include "hstu/cuda/stages.h"

namespace reckv::cuda {

Status Stages::Embed() const { return RunEmbed({0, rows.all}); }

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
  RECKV_RETURN_IF_ERROR(layer == 0 ? RunEmbed(restored)
                                   : MoveInputs(layer, restored, /*store=*/false));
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
  if (model.fused_attention) {
    RECKV_CUDA_TRY(LaunchFusedAttention(attention, model.attention_blocks, stream));
  } else {
    RECKV_CUDA_TRY(LaunchSimpleAttention(attention, model.attention_blocks, stream));
  }

  const bool concat = model.config.form.concat_output;
  float* const divisors = concat && dims.dtype == DType::kFp16 ? memory.divisors : nullptr;
  const GateArgs gate{.dims = dims,
                      .schedule = schedule,
                      .partials = memory.partials,
                      .partial_type = PartialSumType(dims.dtype, model.fused_attention),
                      .own_weights = memory.own_weights,
                      .sources = sources,
                      .uvqk = memory.uvqk,
                      .bias = weights.uvqk_bias,
                      .norm = weights.output_norm,
                      .gated = memory.gated,
                      .groups = model.config.form.group_norm ? dims.heads : 1,
                      .concat = concat,
                      .divisors = divisors,
                      .x = memory.x};
  RECKV_CUDA_TRY(LaunchGate(gate, live.count, stream));

  RECKV_RETURN_IF_ERROR(linears.Run({.input_type = dims.dtype,
                                     .output_type = DType::kFp32,
                                     .rows = live.count,
                                     .inputs = model.config.projected_width(),
                                     .outputs = dims.hidden,
                                     .output_stride = dims.hidden,
                                     .x = memory.gated,
                                     .weight = weights.proj,
                                     .y = memory.x,
                                     .accumulate = model.config.residual},
                                    stream));
  if (weights.proj_bias == nullptr && divisors == nullptr) return {};
  RECKV_CUDA_TRY(
      LaunchBias({dims.hidden, weights.proj_bias, Nonlinearity::kNone, memory.x, divisors},
                 live.count, stream));
  return {};
}

Status Stages::Head() const {
  const UnitRowsArgs unit{model.dims.hidden, memory.x, memory.head[0], model.config.normalize_state,
                          sources};
  RECKV_CUDA_TRY(LaunchUnitRows(unit, rows.candidates, stream));

  const Nonlinearity between =
      model.config.head_activation == Activation::kGelu ? Nonlinearity::kGelu : Nonlinearity::kRelu;
  for (size_t i = 0; i < model.head.size(); ++i) {
    const DeviceModel::HeadLayer& layer = model.head[i];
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

Status Stages::RunEmbed(Rows some) const {
  const EmbedArgs embed{.dims = model.dims,
                        .sources = sources + some.first,
                        .positions = model.positions,
                        .ages = model.ages,
                        .scale = model.config.input_scale(),
                        .x = XOf(some.first)};
  RECKV_CUDA_TRY(LaunchEmbed(embed, some.count, stream));
  return {};
}

Status Stages::RunNorm(int layer, Rows some) const {
  const NormArgs norm{model.dims, XOf(some.first), model.layers[layer].input_norm,
                      NormedOf(some.first)};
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

Status Stages::RunUvqk(int layer, Rows some, Part first, Part end) const {
  const Dimensions& dims = model.dims;
  const size_t part_bytes = ElementBytes(dims.dtype) * dims.width * dims.hidden;
  return linears.Run({.input_type = dims.dtype,
                      .output_type = dims.dtype,
                      .rows = some.count,
                      .inputs = dims.hidden,
                      .outputs = (end - first) * dims.width,
                      .output_stride = kParts * dims.width,
                      .x = NormedOf(some.first),
                      .weight = model.layers[layer].uvqk + first * part_bytes,
                      .y = UvqkOf(some.first, first)},
                     stream);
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
