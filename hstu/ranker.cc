#include "hstu/ranker.h"

#include <algorithm>

#include "base/config/option_table.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/time.h"
#include "device/codec.h"
#include "hstu/backend/backend_choice.h"
#include "hstu/forward.h"
#include "hstu/input/id_request.h"
#include "hstu/weights/files/model_files.h"
#include "hstu/weights/files/model_hash.h"

namespace reckv {
namespace {

std::string Describe(const KvLayout& layout) {
  constexpr const char* kTypeNames[] = {"bf16", "fp16", "fp32"};
  return absl::StrFormat("%d layers of %d x %d %s, version %s", layout.num_layers, layout.num_heads,
                         layout.head_dim, kTypeNames[static_cast<int>(layout.dtype)],
                         Quote(layout.model_version));
}

}  // namespace

Ranker::Ranker(Weights weights, const Options& options, DeviceChoice devices, Arithmetic arithmetic,
               uint64_t max_pass_bytes)
    : weights_(std::move(weights)),
      devices_(std::move(devices)),
      device_name_(devices_.name()),
      cpu_math_(arithmetic.cpu_math),
      cap_(options, weights_),
      max_pass_bytes_(max_pass_bytes),
      meter_(config()),
      auditor_(options.audit_share),
      layout_(LayoutOf(config(), devices_.is_cpu(), cpu_math_)) {
  layout_.model_version = options.model_version;  // Until kv_layout() hashes the weights.
  layout_.arithmetic_version = arithmetic.version;
}

Result<Model> Ranker::MakeModel(Weights weights, const Options& options, uint64_t max_pass_bytes) {
  if (weights.config.kind == ModelKind::kStack) {
    return InvalidArgument(
        "the model's kind is stack, which takes vectors and not ids; open it as a Stack");
  }
  RECKV_ASSIGN_OR_RETURN(auto ranker, Open(std::move(weights), options, max_pass_bytes));
  return Model(std::move(ranker));
}

Result<Stack> Ranker::MakeStack(Weights weights, const Options& options) {
  if (weights.config.kind != ModelKind::kStack) {
    return InvalidArgument(
        "the model's kind is not stack, so it takes ids and not vectors; open it as a Model");
  }
  if (options.max_history_len > 0) {
    return InvalidArgument(
        "max_history_len is %d, but a stack computes what it is given; drop old events before "
        "making their vectors",
        options.max_history_len);
  }
  RECKV_ASSIGN_OR_RETURN(auto ranker, Open(std::move(weights), options, kMaxPassBytes));
  return Stack(std::move(ranker));
}

Result<std::shared_ptr<Ranker>> Ranker::Open(Weights weights, const Options& options,
                                             uint64_t max_pass_bytes) {
  RECKV_RETURN_IF_ERROR(ValidateModelOptions(options));
  RECKV_ASSIGN_OR_RETURN(DeviceChoice devices, ChooseDevice(options.device));
  RECKV_RETURN_IF_ERROR(CopyLinears(weights));  // They may be another model's weights.
  RECKV_ASSIGN_OR_RETURN(const Arithmetic arithmetic,
                         ChooseArithmetic(weights, options, devices.is_cpu()));
  std::shared_ptr<Ranker> ranker(
      new Ranker(std::move(weights), options, std::move(devices), arithmetic, max_pass_bytes));
  RECKV_ASSIGN_OR_RETURN(ranker->backends_, OpenBackends(ranker->devices_, ranker->weights_,
                                                         options, arithmetic.cpu_math));
  if (ranker->config().kind == ModelKind::kRetrieval) {
    RECKV_ASSIGN_OR_RETURN(ranker->catalogue_,
                           Catalogue::Open(ranker->weights_, CpuThreads(options)));
  }
  ranker->weights_.ReleaseLinears();
  ranker->Calibrate();
  RECKV_RETURN_IF_ERROR(ranker->weights_.CheckFile());
  return ranker;
}

uint64_t Ranker::WorkspaceBytes(const ModelConfig& config, int64_t rows, int64_t history_rows) {
  const uint64_t row_bytes = RowBytes(config);
  const uint64_t pass_rows = std::max<uint64_t>(kMaxPassBytes / row_bytes, history_rows);
  return std::min<uint64_t>(rows, pass_rows) * row_bytes;
}

const KvLayout& Ranker::kv_layout() {
  std::call_once(version_known_,
                 [this] { layout_.model_version = HashModel(weights_, layout_.model_version); });
  return layout_;
}

Result<std::vector<Answer>> Ranker::Forward(std::span<const Request> batch, KvCache* cache,
                                            std::span<RequestVectors> vectors,
                                            const StagedBatch* staged) {
  const Clock::time_point arrived = Clock::now();
  RECKV_RETURN_IF_ERROR(weights_.CheckFile());
  for (size_t i = 0; i < batch.size(); ++i) {
    if (const Status status = CheckRequest(weights_, cap_, batch[i]); !status.ok()) {
      return AtRequest(status, i, batch.size());
    }
  }
  if (cache != nullptr) RECKV_RETURN_IF_ERROR(CheckCache(*cache));
  std::vector<Answer> answers(batch.size());
  if (batch.empty()) return answers;

  const std::span<const Request> given = batch;
  std::vector<Request> prepared;
  if (config().kind != ModelKind::kRanking ||
      std::ranges::any_of(batch, [&](const Request& one) { return cap_.DroppedEvents(one) > 0; })) {
    for (size_t i = 0; i < batch.size(); ++i)
      prepared.push_back(Prepare(batch[i], vectors.empty() ? nullptr : &vectors[i]));
    batch = prepared;
  }
  std::vector<HistoryGroup> groups;
  if (staged != nullptr && !staged->steps.empty()) {
    for (size_t i = 0; i < batch.size(); ++i) groups.push_back({{{&batch[i], &answers[i]}}});
  } else {
    groups = GroupByHistory(batch, answers, vectors,
                            /*by_user=*/cache != nullptr && !cache->shares_prefixes());
  }
  RECKV_RETURN_IF_ERROR(staged != nullptr  ? RunStaged(groups, cache, *staged)
                        : cache != nullptr ? RunCached(groups, *cache, arrived)
                                           : RunUncached(groups));
  if (cache != nullptr) Audit(groups, *cache);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (const size_t unknown = cap_.UnknownEvents(given[i]); unknown > 0 && cache != nullptr)
      cache->RecordUnknownIds(unknown);
    // The last token, if it went in as a candidate.
    if (batch[i].candidates.empty()) continue;
    answers[i].tokens.computed +=
        given[i].items.size() - cap_.DroppedEvents(given[i]) - batch[i].items.size();
  }
  return answers;
}

