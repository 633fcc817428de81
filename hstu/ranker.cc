#include "hstu/ranker.h"

#include <algorithm>

#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "hstu/backend_choice.h"
#include "hstu/forward.h"
#include "hstu/model_hash.h"
#include "hstu/request.h"
#include "runtime/cache_core.h"

namespace reckv {
namespace {

using Clock = std::chrono::steady_clock;

std::string Describe(const KvLayout& layout) {
  constexpr const char* kTypeNames[] = {"bf16", "fp16", "fp32"};
  return absl::StrFormat("%d layers of %d x %d %s, version %s", layout.num_layers, layout.num_heads,
                         layout.head_dim, kTypeNames[static_cast<int>(layout.dtype)],
                         Quote(layout.model_version));
}

std::vector<RequestWork> WorkOf(const Plan& plan, std::span<const Request> batch,
                                std::span<Answer> answers) {
  std::vector<RequestWork> works;
  for (size_t i = 0; i < batch.size(); ++i) {
    const int32_t* const pages = plan.kv_indices.data();
    works.push_back({.request = &batch[i],
                     .compute = plan.compute[i],
                     .pages = {pages + plan.kv_indptr[i], pages + plan.kv_indptr[i + 1]},
                     .answer = &answers[i]});
  }
  return works;
}

}  // namespace

Ranker::Ranker(Weights weights, const Options& options, DeviceChoice devices,
               uint64_t max_pass_bytes)
    : weights_(std::move(weights)),
      devices_(std::move(devices)),
      device_name_(devices_.name()),
      max_wait_(options.load_timeout_ms),
      cap_(options),
      max_pass_bytes_(max_pass_bytes),
      meter_(config()),
      layout_{config().num_layers, config().num_heads, config().head_dim, config().dtype,
              options.model_version} {}

Result<Model> Ranker::MakeModel(Weights weights, const Options& options, uint64_t max_pass_bytes) {
  RECKV_RETURN_IF_ERROR(options.Validate());
  RECKV_ASSIGN_OR_RETURN(DeviceChoice devices, ChooseDevice(options.device));
  std::shared_ptr<Ranker> ranker(
      new Ranker(std::move(weights), options, std::move(devices), max_pass_bytes));
  RECKV_ASSIGN_OR_RETURN(ranker->backends_,
                         OpenBackends(ranker->devices_, ranker->weights_, options));
  if (options.restore == Restore::kAuto) ranker->Calibrate();
  return Model(std::move(ranker));
}

uint64_t Ranker::WorkspaceBytes(const ModelConfig& config, int64_t rows, int64_t request_rows) {
  const uint64_t row_bytes = RowBytes(config);
  const uint64_t pass_rows = std::max<uint64_t>(kMaxPassBytes / row_bytes, request_rows);
  return std::min<uint64_t>(rows, pass_rows) * row_bytes;
}

const KvLayout& Ranker::kv_layout() {
  std::call_once(version_known_, [this] {
    if (layout_.model_version.empty()) layout_.model_version = HashModel(weights_);
  });
  return layout_;
}

Result<std::vector<Answer>> Ranker::Forward(std::span<const Request> batch, KvCache* cache) {
  for (size_t i = 0; i < batch.size(); ++i) {
    if (const Status status = CheckRequest(weights_, cap_, batch[i]); !status.ok()) {
      return AtRequest(status, i, batch.size());
    }
  }
  if (cache != nullptr) RECKV_RETURN_IF_ERROR(CheckCache(*cache));
  std::vector<Answer> answers(batch.size());
  if (batch.empty()) return answers;

  std::vector<Request> capped;
  if (std::ranges::any_of(batch, [&](const Request& one) { return cap_.DroppedEvents(one) > 0; })) {
    for (const Request& request : batch) capped.push_back(cap_.Apply(request));
    batch = capped;
  }
  if (cache != nullptr && CacheCore::Of(*cache).options().restore == Restore::kAuto) Calibrate();
  Duration waited{};
  RECKV_RETURN_IF_ERROR(cache != nullptr ? RunCached(batch, answers, *cache, waited)
                                         : RunUncached(batch, answers));
  return answers;
}

Status Ranker::Prefetch(const Request& request, KvCache& cache) {
  RECKV_RETURN_IF_ERROR(CheckRequest(weights_, cap_, request));
  RECKV_RETURN_IF_ERROR(CheckCache(cache));
  cache.Prefetch({request.user, CacheTokens(cap_.Apply(request))});
  return {};
}

Status Ranker::CheckCache(KvCache& cache) {
  const CacheCore& core = CacheCore::Of(cache);
  if (core.layout() != kv_layout()) {
    return InvalidArgument(
        "the cache was opened for another model (%s) than this one (%s); open it with this "
        "model's kv_layout() and options",
        Describe(core.layout()), Describe(kv_layout()));
  }
  if (core.device_name() != device_name_) {
    return InvalidArgument("the cache is on device %s and the model on %s; give both one `device`",
                           core.device_name(), device_name_);
  }
  return {};
}

void Ranker::Calibrate() {
  std::call_once(calibrated_, [this] {
    Request request = {.candidates = {item_ids().IdOfRow(0)}};
    for (size_t table = 0; table < config().context_tables.size(); ++table) {
      request.context.push_back(context_ids(table).IdOfRow(0));
    }
    meter_.Calibrate([&](int events) -> std::optional<PassSample> {
      request.items.assign(events, item_ids().IdOfRow(0));
      if (action_ids() != nullptr) request.actions.assign(events, action_ids()->IdOfRow(0));
      const int32_t tokens = HistoryTokens(request);
      Answer answer;
      const auto start = Clock::now();
      if (tokens >= config().max_seq_len || !RunUncached({&request, 1}, {&answer, 1}).ok()) {
        return std::nullopt;
      }
      const TokenRange all = {0, tokens};
      return PassSample{meter_.Flops(request, {&all, 1}), ToSeconds(Clock::now() - start)};
    });
  });
}

Status Ranker::RunUncached(std::span<const Request> batch, std::span<Answer> answers) {
  Backend& backend = *backends_[uncached_batches_++ % backends_.size()];
  return ForwardUncached(weights_, backend, batch, answers, max_pass_bytes_);
}

Status Ranker::RunCached(std::span<const Request> batch, std::span<Answer> answers, KvCache& cache,
                         Duration& waited) {
  Status status = [&]() -> Status {
    RECKV_ASSIGN_OR_RETURN(Step step, Begin(batch, cache, waited));
    return RunStep(batch, answers, step);
  }();
  if (status.ok()) return status;

  if (status.code() != StatusCode::kResourceExhausted) {
    LogWarning("running a batch without the cache: %s", status.message());
  } else if (const size_t half = batch.size() / 2; half > 0) {
    RECKV_RETURN_IF_ERROR(RunCached(batch.first(half), answers.first(half), cache, waited));
    return RunCached(batch.subspan(half), answers.subspan(half), cache, waited);
  }
  const Time start = std::chrono::steady_clock::now();
  RECKV_RETURN_IF_ERROR(RunUncached(batch, answers));
  const Duration latency = waited + (std::chrono::steady_clock::now() - start);
  for (const Answer& answer : answers) {
    CacheCore::Of(cache).CountUncached(answer.tokens.computed, latency);
  }
  return {};
}

Result<Step> Ranker::Begin(std::span<const Request> batch, KvCache& cache, Duration& waited) const {
  std::vector<std::vector<uint64_t>> tokens(batch.size());
  std::vector<History> histories(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    tokens[i] = CacheTokens(batch[i]);
    histories[i] = {batch[i].user, tokens[i]};
  }
  // The parts of a split batch share one deadline, or each would wait for a full pool in turn.
  BeginOptions options = {.cost = meter_.Cost(batch)};
  if (waited > Duration::zero()) {
    options.max_wait = std::chrono::floor<std::chrono::milliseconds>(
        std::max<Duration>(max_wait_ - waited, Duration::zero()));
  }
  const auto start = Clock::now();
  Result<Step> step = cache.Begin(histories, options);
  if (!step.ok()) waited += Clock::now() - start;
  return step;
}

Status Ranker::RunStep(std::span<const Request> batch, std::span<Answer> answers, Step& step) {
  const std::vector<int>& ordinals = devices_.cuda_ordinals;
  // The CPU has no ordinal, which leaves index 0.
  const size_t device = std::ranges::find(ordinals, step.pool().cuda_device) - ordinals.begin();
  PassPlan rows;
  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<Pass> pass, backends_[device]->StartPass());
  auto start = Clock::now();  // Moves on by the time spent waiting.
  const auto wait_layer = [&](int layer) {
    const auto before = Clock::now();
    Result<LayerPages> ready = step.WaitLayer(layer, pass->stream());
    start += Clock::now() - before;
    return ready;
  };
  const LayerWait wait = wait_layer;

