#include "tests/support/toy_model.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "base/hash.h"
#include "base/status.h"

namespace reckv {
namespace {

uint64_t Mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9E3779B97F4A7C15U;
  return state ^ (state >> 29);
}

// Each head holds the least and the greatest of 16 evenly spaced values, and others of them.
void MakeLossless(const KvLayout& layout, std::vector<uint64_t>& row) {
  const uint64_t bits = row.back();
  std::vector<float> values(static_cast<size_t>(layout.num_heads) * layout.head_dim);
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t place = i % layout.head_dim;
    values[i] = 17.0F * static_cast<float>(place < 2 ? 15 * place : (bits >> (4 * (i % 16))) % 16);
  }
  std::memcpy(row.data(), values.data(), values.size() * sizeof(float));
}

void WriteOrCheck(bool write, const std::vector<uint64_t>& row, size_t bytes, std::byte* place,
                  UserId user, int layer, int32_t position) {
  if (write) {
    std::memcpy(place, row.data(), bytes);
  } else if (std::memcmp(place, row.data(), bytes) != 0) {
    throw std::runtime_error(
        absl::StrFormat("wrong bytes: user %d, layer %d, position %d", user, layer, position));
  }
}

// Writes the layer's K and V for the pages to compute or to restore, or checks them for every
// token. A token's input is the start of its V. All inputs are seen to before any K or V is
// written.
void RunKernel(const KvLayout& layout, const PagePool& pool, const Plan& plan,
               const std::vector<ToyHistory>& batch, int layer, ToyKernel kernel,
               bool suits_codecs) {
  const size_t row_bytes = ElementBytes(layout.dtype) * layout.num_heads * layout.head_dim;
  std::vector<uint64_t> row(row_bytes / sizeof(uint64_t) + 1);
  const InputPlan& inputs = plan.inputs;
  for (const bool of_inputs : {true, false}) {
    if (of_inputs && (inputs.slots.empty() || layer == 0 || kernel == ToyKernel::kCheck)) continue;
    for (size_t h = 0; h < batch.size(); ++h) {
      uint64_t state = Hash64(std::as_bytes(std::span(layout.model_version)), 0);
      for (int32_t position = 0; position < std::ssize(batch[h].tokens); ++position) {
        state = Mix(state, batch[h].tokens[position]);
        const size_t nth = plan.kv_indptr[h] + position / pool.page_size;
        const int32_t slot = inputs.slots.empty() ? InputPlan::kNothing : inputs.slots[nth];
        const auto holds = [&](TokenRange range) {
          return range.begin <= position && position < range.end;
        };
        if (kernel == ToyKernel::kWrite && std::ranges::none_of(plan.compute[h], holds)) continue;
        if (kernel == ToyKernel::kRestore && slot != InputPlan::kRestore) continue;

        const size_t token = position % pool.page_size;
        std::byte* const page =
            pool.layer(layer) + size_t{2} * plan.kv_indices[nth] * pool.page_size * row_bytes;
        for (size_t half = 0; half < 2; ++half) {
          for (size_t i = 0; i < row.size(); ++i) row[i] = Mix(state, layer * 2 + half) + i;
          if (half == 1 && row.size() > 2) row[0] = ToyMarker(batch[h].tokens[0]);
          if (suits_codecs) MakeLossless(layout, row);
          if (of_inputs) continue;
          WriteOrCheck(kernel != ToyKernel::kCheck, row, row_bytes,
                       page + (half * pool.page_size + token) * row_bytes, batch[h].user, layer,
                       position);
        }
        if (!of_inputs || slot == InputPlan::kNothing) continue;
        std::byte* const rows =
            slot < 0 ? page
                     : inputs.pool.layer(layer - 1) + inputs.row_bytes * slot * pool.page_size;
        WriteOrCheck(slot >= 0, row, inputs.row_bytes, rows + token * inputs.row_bytes,
                     batch[h].user, layer, position);
      }
    }
  }
}

}  // namespace

void FakeStream::RunOne() {
  if (work.empty()) return;
  const std::function<void()> next = std::move(work.front());
  work.pop_front();
  next();
}

void FakeStream::Synchronize() {
  while (!work.empty()) RunOne();
}

ToyHistory HistoryOf(UserId user, size_t tokens) {
  ToyHistory history = {.user = user};
  for (size_t i = 0; i < tokens; ++i) history.tokens.push_back(Mix(Mix(1, user), i));
  return history;
}

ToyHistory Renamed(ToyHistory history) {
  for (uint64_t& token : history.tokens) token = ~token;
  return history;
}

History WithFormerName(const ToyHistory& renamed, const std::string& former_version) {
  return {.user = renamed.user, .tokens = renamed.tokens, .former = [&renamed, former_version] {
            return FormerName{former_version, Renamed(renamed).tokens};
          }};
}

uint64_t ToyMarker(uint64_t first_token) { return Mix(2, first_token); }

ToyPass::ToyPass(KvLayout layout, std::vector<ToyHistory> batch, FakeStream* stream)
    : layout_(std::move(layout)), batch_(std::move(batch)), stream_(stream) {}

Status ToyPass::Begin(KvCache& cache, BeginOptions options) {
  std::vector<History> histories;
  histories.reserve(batch_.size());
  std::deque<ToyHistory> renamed;
  for (const ToyHistory& history : batch_) {
    histories.push_back(
        renames_ ? WithFormerName(renamed.emplace_back(Renamed(history)), layout_.model_version)
                 : History{history.user, history.tokens});
  }
  options.stream = stream_;
  options.handles_inputs = true;
  RECKV_ASSIGN_OR_RETURN(step_, cache.Begin(histories, options));
  return {};
}

void ToyPass::Launch(ToyKernel kernel) {
  if (stream_ == nullptr) {
    return RunKernel(layout_, step().pool(), step().plan(), batch_, layer_, kernel, suits_codecs_);
  }
  stream_->work.emplace_back([layout = layout_, pool = step().pool(), plan = step().plan(),
                              batch = batch_, layer = layer_, kernel,
                              suits_codecs = suits_codecs_] {
    RunKernel(layout, pool, plan, batch, layer, kernel, suits_codecs);
  });
}

void ToyPass::Restore() {
  if (step().plan().inputs.slots.empty() || layer_ != restored_layers_) return;
  Launch(ToyKernel::kRestore);
  ++restored_layers_;
}

Status ToyPass::RunLayer() {
  Launch(ToyKernel::kWrite);
  RECKV_ASSIGN_OR_RETURN(const LayerPages ready, step().WaitLayer(layer_, stream_));
  if (ready.replan) {
    ++replans_;
    layer_ = 0;
    return {};
  }
  if (ready.pages != step().pool().layer(layer_)) throw std::runtime_error("wrong layer address");
  Restore();
  Launch(ToyKernel::kCheck);
  ++layer_;
  return {};
}

Status ToyPass::RunLayerCarelessly() {
  Launch(ToyKernel::kWrite);
  const Result<LayerPages> ready = step().WaitLayer(layer_, stream_);
  if (ready.ok() && !ready->replan) Restore();
  ++layer_;
  RECKV_RETURN_IF_ERROR(ready.status());
  replans_ += ready->replan ? 1 : 0;
  return {};
}

Status ToyPass::Finish() {
  while (!ran_all_layers()) RECKV_RETURN_IF_ERROR(RunLayer());
  return step().Commit(stream_);
}

TokenCounts ToyPass::tokens() {
  TokenCounts total;
  for (const TokenCounts& counts : step().plan().tokens) total += counts;
  return total;
}

}  // namespace reckv