Request Ranker::Prepare(const Request& request, RequestVectors* vectors) const {
  Request prepared = cap_.Apply(request);
  if (config().kind == ModelKind::kRetrieval && !prepared.items.empty()) {
    MakeLastItemTheCandidate(prepared);
    if (!WantsState(request)) prepared.candidates.clear();
  } else if (vectors != nullptr && vectors->candidates.rows == 0) {
    MakeLastItemTheCandidate(prepared);
    const Vectors& history = vectors->history;
    const size_t row_bytes = config().hidden_size * ElementBytes(history.dtype);
    vectors->candidates = {
        static_cast<const std::byte*>(history.data) + (history.rows - 1) * row_bytes, 1,
        history.dtype};
    prepared.candidates = {0};
  }
  return prepared;
}

std::vector<uint64_t> Ranker::TokensOf(const Request& request) const {
  return RequestRows(weights_, request).CacheTokens();
}

// A mismatch costs its answer nothing, since the uncached one takes its place.
void Ranker::Audit(Batch batch, KvCache& cache) {
  for (const HistoryGroup& group : batch) {
    const TokenCounts& tokens = group.members.front().answer->tokens;
    if (tokens.gpu + tokens.cpu + tokens.ssd + tokens.remote == 0 || group.candidates() == 0 ||
        !auditor_.Picks())
      continue;
    HistoryGroup again = group;
    std::vector<Answer> answers(group.members.size());
    for (size_t i = 0; i < answers.size(); ++i) again.members[i].answer = &answers[i];
    if (!RunUncached({&again, 1}).ok()) continue;

    bool matched = true;
    for (size_t i = 0; i < answers.size(); ++i) {
      matched &= Auditor::Agree(group.members[i].answer->logits, answers[i].logits, config().dtype,
                                cache.offload_codec());
    }
    const Status dropped =
        cache.RecordAudit({group.first().user, TokensOf(group.first())}, matched);
    if (matched) continue;
    for (size_t i = 0; i < answers.size(); ++i) *group.members[i].answer = std::move(answers[i]);
    LogWarning(
        "an audit found a wrong hit, and %s; make sure that keys and model_version change whenever "
        "the inputs and the weights do",
        dropped.ok() ? "dropped its blocks"
                     : "could not drop all its blocks (" + dropped.message() + ")");
  }
}

