#pragma once

#include "hstu/backend/cuda/cuda_backend.h"
#include "hstu/forward.h"
#include "tests/cuda/models.h"

namespace reckv {

// One pass of a one-layer model, reused for requests of one page, with no ranker above it.
class BarePass {
 public:
  Request MakeRequest(int candidates) { return RandomRequest(weights_, 8, candidates, random_); }

  // Queues the writing of the history's K and V to `page`, and drops the pass there.
  void Abandon(const Request& request, int32_t page) {
    const auto replan = [](int) { return Result<LayerPages>({.replan = true}); };
    const LayerWait wait = replan;
    EXPECT_EQ(Run(request, /*computes=*/true, page, &wait), PassEnd::kReplan);
  }
  // Unless it `computes` the history, it reads what is in `page`.
  void Check(const Request& request, bool computes, int32_t page) {
    ASSERT_EQ(Run(request, computes, page, nullptr), PassEnd::kDone);
    EXPECT_TRUE(LogitsNear(answer_.logits, ReferenceLogits(weights_, request), 0.01));
  }

 private:
  static ModelConfig Config() {
    ModelConfig config = TinyConfig();
    config.num_layers = 1;
    return config;
  }

  PassEnd Run(const Request& request, bool computes, int32_t page, const LayerWait* wait) {
    const TokenRange all = {0, 16};
    const RequestWork work{.request = &request,
                           .compute = {&all, computes ? 1U : 0U},
                           .pages = {&page, 1},
                           .answer = &answer_};
    return Must(RunPass(weights_, {&work, 1}, pool_, wait, *pass_, plan_));
  }

  const Weights weights_ = Must(RandomWeights(Config(), 1));
  std::mt19937_64 random_;
  const std::unique_ptr<Backend> backend_ = Must(cuda::OpenBackend(weights_, 0, {}));
  PassPlan plan_;
  const std::unique_ptr<Pass> pass_ = Must(backend_->StartPass());
  const PagePool pool_ = Must(pass_->ScratchPool(2, 16, 1));
  Answer answer_;
};

}  // namespace reckv
