// Weights on their devices, with the runner over them. A Model and a Stack each wrap one.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "hstu/input/former_keys.h"
#include "hstu/input/token_table.h"
#include "hstu/output/catalogue.h"
#include "hstu/run/arithmetic.h"
#include "hstu/run/audit.h"
#include "hstu/run/runner.h"

namespace reckv {

// What tests and benchmarks may replace.
struct LoadOverrides {
  uint64_t max_pass_bytes = kMaxPassBytes;
  Backends gpus = {};  // These stand for GPUs 0, 1 and so on, whatever Options::device says.
};

// Any number of threads may share it.
class LoadedModel {
 public:
  static Result<std::unique_ptr<LoadedModel>> Open(Weights weights, const Options& options,
                                                   LoadOverrides overrides = {});

  const Weights& weights() const { return weights_; }
  const ModelConfig& config() const { return weights_.config; }
  const std::string& device_name() const { return device_name_; }
  CpuMath cpu_math() const { return arithmetic_.cpu_math; }
  Backend& first_backend() { return *backends_.front(); }
  Runner& runner() { return *runner_; }
  // It is null unless the model retrieves.
  const Catalogue* catalogue() const { return catalogue_.get(); }
  bool audits() const { return auditor_.enabled(); }

  // The first call makes the names of the tables' rows, so that no request has to.
  const KvLayout& kv_layout();
  // Lets a benchmark pass these weights off as a new release. No other call may be under way.
  void RenameWeights(std::string version) {
    kv_layout();
    layout_.model_version = std::move(version);
  }
  // Gives a request the names by which `cache` knows its history. A stack's has its `cache_tokens`
  // already.
  void NameHistory(const KvCache& cache, PreparedRequest& request);
  // Fails unless `cache` was opened for this model, on its device.
  Status CheckCache(const KvCache& cache);

  // Fills in the requests' `outputs` and `sources`, audits the hits, and counts. `cache` may be
  // null.
  Status Run(std::span<PreparedRequest> requests, KvCache* cache, Time arrived);
  // Does the same for a caller that has checked the batch's cache, and chosen its pages. Those,
  // and the pages of any audit, go through `wrap`.
  Status Run(const Batch& batch, PageSources sources, WrapSources wrap);

  ModelStats Stats() const;

 private:
  LoadedModel(Weights weights, const Options& options)
      : weights_(std::move(weights)),
        auditor_(options.audit_share),
        tables_version_(options.model_version) {}

  Status Load(const Options& options, LoadOverrides overrides);
  void NameRows();

  Weights weights_;
  std::string device_name_;
  Arithmetic arithmetic_ = {};
  Backends backends_;
  std::unique_ptr<Catalogue> catalogue_;
  std::unique_ptr<Runner> runner_;
  Auditor auditor_;

  KvLayout layout_;
  const std::string tables_version_;  // Options::model_version.
  // NameRows sets the two members after this one.
  std::once_flag rows_named_;
  std::vector<TokenTable> token_tables_;
  std::optional<FormerKeys> former_keys_;

  mutable Mutex stats_mutex_;
  ModelStats stats_ ABSL_GUARDED_BY(stats_mutex_);
};

}  // namespace reckv