Result<RequestShape> Ranker::Check(const Request& request) const {
  RECKV_RETURN_IF_ERROR(RankingOf(request).status());
  RECKV_RETURN_IF_ERROR(CheckRequest(weights_, cap_, request));
  if (config().kind == ModelKind::kRanking && cap_.DroppedEvents(request) == 0)
    return RequestShape{TokensOf(request), request.candidates.size()};
  const Request prepared = Prepare(request, nullptr);
  return RequestShape{TokensOf(prepared), prepared.candidates.size()};
}

std::optional<ComputeCost> Ranker::Cost(const RequestShape& shape) const {
  return meter_.Cost(meter_.Flops({}, static_cast<int32_t>(shape.tokens.size()), shape.candidates));
}

Status Ranker::Prefetch(const Request& request, KvCache& cache) {
  RECKV_RETURN_IF_ERROR(weights_.CheckFile());
  RECKV_RETURN_IF_ERROR(CheckRequest(weights_, cap_, request));
  RECKV_RETURN_IF_ERROR(CheckCache(cache));
  cache.Prefetch({.user = request.user,
                  .tokens = TokensOf(Prepare(request, nullptr)),
                  .window = config().form.window});
  return {};
}

Status Ranker::CheckCache(const KvCache& cache) {
  if (cache.layout() != kv_layout()) {
    RECKV_RETURN_IF_ERROR(weights_.CheckFile());  // It may have changed while it was hashed.
    return InvalidArgument(
        "the cache was opened for another model (%s) than this one (%s); open it with this "
        "model's kv_layout() and options",
        Describe(cache.layout()), Describe(kv_layout()));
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

void Ranker::Calibrate() {
  const bool is_stack = config().kind == ModelKind::kStack;
  const int64_t item = is_stack ? 0 : item_ids().IdOfRow(0);
  Request request = {.candidates = {item}};
  for (size_t table = 0; table < config().context_tables.size(); ++table) {
    request.context.push_back(context_ids(table).IdOfRow(0));
  }
  meter_.Calibrate([&](int events) -> std::optional<PassSample> {
    request.items.assign(events, item);
    if (action_ids() != nullptr) request.actions.assign(events, action_ids()->IdOfRow(0));
    const std::vector<float> zeros(is_stack ? (events + size_t{1}) * config().hidden_size : 0);
    const RequestVectors vectors = {{zeros.data(), events}, {zeros.data(), 1}};
    const int32_t tokens = HistoryTokens(request);
    Answer answer;
    const auto start = Clock::now();
    if (tokens > config().max_seq_len ||
        !RunUncached(GroupByHistory({&request, 1}, {&answer, 1}, {&vectors, is_stack ? 1U : 0U}))
             .ok()) {
      return std::nullopt;
    }
    const TokenRange all = {0, tokens};
    return PassSample{meter_.Flops({&all, 1}, tokens, 1), ToSeconds(Clock::now() - start)};
  });
}

}  // namespace reckv
