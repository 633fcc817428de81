// What a Model shares with its engines: the steps that a request takes before and after its run.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "hstu/input/history_cap.h"
#include "hstu/output/finisher.h"
#include "hstu/run/loaded_model.h"
#include "reckv/hstu.h"
#include "reckv/stack.h"

namespace reckv {

class ModelCore {
 public:
  static Result<Model> Open(Weights weights, const Options& options,
                            const RankingOptions& ranking_defaults, LoadOverrides overrides = {});
  static const std::shared_ptr<ModelCore>& Of(const Model& model) { return model.core_; }

  const ModelDescription& description() const { return description_; }
  LoadedModel& loaded() const { return *loaded_; }

  // Checks and caps a request, and names its history for `cache` unless that is null.
  Result<PreparedRequest> PrepareInputs(const Request& request, const KvCache* cache) const;
  // Does the same for a request that will be answered, and also checks its ranking options.
  Result<PreparedRequest> Prepare(const Request& request, const KvCache* cache) const;
  // Turns the outputs of requests that have been run into their answers. After every few
  // milliseconds of work it calls `checkpoint`, on this thread, and stops if that fails.
  Result<std::vector<Answer>> Finish(
      std::span<PreparedRequest> requests,
      absl::FunctionRef<Status()> checkpoint = [] { return Status(); }) const;
  // The request comes from Prepare, and need not have been run.
  FinishCost FinishCostOf(const PreparedRequest& request) const {
    return finisher_.CostOf(request);
  }
  uint64_t PeakBytes(const Request& request) const;

 private:
  ModelCore(std::unique_ptr<LoadedModel> loaded, const Options& options,
            const RankingOptions& ranking_defaults);

  const std::unique_ptr<LoadedModel> loaded_;
  const ModelDescription description_;
  const HistoryCap cap_;
  mutable std::atomic<bool> cap_warning_due_ = !cap_.warning().empty();
  const RankingOptions ranking_defaults_;
  const Finisher finisher_;
};

// These are Model::Load and Stack::Load, for weights that are already in memory.
inline Result<Model> MakeModel(Weights weights, const Options& options,
                               uint64_t max_pass_bytes = kMaxPassBytes) {
  return ModelCore::Open(std::move(weights), options, {}, {max_pass_bytes});
}
Result<Stack> MakeStack(Weights weights, const Options& options);

}  // namespace reckv
