#pragma once

#include "hstu/backend/cuda/cuda_backend.h"
#include "tests/cuda/models.h"
#include "tests/support/bare_forward.h"

namespace reckv {

// One pass of a one-layer model, reused for requests of one page, with no Model above it.
class BarePass {
 public:
  Request MakeRequest(int candidates) { return RandomRequest(weights_, 8, candidates, random_); }

  // Queues the writing of the history's K and V to `page`, and drops the pass there.
  void Abandon(const Request& request, int32_t page) {
    Replanning source;
    EXPECT_TRUE(Run(request, /*computes=*/true, page, &source).empty());
  }
  // Unless it `computes` the history, it reads what is in `page`.
  void Check(const Request& request, bool computes, int32_t page) {
    EXPECT_TRUE(LogitsNear(Run(request, computes, page, nullptr),
                           ReferenceOutputs(weights_, request), 0.01));
  }

 private:
  struct Replanning : PageSource {
    Result<size_t> Acquire() override { return size_t{0}; }
    Result<PagedWorks> Works(Pass& /*pass*/) override { return PagedWorks(); }
    Result<LayerPages> WaitLayer(int /*layer*/, Stream /*stream*/) override {
      return LayerPages{.replan = true};
    }
    void Commit(Stream /*stream*/) override {}
    PageSources Substitutes(const Status& /*failure*/) override { return {}; }
  };

  static ModelConfig Config() {
    ModelConfig config = TinyConfig();
    config.num_layers = 1;
    return config;
  }

  std::vector<float> Run(const Request& request, bool computes, int32_t page,
                         PageSource* waits_for) {
    return Must(ForwardInPages(weights_, request, {0, computes ? 16 : 0}, {&page, 1}, pool_, *pass_,
                               plan_, waits_for));
  }

  const Weights weights_ = Must(RandomWeights(Config(), 1));
  std::mt19937_64 random_;
  const std::unique_ptr<Backend> backend_ = Must(cuda::OpenBackend(weights_, 0, {}));
  PassPlan plan_;
  const std::unique_ptr<Pass> pass_ = Must(backend_->StartPass());
  const PagePool pool_ = Must(pass_->ScratchPool(2, 16, 1));
};

}  // namespace reckv
