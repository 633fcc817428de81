// What a Model wraps: weights, a backend for each device, and the forward pass over them.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "hstu/backend.h"
#include "hstu/compute_meter.h"
#include "hstu/pass_plan.h"
#include "hstu/request.h"
#include "hstu/weights.h"
#include "reckv/hstu.h"
#include "runtime/device_choice.h"

namespace reckv {

class Ranker {
 public:
  // Model::Load, for weights that are already in memory.
  static Result<Model> MakeModel(Weights weights, const Options& options,
                                 uint64_t max_pass_bytes = kMaxPassBytes);
  static const Ranker& Of(const Model& model) { return *model.ranker_; }

  // About how much memory a batch takes besides weights and cache tiers, when it computes `rows`
  // tokens (candidates included) of requests of at most `request_rows` each. It counts the private
  // pages of an uncached pass, and knows that a huge batch runs in parts.
  static uint64_t WorkspaceBytes(const ModelConfig& config, int64_t rows, int64_t request_rows);

  const Weights& weights() const { return weights_; }
  const ModelConfig& config() const { return weights_.config; }

  // IdTable::IdOfRow gives ids that a request may use.
  const IdTable& context_ids(size_t index) const { return weights_.id_tables[index]; }
  const IdTable& item_ids() const { return weights_.id_tables[config().context_tables.size()]; }
  // Null if the model has no action table.
  const IdTable* action_ids() const {
    return config().action_table ? &weights_.id_tables.back() : nullptr;
  }

 private:
  friend class Model;
  using Duration = std::chrono::steady_clock::duration;

  Ranker(Weights weights, const Options& options, DeviceChoice devices, uint64_t max_pass_bytes);

  const KvLayout& kv_layout();
  // `cache` may be null.
  Result<std::vector<Answer>> Forward(std::span<const Request> batch, KvCache* cache);
  Status Prefetch(const Request& request, KvCache& cache);
  Status CheckCache(KvCache& cache);
  // Times a few small passes, once, so that the first plan already rests on measured costs.
  void Calibrate();
  Status RunUncached(std::span<const Request> batch, std::span<Answer> answers);
  // `waited` is the time that the whole batch has lost in waiting for pages.
  Status RunCached(std::span<const Request> batch, std::span<Answer> answers, KvCache& cache,
                   Duration& waited);
  Result<Step> Begin(std::span<const Request> batch, KvCache& cache, Duration& waited) const;
  Status RunStep(std::span<const Request> batch, std::span<Answer> answers, Step& step);

  const Weights weights_;
  const DeviceChoice devices_;
  const std::string device_name_;
  const std::chrono::milliseconds max_wait_;
  const HistoryCap cap_;
  const uint64_t max_pass_bytes_;
  std::vector<std::unique_ptr<Backend>> backends_;  // One for each device.
  std::atomic<size_t> uncached_batches_ = 0;        // They go to the devices in turn.

  std::once_flag calibrated_;
  ComputeMeter meter_;

  std::once_flag version_known_;
  KvLayout layout_;
};

}  // namespace reckv
