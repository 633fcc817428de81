// What a Model wraps: weights, a backend for each device, and the forward pass over them.
// ranker.cc opens it and takes requests; ranker_steps.cc runs their passes, over a cache or
// without.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/device_choice.h"
#include "hstu/backend/backend.h"
#include "hstu/input/id_request.h"
#include "hstu/output/catalogue.h"
#include "hstu/run/arithmetic.h"
#include "hstu/run/audit.h"
#include "hstu/run/compute_meter.h"
#include "hstu/run/pass_plan.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"
#include "reckv/stack.h"

namespace reckv {

// Runs between the layers of a pass, and must call `wait`, which waits for the next layer's pages.
using BetweenLayers = absl::FunctionRef<void(absl::FunctionRef<void()> wait)>;

// A batch whose requests have each begun a step of their own, on one device.
struct StagedBatch {
  std::span<Step* const> steps;  // One for each request, or none to run uncached.
  size_t device = 0;
  std::chrono::steady_clock::time_point arrived;
  const BetweenLayers* between_layers = nullptr;
  // If the steps fail once this is set, nobody wants the batch run without them.
  const std::atomic<bool>* abandoned = nullptr;
};

// A valid request, as the cache and the layers will see it.
struct RequestShape {
  std::vector<uint64_t> tokens;
  size_t candidates = 0;
};

class Ranker {
 public:
  // Model::Load, for weights that are already in memory.
  static Result<Model> MakeModel(Weights weights, const Options& options,
                                 uint64_t max_pass_bytes = kMaxPassBytes);
  static Result<Stack> MakeStack(Weights weights, const Options& options);
  static const Ranker& Of(const Model& model) { return *model.ranker_; }

  // About how much memory a batch takes besides weights and cache tiers, when it computes `rows`
  // tokens (candidates included) of histories of at most `history_rows` each. It counts the private
  // pages of an uncached pass, and knows that a huge batch runs in parts.
  static uint64_t WorkspaceBytes(const ModelConfig& config, int64_t rows, int64_t history_rows);

  const Weights& weights() const { return weights_; }
  const ModelConfig& config() const { return weights_.config; }

  // IdTable::IdOfRow gives ids that a request may use.
  const IdTable& context_ids(size_t index) const { return weights_.id_tables[index]; }
  const IdTable& item_ids() const { return weights_.id_tables[config().context_tables.size()]; }
  // Null if the model has no action table.
  const IdTable* action_ids() const {
    return config().action_table ? &weights_.id_tables.back() : nullptr;
  }

  // The rest of this section is for a caller that schedules requests itself.
  static std::shared_ptr<Ranker> Share(const Model& model) { return model.ranker_; }
  size_t devices() const { return backends_.size(); }
  bool on_cpu() const { return devices_.is_cpu(); }
  size_t DeviceOf(const Step& step) const;
  Status CheckCache(const KvCache& cache);
  Result<RequestShape> Check(const Request& request) const;
  // Of a pass with only that request. Nothing if no pass has been timed.
  std::optional<ComputeCost> Cost(const RequestShape& shape) const;
  // Forward, and then ranking. `cache` may be null.
  Result<std::vector<Answer>> Score(std::span<const Request> batch, KvCache* cache,
                                    const StagedBatch* staged = nullptr);

 private:
  friend class Model;
  friend class Stack;
  using Batch = std::span<const HistoryGroup>;
  using Clock = std::chrono::steady_clock;
  // Some histories of a batch, and the step that holds their pages.
  struct BatchPart {
    Batch groups;
    Step* step;
  };

  Ranker(Weights weights, const Options& options, DeviceChoice devices, Arithmetic arithmetic,
         uint64_t max_pass_bytes);

  static Result<std::shared_ptr<Ranker>> Open(Weights weights, const Options& options,
                                              uint64_t max_pass_bytes);

  const KvLayout& kv_layout();
  // `cache` may be null. A retrieval model's answers have its users' states for logits. A stack has
  // `vectors` for each request; where those have no candidates, the last token stands in.
  Result<std::vector<Answer>> Forward(std::span<const Request> batch, KvCache* cache,
                                      std::span<RequestVectors> vectors = {},
                                      const StagedBatch* staged = nullptr);
  Result<RankingOptions> RankingOf(const Request& request) const;
  // The request as the layers see it.
  Request Prepare(const Request& request, RequestVectors* vectors) const;
  std::vector<uint64_t> TokensOf(const Request& request) const;
  void Audit(Batch batch, KvCache& cache);
  Status Prefetch(const Request& request, KvCache& cache);
  // Times a few small passes, so that the first plan already rests on measured costs.
  void Calibrate();
  Status RunUncached(Batch batch, const StagedBatch* staged = nullptr);
  // For a batch that the cache has failed or has no room for.
  Status RunBesideCache(Batch batch, KvCache& cache, Clock::time_point arrived,
                        const StagedBatch* staged = nullptr);
  Status RunStaged(Batch batch, KvCache* cache, const StagedBatch& staged);
  // The parts of a split batch share the time at which it `arrived`.
  Status RunCached(Batch batch, KvCache& cache, Clock::time_point arrived);
  Result<Step> Begin(Batch batch, KvCache& cache, Clock::time_point arrived) const;
  // Under an inputs codec, whether a step is better taken in parts.
  bool OutgrowsInputs(const Plan& plan, const PagePool& pool) const;
  std::vector<RequestWork> WorksOf(std::span<const BatchPart> parts) const;
  Status RunSteps(std::span<const BatchPart> parts, KvCache& cache,
                  const BetweenLayers* between_layers = nullptr);

  Weights weights_;  // Unchanged after MakeModel.
  const DeviceChoice devices_;
  const std::string device_name_;
  const CpuMath cpu_math_;
  const HistoryCap cap_;
  const uint64_t max_pass_bytes_;
  std::vector<std::unique_ptr<Backend>> backends_;  // One for each device.
  std::atomic<size_t> uncached_batches_ = 0;        // They go to the devices in turn.

  std::unique_ptr<Catalogue> catalogue_;  // Of a retrieval model.
  RankingOptions ranking_defaults_;
  ComputeMeter meter_;
  Auditor auditor_;

  std::once_flag version_known_;
  KvLayout layout_;
};

}  // namespace reckv
