#include "hstu/run/loaded_model.h"

#include <algorithm>
#include <functional>

#include "base/config/option_table.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "device/codec.h"
#include "hstu/backend/backend_choice.h"
#include "hstu/input/gather_rows.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "hstu/input/vector_request.h"
#include "hstu/weights/trunk.h"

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
  RECKV_ASSIGN_OR_RETURN(arithmetic_, ChooseArithmetic(weights_, options, devices.is_cpu()));
  device_name_ = devices.name();
  layout_ = LayoutOf(config(), devices.is_cpu(), cpu_math());
  // A stack has no tables, so the version stands for whatever makes its caller's vectors.
  layout_.model_version =
      NameTrunk(TrunkOf(weights_), config().kind == ModelKind::kStack ? tables_version_ : "");
  layout_.arithmetic_version = arithmetic_.version;

  if (backends_.empty()) {
    RECKV_ASSIGN_OR_RETURN(backends_, OpenBackends(devices, weights_, options, cpu_math()));
  }
  if (config().kind == ModelKind::kRetrieval) {
    RECKV_ASSIGN_OR_RETURN(catalogue_, Catalogue::Open(weights_, CpuThreads(options)));
  }
  weights_.ReleaseLinears();

  std::vector<Backend*> backends;
  for (const std::unique_ptr<Backend>& backend : backends_) backends.push_back(backend.get());
  const auto reads_file = [&](Backend* backend) { return ReadsRowsFromFile(weights_, *backend); };
  if (weights_.file != nullptr && std::ranges::none_of(backends, reads_file))
    weights_.file->DoneWithTables();
  runner_ =
      std::make_unique<Runner>(weights_, std::move(backends), devices, overrides.max_pass_bytes);
  // The first plan then already rests on measured costs.
  runner_->meter().Calibrate(std::bind_front(TimePass, std::cref(weights_), std::ref(*runner_)));
  return weights_.CheckFile();
}

const KvLayout& LoadedModel::kv_layout() {
  std::call_once(rows_named_, &LoadedModel::NameRows, this);
  return layout_;
}

void LoadedModel::NameRows() {
  std::vector<TokenTable> tables;
  bool all_named = true;
  for (size_t index = 0; index < weights_.embeddings.size(); ++index) {
    Result<TokenTable> table = TokenTable::Make(weights_, index, tables_version_);
    all_named &= table.ok();
    // Any other failure is the file's, which fails every request from now on.
    if (table.status().code() == StatusCode::kResourceExhausted) {
      LogWarning("naming the rows of table %s %s, so its blocks will serve only this process",
                 Quote(weights_.id_tables[index].name()), table.status().message());
    }
    tables.push_back(table.ok() ? *std::move(table) : TokenTable::Unique());
  }
  token_tables_ = std::move(tables);
  // The blocks that those releases stored under a model_version cannot be tied to their weights.
  if (all_named && tables_version_.empty() && arithmetic_.former_blocks_sound)
    former_keys_.emplace(weights_);
}

void LoadedModel::NameHistory(const KvCache& cache, PreparedRequest& request) {
  kv_layout();
  if (config().kind != ModelKind::kStack)
    request.cache_tokens = CacheTokensOfIds(config(), request, token_tables_);
  const bool stores_int16 =
      cache.offload_codec() == OffloadCodec::kInputs && cpu_math() == CpuMath::kInt16;
  if (former_keys_ && (!stores_int16 || arithmetic_.former_int16_inputs_fit))
    request.former_keys = &*former_keys_;
}

Status LoadedModel::CheckCache(const KvCache& cache) {
  if (cache.layout() != kv_layout()) {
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
