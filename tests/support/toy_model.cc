#include "tests/support/toy_model.h"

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

// Writes the layer's K and V for the ranges to compute, or checks them for every token.
void RunKernel(const KvLayout& layout, const PagePool& pool, const Plan& plan,
               const std::vector<ToyHistory>& batch, int layer, bool write) {
  const size_t row_bytes = ElementBytes(layout.dtype) * layout.num_heads * layout.head_dim;
  std::vector<uint64_t> row(row_bytes / sizeof(uint64_t) + 1);
  for (size_t h = 0; h < batch.size(); ++h) {
    uint64_t state = Hash64(std::as_bytes(std::span(layout.model_version)), 0);
    auto range = plan.compute[h].begin();
    for (int32_t position = 0; position < std::ssize(batch[h].tokens); ++position) {
      state = Mix(state, batch[h].tokens[position]);
      if (range != plan.compute[h].end() && position == range->end) ++range;
      if (write && (range == plan.compute[h].end() || position < range->begin)) continue;

      const size_t page = plan.kv_indices[plan.kv_indptr[h] + position / pool.page_size];
      for (size_t half = 0; half < 2; ++half) {
        for (size_t i = 0; i < row.size(); ++i) row[i] = Mix(state, layer * 2 + half) + i;
        if (half == 1 && row.size() > 2) row[0] = ToyMarker(batch[h].tokens[0]);
        std::byte* const place =
            pool.layer(layer) +
            ((page * 2 + half) * pool.page_size + position % pool.page_size) * row_bytes;
        if (write) {
          std::memcpy(place, row.data(), row_bytes);
        } else if (std::memcmp(place, row.data(), row_bytes) != 0) {
          throw std::runtime_error(absl::StrFormat("wrong K or V: user %d, layer %d, position %d",
                                                   batch[h].user, layer, position));
        }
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

uint64_t ToyMarker(uint64_t first_token) { return Mix(2, first_token); }

ToyPass::ToyPass(KvLayout layout, std::vector<ToyHistory> batch, FakeStream* stream)
    : layout_(std::move(layout)), batch_(std::move(batch)), stream_(stream) {}

Status ToyPass::Begin(KvCache& cache, BeginOptions options) {
  std::vector<History> histories;
  histories.reserve(batch_.size());
  for (const ToyHistory& history : batch_) histories.push_back({history.user, history.tokens});
  options.stream = stream_;
  RECKV_ASSIGN_OR_RETURN(step_, cache.Begin(histories, options));
  return {};
}

void ToyPass::Launch(bool write) {
  if (stream_ == nullptr) {
    return RunKernel(layout_, step().pool(), step().plan(), batch_, layer_, write);
  }
  stream_->work.emplace_back([layout = layout_, pool = step().pool(), plan = step().plan(),
                              batch = batch_, layer = layer_,
                              write] { RunKernel(layout, pool, plan, batch, layer, write); });
}

Status ToyPass::RunLayer() {
  Launch(/*write=*/true);
  RECKV_ASSIGN_OR_RETURN(const LayerPages ready, step().WaitLayer(layer_, stream_));
  if (ready.replan) {
    ++replans_;
    layer_ = 0;
    return {};
  }
  if (ready.pages != step().pool().layer(layer_)) throw std::runtime_error("wrong layer address");
  Launch(/*write=*/false);
  ++layer_;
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
