#include "serving/spare/spare_piece.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/status.h"

namespace reckv::serving {
namespace {

// A request waits for one layer of a piece, or two on a GPU, and a layer is to take half as long as
// a small hit. Each piece also costs about one such hit, so shorter ones would waste the device.
double PieceSeconds(const PassCosts& costs, int layers, int32_t history_tokens) {
  constexpr int kSmallHitCandidates = 16;
  constexpr double kShortestLayerSeconds = 100e-6;
  const double hit =
      costs.fixed_seconds + kSmallHitCandidates * costs.CandidateSeconds(history_tokens);
  return std::max(layers * std::max(hit / 2, kShortestLayerSeconds), 2 * hit);
}

// Blocks may have been evicted since the piece was cut. It then runs as several passes.
constexpr double kLongestPassInPieces = 1.5;

// Lets a step's passes go on only layer by layer. A failure stands, since nobody waits for them.
class YieldingPages final : public PageSource {
 public:
  YieldingPages(std::unique_ptr<PageSource> source, absl::FunctionRef<Status()> await_turn)
      : source_(std::move(source)), await_turn_(await_turn) {}

  Result<size_t> Acquire() override {
    RECKV_RETURN_IF_ERROR(await_turn_());
    return source_->Acquire();
  }

  Result<PagedWorks> Works(Pass& pass) override {
    pass_ = &pass;
    RECKV_ASSIGN_OR_RETURN(PagedWorks paged, source_->Works(pass));
    paged.pausing = paged.overlapped = true;
    return paged;
  }

  Result<LayerPages> WaitLayer(int layer, Stream stream) override {
    RECKV_RETURN_IF_ERROR(pass_->Throttle());
    RECKV_RETURN_IF_ERROR(await_turn_());
    return source_->WaitLayer(layer, stream);
  }

  void Commit(Stream stream) override { source_->Commit(stream); }
  PageSources Substitutes(const Status& /*failure*/) override { return {}; }

 private:
  const std::unique_ptr<PageSource> source_;
  const absl::FunctionRef<Status()> await_turn_;
  Pass* pass_ = nullptr;
};

}  // namespace

Status SparePiece::Begin(JobWorker& worker, std::function<void()> on_loaded) {
  LoadedModel& model = worker.model().loaded();
  KvCache& cache = *worker.cache();
  const Pricer& pricer = worker.pricer();
  const PassCosts costs = model.runner().meter().costs();
  const int32_t page_size = pricer.page_size();
  History history = HistoryOf(model.config(), task_->prepared);
  RECKV_ASSIGN_OR_RETURN(const std::vector<BlockPresence> blocks, cache.Peek(history));
  const Pricer::Sources sources = pricer.SourcesOf(blocks);
  double left_seconds = PieceSeconds(costs, model.config().num_layers, task_->tokens);
  for (end_token_ = task_->done_tokens; end_token_ < task_->tokens; end_token_ += page_size) {
    if (sources[end_token_ / page_size] != Source::kCompute) continue;
    if (left_seconds < 0 && end_token_ >= worker.min_tokens()) break;
    left_seconds -= costs.history.Seconds({end_token_, end_token_ + page_size});
  }
  history.tokens = history.tokens.first(end_token_);
  history.keys = nullptr;

  const BeginOptions options = {.handles_inputs = true,
                                .arrived = task_->arrived,
                                .on_loaded = std::move(on_loaded),
                                .device = task_->device,
                                .spare = true};
  RECKV_ASSIGN_OR_RETURN(Step step, cache.Begin({&history, 1}, options));
  for (const TokenRange range : step.plan().compute.front())
    compute_seconds_ += costs.history.Seconds(range);
  step_.emplace(std::move(step));
  return {};
}

Status SparePiece::Run(JobWorker& worker, AwaitTurn await_turn) {
  LoadedModel& model = worker.model().loaded();
  const PassCosts costs = model.runner().meter().costs();
  const int layers = model.config().num_layers;
  const double pass_seconds = kLongestPassInPieces * PieceSeconds(costs, layers, task_->tokens);
  // One that takes several passes is never nearly done.
  const double seconds =
      compute_seconds_ > pass_seconds ? INFINITY : costs.fixed_seconds + compute_seconds_;
  int segments_left = layers + 1;
  const auto await_layer = [&] {
    return await_turn(seconds * std::max(segments_left--, 1) / (layers + 1));
  };

  const HistoryGroup alone = {{&task_->prepared}};
  const Batch batch = {&model.runner(), {&alone, 1}, worker.cache(), task_->arrived, pass_seconds};
  Step* const step = &step_.value();
  PageSources sources = CachePages(batch, {&step, 1});
  sources.front() = std::make_unique<YieldingPages>(std::move(sources.front()), await_layer);
  ModelStats ignored;  // The request will count its own unknown ids.
  RECKV_RETURN_IF_ERROR(model.weights().CheckFile());
  RECKV_RETURN_IF_ERROR(model.runner().Run(std::move(sources), ignored));
  task_->done_tokens = end_token_;
  return {};
}

}  // namespace reckv::serving
