#include "hstu/cpu/pass.h"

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
Status Grow(Arena& arena, size_t size_bytes) {
  if (arena.size() >= size_bytes) return {};
  arena = Arena();
  Result<Arena> grown = Arena::Map(size_bytes + size_bytes / 8);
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

CpuPass::~CpuPass() { backend_.ReturnWorkspace(std::move(workspace_)); }

Result<PagePool> CpuPass::ScratchPool(int32_t pages, int32_t page_size) {
  const size_t token_bytes = 2 * ElementBytes(config_.dtype) * config_.attention_width();
  RECKV_RETURN_IF_ERROR(Grow(workspace_.pages, token_bytes * page_size * pages));
  return PagePool{.data = workspace_.pages.data(), .pages = pages, .page_size = page_size};
}

Status CpuPass::Prepare(const PassPlan& plan, const PagePool& pool) {
  plan_ = &plan;
  attention_.emplace(config_, plan, pool, pool_.threads());
  key_rows_.resize(plan.rows());
  value_rows_.resize(plan.rows());
  key_parts_.clear();
  for (const RowRun& run : plan.runs) {
    if (run.candidates) key_parts_.insert(key_parts_.end(), run.rows, KeyParts(run.first_position));
  }

  const size_t rows = plan.rows();
  const size_t candidates = plan.candidate_rows();
  const int hidden = config_.hidden_size;
  const int width = config_.attention_width();
  const int head_width = std::max(hidden, std::ranges::max(config_.head_sizes));
  const struct {
    Matrix& matrix;
    size_t rows;
    int columns;
  } shapes[] = {{x_, rows, hidden},
                {linear_input_, rows, std::max(hidden, width)},
                {u_, rows, width},
                {q_, rows, width},
                {own_kv_, 2 * candidates, width},
                {parts_, attention_->part_rows(), width},
                {head_[0], candidates, head_width},
                {head_[1], candidates, head_width}};
  size_t floats = attention_->scratch_floats();
  for (const auto& shape : shapes) floats += shape.rows * Matrix::StrideFor(shape.columns);
  RECKV_RETURN_IF_ERROR(Grow(workspace_.activations, floats * sizeof(float)));

  auto* next = reinterpret_cast<float*>(workspace_.activations.data());
  for (const auto& shape : shapes) {
    shape.matrix = {next, Matrix::StrideFor(shape.columns)};
    next = shape.matrix.row(shape.rows);
  }
  scratch_ = next;
  return {};
}

Status CpuPass::Embed() {
  const Weights& weights = backend_.weights_;
  const int hidden = config_.hidden_size;
  const float factor = weights.positions.present() ? std::sqrt(static_cast<float>(hidden)) : 1;
  ForRows(0, hidden, [&](int row) {
    const RowInput& input = plan_->inputs[row];
    const auto add = [&](const Tensor& table, int64_t table_row, float times) {
      kernels_.add_scaled(table.dtype, table.row(table_row), times, hidden, x_.row(row));
    };
    std::fill_n(x_.row(row), hidden, 0.0F);
    if (input.table_row >= 0) add(weights.embeddings[input.table], input.table_row, factor);
    if (weights.positions.present()) add(weights.positions, input.position_row, 1);
  });
  return {};
}

Status CpuPass::Project(int layer) {
  const CpuBackend::Layer& weights = backend_.layers_[layer];
  ForRows(0, config_.hidden_size, [&](int row) {
    kernels_.layer_norm(weights.input_norm, x_.row(row), 1, nullptr, linear_input_.row(row));
  });

  AddressKeysAndValues(layer);
  const LinearJob jobs[] = {
      {&weights.v, linear_input_, Finish::kSiluNarrow, {}, config_.dtype, value_rows_.data()},
      {&weights.k, linear_input_, Finish::kSiluNarrow, {}, config_.dtype, key_rows_.data()},
      {&weights.u, linear_input_, Finish::kSilu, u_},
      {&weights.q, linear_input_, Finish::kSilu, q_}};
  const int first_live = FirstLiveRow(layer);
  RunLinears(kernels_, pool_, std::span(jobs).first(2), 0, first_live);
  RunLinears(kernels_, pool_, jobs, first_live, plan_->rows() - first_live);
  return {};
}

Status CpuPass::Mix(int layer) {
  const CpuBackend::Layer& weights = backend_.layers_[layer];
  const int first_live = FirstLiveRow(layer);
  attention_->Run(kernels_, pool_, layer, /*with_history=*/first_live == 0,
                  {.queries = q_, .output = linear_input_, .parts = parts_, .scratch = scratch_});

  const int width = config_.attention_width();
  const float factor = 1 / config_.scaling_seqlen;
  ForRows(first_live, width, [&](int row) {
    float* const sum = linear_input_.row(row);
    if (row >= plan_->history_rows) GatherCandidate(row, sum);
    kernels_.layer_norm(weights.output_norm, sum, factor, u_.row(row), sum);
  });

  const LinearJob job{&weights.proj, linear_input_,
                      config_.residual ? Finish::kAdd : Finish::kStore, x_};
  RunLinears(kernels_, pool_, {&job, 1}, first_live, plan_->rows() - first_live);
  return {};
}

Status CpuPass::Head() {
  const int hidden = config_.hidden_size;
  const int first = plan_->history_rows;
  ForRows(first, hidden, [&](int row) {
    const float* const x = x_.row(row);
    const float length = std::sqrt(kernels_.dot(DType::kFp32, AsBytes(x), x, hidden));
    float* const unit = head_[0].row(row - first);
    std::fill_n(unit, hidden, 0.0F);
    kernels_.add_scaled(DType::kFp32, AsBytes(x), 1 / std::max(length, 1e-6F), hidden, unit);
  });

  for (const PackedLinear& weights : backend_.head_) {
    const LinearJob job{&weights, head_[0], Finish::kStore, head_[1]};
    RunLinears(kernels_, pool_, {&job, 1}, 0, plan_->candidate_rows());
    std::swap(head_[0], head_[1]);
    if (&weights == &backend_.head_.back()) break;
    ForRows(first, weights.outputs, [&](int row) {
      Activate(config_.head_activation, std::span(head_[0].row(row - first), weights.outputs));
    });
  }
  return {};
}

Status CpuPass::ReadLogits(std::span<float> logits) {
  const size_t outputs = config_.head_sizes.back();
  for (int row = 0; row < plan_->candidate_rows(); ++row) {
    std::copy_n(head_[0].row(row), outputs, &logits[row * outputs]);
  }
  return {};
}

void CpuPass::ForRows(int first_row, int columns, absl::FunctionRef<void(int row)> body) {
  const int rows = plan_->rows() - first_row;
  pool_.For(DivCeil(rows, kRowsPerTask), kElementCost * rows * columns, [&](int64_t task, int) {
    const auto begin = static_cast<int>(first_row + task * kRowsPerTask);
    for (int row = begin; row < std::min(begin + kRowsPerTask, plan_->rows()); ++row) body(row);
  });
}

int CpuPass::FirstLiveRow(int layer) const {
  return layer + 1 == config_.num_layers ? plan_->history_rows : 0;
}

void CpuPass::AddressKeysAndValues(int layer) {
  for (const RowRun& run : plan_->runs) {
    const PagedKv kv = attention_->KvOf(run, layer);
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
void CpuPass::GatherCandidate(int row, float* sum) const {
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
        std::sqrt(static_cast<float>(head_dim));
    kernels_.add_scaled(config_.dtype, value_rows_[row] + offset, score / (1 + std::exp(-score)),
                        head_dim, sum + column);
  }
}

}  // namespace reckv::cpu
