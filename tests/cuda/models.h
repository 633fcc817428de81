// A small model on a chosen device, whose answers are checked against the float64 reference.
#pragma once

#include <random>
#include <span>
#include <vector>

#include "base/units.h"
#include "hstu/model.h"
#include "tests/support/hstu_models.h"
#include "tests/support/hstu_reference.h"
#include "tests/support/status.h"

namespace reckv {

// A GPU also rounds the inputs of its linears, and Q, to the model's dtype.
constexpr double GpuTolerance(DType dtype) {
  if (dtype == DType::kFp32) return 2e-4;
  return dtype == DType::kFp16 ? 0.01 : 0.1;
}

// fp16, because its tolerance is far below what a wrong page does to a logit.
inline ModelConfig TinyConfig() { return SmallModelConfig(DType::kFp16, 16, 1, 32); }

// The layers of `config` alone.
inline ModelConfig StackConfig(ModelConfig config) {
  config.format = 2;
  config.kind = ModelKind::kStack;
  config.head_sizes = {};
  config.action_table.reset();
  return config;
}

// Pages of 16 tokens, and room for `gpu_blocks` and `cpu_blocks` of TinyConfig's.
inline Options TinyOptions(const std::string& device, int gpu_blocks = 64, int cpu_blocks = 64) {
  constexpr size_t kBlockBytes = 4 * kKiB;
  return {.device = device,
          .threads = 1,
          .gpu_cache_gb = ToGiB(gpu_blocks * kBlockBytes),
          .cpu_cache_gb = ToGiB(cpu_blocks * kBlockBytes),
          .page_size = 16,
          .prefix_cache_min_tokens = 0,
          .model_version = "tiny",
          .load_timeout_ms = 60'000,  // Simulated kernels are slow.
          .restore = Restore::kLoad,
          .max_batch_tokens = 160};  // So that the longer tests outgrow what is reserved.
}

class CheckedModel {
 public:
  CheckedModel(const ModelConfig& config, const Options& options,
               uint64_t max_pass_bytes = kMaxPassBytes)
      : model_(Must(MakeModel(Must(RandomWeights(config, 1)), options, max_pass_bytes))) {}

  const Model& operator*() const { return model_; }
  const Model* operator->() const { return &model_; }
  const Weights& weights() const { return WeightsOf(model_); }

  Request MakeRequest(int events, int candidates) {
    return RandomRequest(weights(), events, candidates, random_);
  }

  // Scores `batch`, through `cache` if there is one, and gives the sum of its token counts.
  TokenCounts Check(const std::vector<Request>& batch, KvCache* cache = nullptr) const {
    const std::vector<Answer> answers =
        Must(cache != nullptr ? model_.forward_with_kvcache(batch, *cache)
                              : model_.forward_nokvcache(batch));
    TokenCounts tokens;
    for (size_t i = 0; i < batch.size(); ++i) {
      EXPECT_TRUE(LogitsNear(answers[i].logits, ReferenceOutputs(weights(), batch[i]),
                             GpuTolerance(weights().config.dtype)))
          << "request " << i;
      tokens += answers[i].tokens;
    }
    return tokens;
  }

 private:
  Model model_;
  std::mt19937_64 random_;
};

// Four users of two whole pages each. A cache with two GPUs gives new users to both.
inline std::vector<Request> WarmUsersOneByOne(CheckedModel& model, KvCache& cache) {
  std::vector<Request> users;
  for (int i = 0; i < 4; ++i) {
    model.Check({users.emplace_back(model.MakeRequest(16, 2))}, &cache);
    EXPECT_OK(cache.Flush());
  }
  return users;
}

}  // namespace reckv
