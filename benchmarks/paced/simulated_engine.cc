#include "benchmarks/paced/simulated_engine.h"

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <utility>

#include "runtime/plan/restore_planner.h"

namespace reckv::bench {
namespace {

using serving::RequestCost;
using serving::RequestId;
using serving::RequestQueue;
using Kind = SimulatedRequest::Kind;

class EngineSimulation {
 public:
  EngineSimulation(const MachineCosts& costs, std::vector<SimulatedRequest> requests)
      : costs_(costs),
        queue_({.devices = costs.devices,
                .on_gpus = costs.on_gpus,
                .requests = costs.max_requests,
                .max_wait = FromSeconds(costs.max_wait_seconds),
                .pool_pages = costs.pool_histories * kBlocks}),
        run_{std::move(requests)},
        steps_(run_.requests.size()),
        processors_(costs.devices + 1) {}

  SimulatedRun Run() && {
    for (RequestId id = 0; const SimulatedRequest& request : run_.requests) {
      At(request.arrives, [this, id] { Arrive(id); });
      At(request.arrives + request.cancels, [this, id] { queue_.Cancel(id); });
      ++id;
    }
    while (!events_.empty()) {
      auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
      for (size_t processor = 0; processor < processors_.size(); ++processor) Dispatch(processor);
    }
    Expect(queue_.size() + queue_.queued() == 0, "requests are stuck");
    return std::move(run_);
  }

 private:
  static constexpr int kLayers = 8;
  static constexpr int64_t kBlocks = 64;

  struct Step {
    bool holds_pages = false;
    RequestCost cost;
    double load_begins = 0;
    double load_ends = 0;
  };
  struct Running {
    int pieces = 0;
    int done = 0;
    double piece_seconds = 0;
    bool awaits_turn = false;
  };
  struct Processor {
    std::array<Running, serving::BatchSchedule::kMaxBatches> batches;
    double free_at = 0;
    double link_free_at = 0;
    int64_t held_histories = 0;
    Time wakes_at = Time::max();
  };

  Time Now() const { return Time() + FromSeconds(now_); }
  void At(double seconds, std::function<void()> event) {
    if (std::isfinite(seconds)) events_.emplace(std::max(seconds, now_), std::move(event));
  }
  void Expect(bool holds, const char* otherwise) {
    if (!holds) run_.faults.emplace_back(otherwise);
  }

  RequestCost CostOf(const SimulatedRequest& request, int64_t computed, int64_t loaded) const {
    const double per_block = costs_.history_seconds / kBlocks;
    const double per_candidate = (costs_.hit_seconds - costs_.fixed_seconds) / 256;
    const double seconds = request.candidates * per_candidate + computed * per_block;
    const double turn = costs_.batch_tokens * per_candidate;
    const double rows = 1.0 * (request.candidates + 32 * computed) / costs_.batch_tokens;
    const double scan = request.scans ? costs_.scan_seconds : 0;
    return {.pass = {costs_.fixed_seconds, seconds, std::max(rows, seconds / turn), turn},
            .finish = {0.9 * scan, 0.1 * scan, 1.0 / 64, 6.4 * scan},
            .finishes_apart = request.scans,
            .may_grow = loaded * per_block > 4 * turn,
            .new_tokens = 32 * computed,
            .load_pages = loaded,
            .recompute_seconds = costs_.may_recompute ? loaded * per_block : INFINITY};
  }

  void Arrive(RequestId id) {
    SimulatedRequest& request = run_.requests[id];
    RequestQueue::Arrival arrival = {
        .id = id,
        .cost = CostOf(request, request.kind == Kind::kMiss ? kBlocks : 0,
                       request.kind == Kind::kLoad ? kBlocks : 0)};
    if (std::isfinite(request.deadline)) arrival.deadline = Now() + FromSeconds(request.deadline);
    if (request.kind == Kind::kHit)
      arrival.affinity = {uint64_t{1} << request.home, costs_.history_seconds};
    const auto admitted = queue_.Admit(arrival, Now());
    if (const auto* const reason = std::get_if<RequestQueue::Reason>(&admitted)) {
      End(id, *reason);
    } else {
      request.device = std::get<size_t>(admitted);
    }
  }

