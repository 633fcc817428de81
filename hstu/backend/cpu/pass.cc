#include "hstu/backend/cpu/pass.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/status.h"

namespace reckv::cpu {
namespace {

constexpr int kRowsPerTask = 8;
// An element of a row-wise stage, which waits on memory, takes as long as this many multiply-adds.
constexpr double kElementCost = 32;

const std::byte* AsBytes(const float* values) { return reinterpret_cast<const std::byte*>(values); }

// With some slack, so that a history that keeps growing does not remap on every request.
Status Grow(Workspace::Buffer& buffer, size_t size_bytes, bool touches = true) {
  buffer.needed_bytes = std::max(buffer.needed_bytes, size_bytes);
  Arena& arena = buffer.arena;
  if (arena.size() >= size_bytes) return {};
  arena = Arena();
  const size_t mapped_bytes = size_bytes + size_bytes / 8;
  Result<Arena> grown = touches ? Arena::Map(mapped_bytes) : Arena::MapUntouched(mapped_bytes);
  if (!grown.ok()) return grown.status().At("the workspace of a forward pass");
  arena = *std::move(grown);
  return {};
}

void Activate(Activation activation, std::span<float> values) {
  if (activation == Activation::kRelu) {
    for (float& value : values) value = std::max(value, 0.0F);
    return;
  }
  for (float& value : values) value *= (1 + std::erf(value / std::numbers::sqrt2_v<float>)) / 2;
}

}  // namespace

CpuPass::CpuPass(CpuBackend& backend)
    : backend_(backend),
      config_(backend.weights_.config),
      kernels_(backend.kernels_),
      pool_(*backend.pool_),
      workspace_(backend.TakeWorkspace()) {}

Result<PagePool> CpuPass::ScratchPool(int32_t pages, int32_t page_size, int layers) {
  const size_t token_bytes = 2 * ElementBytes(config_.dtype) * config_.attention_width();
  const size_t layer_bytes = token_bytes * page_size * pages;
  // Several passes fill the pages of several layers, and may let other work by in between.
  RECKV_RETURN_IF_ERROR(Grow(workspace_->pages, layer_bytes * layers, /*touches=*/layers == 1));
  return PagePool{workspace_->pages.arena.data(), layers > 1 ? layer_bytes : 0, pages, page_size};
}

Status CpuPass::Prepare(const PassPlan& plan, const PagePool& pool) {
  plan_ = &plan;
  attention_.emplace(kernels_, config_, plan, pool, pool_.threads());
  const size_t all_rows = plan.rows() + plan.restored_rows();
  key_rows_.resize(all_rows);
  value_rows_.resize(all_rows);
  AddressInputs();
  key_parts_.clear();
  for (const RowRun& run : plan.runs) {
    if (run.candidates)
      key_parts_.insert(key_parts_.end(), run.rows, KeyParts(config_, run.first_position));
  }

  const size_t rows = plan.rows();
  const size_t candidates = plan.candidate_rows();
  const int hidden = config_.hidden_size;
  const int width = config_.attention_width();
  const int head_width = config_.widest_head_row();
  const struct {
    Matrix& matrix;
    size_t rows;
    int columns;
  } shapes[] = {{x_, all_rows, hidden},
                {linear_input_.rows, all_rows, std::max(hidden, config_.projected_width())},
                {u_, rows, width},
                {q_, rows, width},
                {own_kv_, 2 * candidates, width},
                {parts_, attention_->part_rows(), width},
                {head_[0], candidates, head_width},
                {head_[1], candidates, head_width}};
  size_t floats = attention_->scratch_floats() + all_rows * LinearInput::kFloatsPerRow;
  for (const auto& shape : shapes) floats += shape.rows * Matrix::StrideFor(shape.columns);
  RECKV_RETURN_IF_ERROR(Grow(workspace_->activations, floats * sizeof(float)));

  auto* next = reinterpret_cast<float*>(workspace_->activations.arena.data());
  for (const auto& shape : shapes) {
    shape.matrix = {next, Matrix::StrideFor(shape.columns)};
    next = shape.matrix.row(shape.rows);
  }
  scratch_ = next;
  linear_input_.Place(all_rows, next + attention_->scratch_floats());
  return {};
}

Status CpuPass::Embed() {
  const Weights& weights = backend_.weights_;
  const int hidden = config_.hidden_size;
  const float factor = config_.input_scale();
  return ReadWeights(weights.file.get(), [&](WeightsFile::Reader& reader) {
    const int rows = plan_->rows();
    ForRows(0, rows + plan_->restored_rows(), hidden, [&](int row) {
      const RowInput& input =
          row < rows ? plan_->inputs[row] : plan_->stored.restored_rows[row - rows];
      auto* const buffer = reinterpret_cast<std::byte*>(linear_input_.rows.row(row));
      const auto add = [&](const Tensor& table, int64_t table_row, float times) {
        kernels_.add_scaled(table.dtype, table.Rows(table_row, 1, reader, buffer), times, hidden,
                            x_.row(row));
      };
      std::fill_n(x_.row(row), hidden, 0.0F);
      if (input.table_row >= 0) add(weights.embeddings[input.table], input.table_row, factor);
      if (input.vector != nullptr)
        kernels_.add_scaled(input.vector_dtype, input.vector, factor, hidden, x_.row(row));
      if (weights.ages.present()) add(weights.ages, input.age_row, 1);
      if (weights.positions.present()) add(weights.positions, input.position_row, 1);
    });
  });
}

Status CpuPass::Project(int layer) {
  const ThreadPool::Preemptible preemptible(preemption_);
  const CpuBackend::Layer& weights = backend_.layers_[layer];
  ForRows(0, plan_->rows(), config_.hidden_size, [&](int row) {
    Norm(weights.input_norm, x_.row(row), row);
    if (layer > 0 && row < std::ssize(input_offsets_)) StoreInput(layer, row);
  });

  AddressKeysAndValues(layer);
  const LinearJob jobs[] = {KvJob(weights.v, value_rows_),
                            KvJob(weights.k, key_rows_),
                            {&weights.u, linear_input_, Finish::kSilu, u_},
                            {&weights.q, linear_input_,
                             config_.form.silu_only_on_u ? Finish::kStore : Finish::kSilu, q_}};
  const int first_live = FirstLiveRow(layer);
  const int live_rows = plan_->rows() - first_live;
  if (!weights.uq_norm) {
    RunLinears(kernels_, pool_, std::span(jobs).first(2), 0, first_live);
    RunLinears(kernels_, pool_, jobs, first_live, live_rows);
    return {};
  }
  RunLinears(kernels_, pool_, std::span(jobs).first(2), 0, plan_->rows());
  ForRows(first_live, plan_->rows(), config_.hidden_size,
          [&](int row) { Norm(*weights.uq_norm, x_.row(row), row); });
  RunLinears(kernels_, pool_, std::span(jobs).last(2), first_live, live_rows);
  return {};
}

Status CpuPass::Mix(int layer) {
  const ThreadPool::Preemptible preemptible(preemption_);
  const CpuBackend::Layer& weights = backend_.layers_[layer];
  const int first_live = FirstLiveRow(layer);
  const int width = config_.attention_width();
  attention_->Run(pool_, layer, /*with_history=*/first_live == 0,
                  {.queries = q_,
                   .output = linear_input_.rows.From(0, config_.projected_width() - width),
                   .parts = parts_,
                   .scratch = scratch_,
                   .bias = weights.bias ? &*weights.bias : nullptr,
                   .gains = weights.balance.attention()});
  // A candidate adds up several rows first.
  ForRows(first_live, plan_->rows(), kMaxKeyParts * width, [&](int row) { Gate(layer, row); });

  const LinearJob job{&weights.proj, linear_input_,
                      config_.residual ? Finish::kAdd : Finish::kStore, x_};
  RunLinears(kernels_, pool_, {&job, 1}, first_live, plan_->rows() - first_live);
  return {};
}

void CpuPass::Gate(int layer, int row) {
  const int width = config_.attention_width();
  const float factor = config_.attention_factor(plan_->inputs[row].scaling_seqlen);
  float* const input = linear_input_.rows.row(row);
  float* const sum = input + config_.projected_width() - width;
  if (row >= plan_->history_rows) GatherCandidate(layer, row, sum);
  if (config_.form.concat_output) {
    std::copy_n(u_.row(row), width, input);
    std::transform(sum, sum + width, input + width, [&](float value) { return value * factor; });
  }
  NormWeights norm = backend_.layers_[layer].output_norm;
  const int heads = config_.form.group_norm ? 1 : config_.num_heads;
  norm.size = heads * config_.head_dim;
  norm.padding = heads * (config_.head_dim - config_.value_dim());
  for (int column = 0; column < width;
       column += norm.size, norm.scale += norm.size, norm.shift += norm.size) {
    kernels_.layer_norm(norm, sum + column, factor, u_.row(row) + column, sum + column);
  }
  const std::vector<float>& gains = backend_.layers_[layer].balance.projection;
  for (size_t column = 0; column < gains.size(); ++column) input[column] *= gains[column];
  QuantizeRow(kernels_, linear_input_, row, config_.projected_width());
}

LinearJob CpuPass::KvJob(const PackedLinear& weights, std::vector<std::byte*>& rows) const {
  return {
      &weights, linear_input_, config_.form.silu_only_on_u ? Finish::kNarrow : Finish::kSiluNarrow,
      {},       config_.dtype, rows.data()};
}

Status CpuPass::Head() {
  const int hidden = config_.hidden_size;
  const int first = plan_->history_rows;
  ForRows(first, plan_->rows(), hidden, [&](int row) {
    const float* const x = x_.row(row);
    const float length = std::sqrt(kernels_.dot(DType::kFp32, AsBytes(x), x, hidden));
    float* const unit = head_[0].row(row - first);
    std::fill_n(unit, hidden, 0.0F);
    kernels_.add_scaled(DType::kFp32, AsBytes(x),
                        config_.normalize_state ? 1 / std::max(length, 1e-6F) : 1, hidden, unit);
  });

  for (const PackedLinear& weights : backend_.head_.linears) {
    const LinearJob job{&weights, {head_[0]}, Finish::kStore, head_[1]};
    RunLinears(InFp32(kernels_), pool_, {&job, 1}, 0, plan_->candidate_rows());
    std::swap(head_[0], head_[1]);
    if (&weights == &backend_.head_.linears.back()) break;
    ForRows(first, plan_->rows(), weights.outputs, [&](int row) {
      Activate(config_.head_activation, std::span(head_[0].row(row - first), weights.outputs));
    });
  }
  return {};
}

Status CpuPass::ReadOutputs(std::span<float> outputs) {
  const size_t width = config_.pass_outputs();
  for (int row = 0; row < plan_->candidate_rows(); ++row) {
    std::copy_n(head_[0].row(row), width, &outputs[row * width]);
  }
  return {};
}

void CpuPass::ForRows(int first_row, int end_row, int columns,
                      absl::FunctionRef<void(int row)> body) {
  const int rows = end_row - first_row;
  pool_.For(DivCeil(rows, kRowsPerTask), kElementCost * rows * columns, [&](int64_t task, int) {
    const auto begin = static_cast<int>(first_row + task * kRowsPerTask);
    for (int row = begin; row < std::min(begin + kRowsPerTask, end_row); ++row) body(row);
  });
}

void CpuPass::Norm(const NormWeights& norm, const float* x, int row) {
  kernels_.layer_norm(norm, x, 1, nullptr, linear_input_.rows.row(row));
  QuantizeRow(kernels_, linear_input_, row, config_.hidden_size);
}

int CpuPass::FirstLiveRow(int layer) const {
  return layer + 1 == config_.num_layers ? plan_->history_rows : 0;
}

void CpuPass::AddressKeysAndValues(int layer) {
  for (const RowRun& run : plan_->runs) {
    const PagedKv kv = attention_->KvOf(plan_->pages.data() + run.first_page, layer);
    for (int i = 0, row = run.first_row; i < run.rows; ++i, ++row) {
      if (run.candidates) {
        const int candidate = row - plan_->history_rows;
        key_rows_[row] = reinterpret_cast<std::byte*>(own_kv_.row(2 * candidate));
        value_rows_[row] = reinterpret_cast<std::byte*>(own_kv_.row(2 * candidate + 1));
      } else {
        key_rows_[row] = kv.key(run.first_position + i);
        value_rows_[row] = key_rows_[row] + kv.value_offset();
      }
    }
  }
}

// Adds up a candidate's attention: each part of its history, then the candidate itself.
void CpuPass::GatherCandidate(int layer, int row, float* sum) const {
  const std::optional<PairBias>& bias = backend_.layers_[layer].bias;
  const int width = config_.attention_width();
  const int head_dim = config_.head_dim;
  const size_t candidate = row - plan_->history_rows;
  std::fill_n(sum, width, 0.0F);
  for (int part = 0; part < key_parts_[candidate]; ++part) {
    const float* const terms = parts_.row(part * key_parts_.size() + candidate);
    kernels_.add_scaled(DType::kFp32, AsBytes(terms), 1, width, sum);
  }
  for (int column = 0; column < width; column += head_dim) {
    const size_t offset = column * ElementBytes(config_.dtype);
    const float score =
        kernels_.dot(config_.dtype, key_rows_[row] + offset, q_.row(row) + column, head_dim) /
            config_.attention_divisor() +
        (bias ? bias->Own(column / head_dim, plan_->inputs[row]) : 0);
    kernels_.add_scaled(config_.dtype, value_rows_[row] + offset, score / (1 + std::exp(-score)),
                        head_dim, sum + column);
  }
}

}  // namespace reckv::cpu