  // Only the first pass of a huge batch waits for loads, and so only it can meet a replan.
  std::vector<RequestWork> works = WorkOf(step.plan(), batch, answers);
  for (size_t done = 0; done < works.size();) {
    const std::span<const RequestWork> rest = std::span(works).subspan(done);
    const size_t count = RequestsInNextPass(config(), rest, max_pass_bytes_);
    const bool waits = done == 0 && step.plan().loading;
    RECKV_ASSIGN_OR_RETURN(const PassEnd end, RunPass(weights_, rest.first(count), step.pool(),
                                                      waits ? &wait : nullptr, *pass, rows));
    if (end == PassEnd::kReplan) {
      works = WorkOf(step.plan(), batch, answers);
      start = Clock::now();
    } else {
      done += count;
    }
  }

  // A GPU also waits for loads on its stream, where the waiting cannot be told from the work.
  if (devices_.is_cpu() || !step.plan().loading) {
    PassSample sample = {.seconds = ToSeconds(Clock::now() - start)};
    for (const RequestWork& work : works) sample.flops += meter_.Flops(*work.request, work.compute);
    meter_.Record(sample);
  }
  for (size_t i = 0; i < batch.size(); ++i) answers[i].tokens = step.plan().tokens[i];
  // The answers stand even if their blocks cannot be kept.
  if (const Status committed = step.Commit(pass->stream()); !committed.ok()) {
    LogWarning("could not cache a batch's new blocks: %s", committed.message());
  }
  return {};
}

}  // namespace reckv