  void DropPages(RequestId id) {
    if (std::exchange(steps_[id].holds_pages, false))
      --processors_[run_.requests[id].device].held_histories;
  }

  void End(RequestId id, std::optional<RequestQueue::Reason> dropped) {
    SimulatedRequest& request = run_.requests[id];
    Expect(std::isinf(request.ends), "a request ended twice");
    run_.seconds = request.ends = now_;
    request.dropped = dropped;
    DropPages(id);
  }

  void Dispatch(size_t processor) {
    Processor& own = processors_[processor];
    while (true) {
      queue_.Resume(processor, Now());
      for (size_t index = 0; index < own.batches.size(); ++index) {
        const serving::ScheduledBatch& batch = queue_.batch({processor, index});
        if ((batch.computes() || batch.stopped) &&
            std::exchange(own.batches[index].awaits_turn, false))
          batch.stopped ? Finish({processor, index}) : Compute({processor, index});
      }
      const RequestQueue::Action action = queue_.Next(processor, Now());
      if (const auto* const idle = std::get_if<RequestQueue::Idle>(&action)) {
        if (idle->until >= own.wakes_at) return;
        own.wakes_at = idle->until;
        At(ToSeconds(idle->until - Time()) + 1e-8, [&own, until = idle->until] {
          if (own.wakes_at == until) own.wakes_at = Time::max();
        });
        return;
      }
      if (const auto* const drop = std::get_if<RequestQueue::Drop>(&action)) {
        End(drop->id, drop->reason);
      } else if (const auto* const stage = std::get_if<RequestQueue::Stage>(&action)) {
        stager_free_at_ = std::max(stager_free_at_, now_) + costs_.stage_seconds;
        At(stager_free_at_, [this, stage = *stage] { Stage(stage); });
      } else {
        Start(std::get<RequestQueue::Run>(action));
      }
    }
  }

  void Stage(const RequestQueue::Stage& stage) {
    const RequestId id = stage.id;
    const SimulatedRequest& request = run_.requests[id];
    Processor& own = processors_[stage.device];
    Step& step = steps_[id];
    DropPages(id);
    const bool fits = own.held_histories < costs_.pool_histories;
    if (!fits && stage.if_full == serving::IfFull::kRetry) return queue_.NoRoom(id, Now());
    Expect(fits || stage.if_full != serving::IfFull::kWait, "a request waits for another's pages");
    own.held_histories += fits ? 1 : 0;
    const bool computes = !fits || request.kind == Kind::kMiss;
    step = {.holds_pages = fits, .cost = CostOf(request, computes ? kBlocks : 0, 0)};
    if (!computes && (request.kind == Kind::kLoad || request.home != stage.device)) {
      const double begins = std::max(now_, own.link_free_at);
      const std::vector<RestoreItem> items(
          kBlocks,
          {0, costs_.may_recompute ? costs_.history_seconds / kBlocks : INFINITY, Route::kBus});
      const RestoreSplit split =
          PlanRestore({.bus = {begins - now_, costs_.load_seconds / kBlocks},
                       .layers = kLayers,
                       .fixed_compute_seconds = step.cost.pass.alone_seconds(),
                       .queued_seconds = stage.queued_seconds},
                      items);
      const auto computed = static_cast<int64_t>(split.recompute);
      step.cost = CostOf(request, computed, kBlocks - computed);
      step.cost.load_seconds = split.load_seconds;
      if (computed < kBlocks) {
        step.load_begins = begins;
        own.link_free_at = step.load_ends = now_ + split.load_seconds;
        run_.link_seconds += step.load_ends - step.load_begins;
        At(step.load_ends, [this, stage] { queue_.Loaded(stage.id, stage.replans); });
      }
    }
    queue_.Staged(id, fits, step.cost, Now());
  }

