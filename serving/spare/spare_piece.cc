#include "serving/spare/spare_piece.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/status.h"

namespace reckv::serving {
namespace {

// Each piece costs about one small hit more than its tokens do, so short ones waste the device. But
// a request may have to wait for a layer of one. The CPU yields within layers, and loses more by
// short ones.
double PieceSeconds(const Runner& runner, const PassCosts& costs, int32_t history_tokens) {
  constexpr int kSmallHitCandidates = 16;
  const double shortest_layer = runner.devices().is_cpu() ? 4e-3 : 100e-6;
  const double hit =
      costs.fixed_seconds + kSmallHitCandidates * costs.CandidateSeconds(history_tokens);
  return std::max(runner.config().num_layers * std::max(hit / 2, shortest_layer), 2 * hit);
}

// Blocks may have been evicted since the piece was cut. It then runs as several passes.
constexpr double kLongestPassInPieces = 1.5;

// Lets a step's passes go on only in their turns. A failure stands, since nobody waits for them.
class YieldingPages final : public PageSource, Preemption {
 public:
  YieldingPages(std::unique_ptr<PageSource> source, double seconds, int segments,
                SparePiece::AwaitTurn await_turn, absl::FunctionRef<bool()> must_yield)
      : source_(std::move(source)),
        segment_seconds_(seconds / segments),
        segments_left_(segments),
        await_turn_(await_turn),
        must_yield_(must_yield) {}

  Result<size_t> Acquire() override {
    Pause();
    RECKV_RETURN_IF_ERROR(stopped_);
    return source_->Acquire();
  }

  Result<PagedWorks> Works(Pass& pass) override {
    pass_ = &pass;
    pass.YieldTo(*this);
    RECKV_ASSIGN_OR_RETURN(PagedWorks paged, source_->Works(pass));
    paged.pausing = paged.overlapped = true;
    return paged;
  }

  Result<LayerPages> WaitLayer(int layer, Stream stream) override {
    RECKV_RETURN_IF_ERROR(pass_->Throttle());
    segments_left_ = std::max(segments_left_ - 1, 1);
    Pause();
    RECKV_RETURN_IF_ERROR(stopped_);
    return source_->WaitLayer(layer, stream);
  }

  void Commit(Stream stream) override { source_->Commit(stream); }
  PageSources Substitutes(const Status& /*failure*/) override { return {}; }

 private:
  // A pass that is stopped within a layer runs on to the end of that.
  bool IsDue() const override { return stopped_.ok() && must_yield_(); }
  void Pause() override {
    if (stopped_.ok()) stopped_ = await_turn_(segment_seconds_ * segments_left_);
  }

  const std::unique_ptr<PageSource> source_;
  const double segment_seconds_;
  int segments_left_;
  const SparePiece::AwaitTurn await_turn_;
  const absl::FunctionRef<bool()> must_yield_;
  Pass* pass_ = nullptr;
  Status stopped_;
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
  double left_seconds = PieceSeconds(model.runner(), costs, task_->tokens);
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

Status SparePiece::Run(JobWorker& worker, AwaitTurn await_turn,
                       absl::FunctionRef<bool()> must_yield) {
  LoadedModel& model = worker.model().loaded();
  const PassCosts costs = model.runner().meter().costs();
  const double pass_seconds =
      kLongestPassInPieces * PieceSeconds(model.runner(), costs, task_->tokens);
  // One that takes several passes is never nearly done.
  const double seconds =
      compute_seconds_ > pass_seconds ? INFINITY : costs.fixed_seconds + compute_seconds_;

  const HistoryGroup alone = {{&task_->prepared}};
  const Batch batch = {&model.runner(), {&alone, 1}, worker.cache(), task_->arrived, pass_seconds};
  Step* const step = &step_.value();
  PageSources sources = CachePages(batch, {&step, 1});
  sources.front() = std::make_unique<YieldingPages>(
      std::move(sources.front()), seconds, model.config().num_layers + 1, await_turn, must_yield);
  ModelStats ignored;  // The request will count its own unknown ids.
  RECKV_RETURN_IF_ERROR(model.weights().CheckFile());
  RECKV_RETURN_IF_ERROR(model.runner().Run(std::move(sources), ignored));
  task_->done_tokens = end_token_;
  return {};
}

}  // namespace reckv::serving
