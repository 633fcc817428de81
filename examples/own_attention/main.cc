// KvCache under a model of the caller's own: a toy with one head of softmax attention, on the CPU.
#include <array>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <vector>

#include "reckv/kv_cache.h"

namespace {

constexpr int kLayers = 2;
constexpr int kDim = 8;
using Vector = std::array<float, kDim>;

// The K (part 0) or V (part 1) of one position, in a layer of [pages][K, V][page_size][kDim].
float* Slot(const reckv::Step& step, int layer, int position, int part) {
  const int size = step.pool().page_size;
  const int64_t page = step.plan().kv_indices[position / size];
  return reinterpret_cast<float*>(step.pool().layer(layer)) +
         ((page * 2 + part) * size + position % size) * kDim;
}

// Adds to `x` what it sees in positions [0, end).
void Attend(const reckv::Step& step, int layer, int end, Vector& x) {
  Vector sum = {};
  float total = 0;
  for (int position = 0; position < end; ++position) {
    const float* const k = Slot(step, layer, position, 0);
    const float* const v = Slot(step, layer, position, 1);
    const float weight = std::exp(std::inner_product(x.begin(), x.end(), k, 0.0F) / kDim);
    for (int c = 0; c < kDim; ++c) sum[c] += weight * v[c];
    total += weight;
  }
  for (int c = 0; c < kDim; ++c) x[c] += sum[c] / total;
}

// Scores a fixed candidate against the history, computing only the positions that the plan lists.
reckv::Result<float> Score(reckv::KvCache& cache, const reckv::History& history) {
  reckv::Result<reckv::Step> step = cache.Begin({&history, 1});
  if (!step.ok()) return step.status();

  std::map<int, Vector> states;
  Vector candidate = {};
  for (int layer = 0; layer < kLayers; ++layer) {
    if (layer == 0) {
      candidate.fill(0.5F);
      for (const auto [begin, end] : step->plan().compute[0]) {
        for (int p = begin; p < end; ++p) {
          for (int c = 0; c < kDim; ++c) states[p][c] = std::sin(history.tokens[p] * (c + 1.0F));
        }
      }
    }
    // New pages may be written at once, while the cached ones are still on their way.
    for (const auto& [position, x] : states) {
      for (int c = 0; c < kDim; ++c) {
        Slot(*step, layer, position, 0)[c] = std::cos(x[c]);
        Slot(*step, layer, position, 1)[c] = std::tanh(x[c]);
      }
    }
    const reckv::Result<reckv::LayerPages> ready = step->WaitLayer(layer);
    if (!ready.ok()) return ready.status();
    if (ready->replan) {  // A load failed, and the plan now lists its positions too.
      layer = -1;
      continue;
    }
    for (auto& [position, x] : states) Attend(*step, layer, position + 1, x);
    Attend(*step, layer, static_cast<int>(history.tokens.size()), candidate);
  }

  std::cout << "computed " << states.size() << " of " << history.tokens.size() << " tokens\n";
  if (const reckv::Status status = step->Commit(); !status.ok()) return status;
  return candidate[0];
}

reckv::Status Run() {
  const reckv::KvLayout layout = {.num_layers = kLayers,
                                  .num_heads = 1,
                                  .head_dim = kDim,
                                  .dtype = reckv::DType::kFp32,
                                  .model_version = "toy-1"};
  reckv::Result<reckv::KvCache> cache =
      reckv::KvCache::Open({.device = "cpu", .gpu_cache_gb = 0.01, .cpu_cache_gb = 0.01}, layout);
  if (!cache.ok()) return cache.status();

  std::vector<uint64_t> tokens(300);
  std::iota(tokens.begin(), tokens.end(), 1000);
  for (int visit = 0; visit < 2; ++visit) {
    const reckv::Result<float> score = Score(*cache, {.user = 7, .tokens = tokens});
    if (!score.ok()) return score.status();
    std::cout << "score " << *score << '\n';
    // So that the next visit loads from host memory.
    if (reckv::Status status = cache->Evict(reckv::Tier::kGpu); !status.ok()) return status;
  }
  return {};
}

}  // namespace

int main() {
  const reckv::Status status = Run();
  if (!status.ok()) std::cerr << "own_attention: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