  void Start(const RequestQueue::Run& run) {
    serving::ScheduledBatch& batch = queue_.batch(run);
    const serving::Work& first = batch.requests.oldest().work();
    double seconds = first.fixed_seconds;
    double share = 0;
    for (const auto& [id, request] : batch.requests) {
      seconds += request.work().seconds;
      if (run_.requests[id].load_fails) seconds += costs_.history_seconds;
      share += request.work().batch_share;
      run_.requests[id].starts = std::min(run_.requests[id].starts, now_);
    }
    Expect(share < 1.001 || batch.requests.size() == 1, "a batch is overfull");
    // A GPU pauses between passes of a turn each, and a CPU between layers.
    const int turns = static_cast<int>(std::ceil(seconds / first.turn_seconds));
    const int pieces = batch.pauses() ? std::max(turns, kLayers) : 1;
    seconds *= costs_.slowness *
               (1 + std::uniform_real_distribution(-costs_.noise, costs_.noise)(random_));
    processors_[run.processor].batches[run.index] = {.pieces = pieces,
                                                     .piece_seconds = seconds / pieces};
    At(now_ + costs_.prepare_seconds * batch.requests.size(), [this, run] { BeforePiece(run); });
  }

  void BeforePiece(const RequestQueue::Run& run) {
    serving::ScheduledBatch& batch = queue_.batch(run);
    Running& running = processors_[run.processor].batches[run.index];
    double arrives = 0;
    for (const auto& [id, request] : batch.requests) {
      const double layers = std::min((running.done + 1.0) / kLayers, 1.0);
      arrives = std::max(arrives, std::lerp(steps_[id].load_begins, steps_[id].load_ends, layers));
    }
    if (batch.pauses()) queue_.AwaitLoad(run, Now());
    Expect(arrives <= now_ || !batch.computes(), "a pass holds its device while it waits");
    if (!batch.pauses()) return Compute(run);
    At(arrives, [this, run, &running] {
      queue_.AwaitTurn(run, Now());
      running.awaits_turn = true;
    });
  }

  void Compute(const RequestQueue::Run& run) {
    Processor& own = processors_[run.processor];
    Running& running = own.batches[run.index];
    const bool on_host = run.processor == queue_.host();
    Expect((costs_.on_gpus && !on_host) || own.free_at <= now_, "two batches share the cores");
    own.free_at = std::max(own.free_at, now_) + running.piece_seconds;
    run_.busy_seconds += on_host ? 0 : running.piece_seconds;
    if (++running.done < running.pieces) return At(own.free_at, [this, run] { BeforePiece(run); });
    At(own.free_at + costs_.commit_seconds * queue_.batch(run).requests.size(),
       [this, run] { Finish(run); });
  }

  void Finish(const RequestQueue::Run& run) {
    const Running& running = processors_[run.processor].batches[run.index];
    const bool whole = running.done == running.pieces;
    using Reason = RequestQueue::Reason;
    for (const auto& [id, request] : queue_.batch(run).requests) {
      if (!whole) {
        End(id, request.cancelled ? Reason::kCancelled : Reason::kDeadline);
      } else if (request.finishing || !request.cost.finishes_apart) {
        End(id, std::nullopt);
      }
      DropPages(id);
    }
    queue_.Finished(run, whole, Now());
  }

  const MachineCosts costs_;
  RequestQueue queue_;
  SimulatedRun run_;
  std::vector<Step> steps_;  // One for each request.
  std::vector<Processor> processors_;
  std::multimap<double, std::function<void()>> events_;
  std::mt19937_64 random_;
  double now_ = 0;
  double stager_free_at_ = 0;
};

}  // namespace

std::vector<SimulatedRequest> PoissonRequests(int count, double rate, size_t devices,
                                              SimulatedRequest pattern) {
  std::mt19937_64 random(1);
  std::vector<SimulatedRequest> requests;
  while (std::ssize(requests) < count) {
    pattern.arrives += std::exponential_distribution(rate)(random);
    pattern.home = random() % devices;
    requests.push_back(pattern);
  }
  return requests;
}

SimulatedRun SimulateEngine(const MachineCosts& costs, std::vector<SimulatedRequest> requests) {
  return EngineSimulation(costs, std::move(requests)).Run();
}

}  // namespace reckv::bench
