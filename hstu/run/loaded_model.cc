#include "hstu/run/loaded_model.h"

#include <algorithm>
#include <functional>

#include "base/config/option_table.h"
#include "base/quote.h"
#include "base/status.h"
#include "device/codec.h"
#include "hstu/backend/backend_choice.h"
#include "hstu/input/id_request.h"
#include "hstu/input/vector_request.h"
#include "hstu/run/arithmetic.h"
#include "hstu/weights/files/model_hash.h"

namespace reckv {
namespace {

std::string DescribeLayout(const KvLayout& layout) {
  return Formatted("%d layers of %d x %d %s, version %s", layout.num_layers, layout.num_heads,
                   layout.head_dim, NameOf(layout.dtype), Quote(layout.model_version));
}

// Times an uncached pass over so many events and candidates, if the model takes so many.
std::optional<PassSample> TimePass(const Weights& weights, Runner& runner, int events,
                                   int candidates) {
  const ModelConfig& config = weights.config;
  if (config.Tokens(events) > config.max_seq_len) return std::nullopt;
  Request request;
  std::vector<float> zeros;
  PreparedRequest prepared;
  if (config.kind == ModelKind::kStack) {
    zeros.resize(size_t{1} * std::max(events, candidates) * config.hidden_size);
    prepared = TrustVectors(
        config, {.history = {zeros.data(), events}, .candidates = {zeros.data(), candidates}});
  } else {
    for (size_t table = 0; table < config.context_tables.size(); ++table)
      request.context.push_back(weights.id_tables[table].IdOfRow(0));
    request.candidates.assign(candidates, weights.item_ids().IdOfRow(0));
    request.items.assign(events, request.candidates[0]);
    if (config.action_table) request.actions.assign(events, weights.id_tables.back().IdOfRow(0));
    prepared = TrustIds(config, request);
  }
  const Time start = std::chrono::steady_clock::now();
  if (!runner.RunUncached({&prepared, 1}).ok()) return std::nullopt;
  const TokenRange all = {0, prepared.history_tokens};
  return PassSample{runner.meter().Count(all, all.end, candidates),
                    ToSeconds(std::chrono::steady_clock::now() - start)};
}

}  // namespace

Result<std::unique_ptr<LoadedModel>> LoadedModel::Open(Weights weights, const Options& options,
                                                       LoadOverrides overrides) {
  RECKV_RETURN_IF_ERROR(ValidateModelOptions(options));
  std::unique_ptr<LoadedModel> model(new LoadedModel(std::move(weights), options));
  RECKV_RETURN_IF_ERROR(model->Load(options, std::move(overrides)));
  return model;
}

Status LoadedModel::Load(const Options& options, LoadOverrides overrides) {
  backends_ = std::move(overrides.gpus);
  RECKV_ASSIGN_OR_RETURN(
      const DeviceChoice devices,
      backends_.empty() ? ChooseDevice(options.device) : DeviceChoice::FirstGpus(backends_.size()));
  RECKV_ASSIGN_OR_RETURN(const Arithmetic arithmetic,
                         ChooseArithmetic(weights_, options, devices.is_cpu()));
  device_name_ = devices.name();
  cpu_math_ = arithmetic.cpu_math;
  layout_ = LayoutOf(config(), devices.is_cpu(), cpu_math_);
  layout_.model_version = options.model_version;  // It stands until kv_layout() hashes the weights.
  layout_.arithmetic_version = arithmetic.version;

  if (backends_.empty()) {
    RECKV_ASSIGN_OR_RETURN(backends_, OpenBackends(devices, weights_, options, cpu_math_));
  }
  if (config().kind == ModelKind::kRetrieval) {
    RECKV_ASSIGN_OR_RETURN(catalogue_, Catalogue::Open(weights_, CpuThreads(options)));
  }
  weights_.ReleaseLinears();

  std::vector<Backend*> backends;
  for (const std::unique_ptr<Backend>& backend : backends_) backends.push_back(backend.get());
  runner_ =
      std::make_unique<Runner>(weights_, std::move(backends), devices, overrides.max_pass_bytes);
  // The first plan then already rests on measured costs.
  runner_->meter().Calibrate(std::bind_front(TimePass, std::cref(weights_), std::ref(*runner_)));
  return weights_.CheckFile();
}

const KvLayout& LoadedModel::kv_layout() {
  std::call_once(version_known_,
                 [this] { layout_.model_version = HashModel(weights_, layout_.model_version); });
  return layout_;
}

Status LoadedModel::CheckCache(const KvCache& cache) {
  if (cache.layout() != kv_layout()) {
    RECKV_RETURN_IF_ERROR(weights_.CheckFile());  // It may have changed while it was hashed.
    return InvalidArgument(
        "the cache was opened for another model (%s) than this one (%s); open it with this "
        "model's kv_layout() and options",
        DescribeLayout(cache.layout()), DescribeLayout(kv_layout()));
  }
  if (cache.device() != device_name_) {
    return InvalidArgument("the cache is on device %s and the model on %s; give both one `device`",
                           cache.device(), device_name_);
  }
  const LayerInputs& stored = cache.layout().inputs;
  if (cache.offload_codec() == OffloadCodec::kInputs
          ? stored != layout_.inputs
          : StoresInputs(cache.offload_codec()) && stored.width != layout_.inputs.width) {
    return InvalidArgument(
        "the cache stores layer inputs for another cpu_math than this model's; open it with this "
        "model's kv_layout()");
  }
  return {};
}

Status LoadedModel::Run(std::span<PreparedRequest> requests, KvCache* cache, Time arrived) {
  if (cache != nullptr) RECKV_RETURN_IF_ERROR(CheckCache(*cache));
  const std::vector<HistoryGroup> groups = GroupByHistory(requests, cache);
  const Batch batch = {runner_.get(), groups, cache, arrived};
  return Run(batch, cache != nullptr ? CachePages(batch) : ScratchPages(batch), std::identity());
}

Status LoadedModel::Run(const Batch& batch, PageSources sources, WrapSources wrap) {
  RECKV_RETURN_IF_ERROR(weights_.CheckFile());
  ModelStats counted;
  RECKV_RETURN_IF_ERROR(runner_->Run(wrap(std::move(sources)), counted));
  auditor_.Check(batch, wrap, counted);
  for (const HistoryGroup& group : batch.groups) {
    for (PreparedRequest* const request : group.members) {
      request->sources.computed += request->last_token_is_candidate ? 1 : 0;
      counted.unknown_ids += request->unknown_events;
    }
  }
  if (counted.audits + counted.unknown_ids == 0) return {};
  if (batch.cache != nullptr) batch.cache->RecordModelStats(counted);
  const MutexLock lock(stats_mutex_);
  stats_ += counted;
  return {};
}

ModelStats LoadedModel::Stats() const {
  const MutexLock lock(stats_mutex_);
  return stats_;
}

}  // namespace reckv
