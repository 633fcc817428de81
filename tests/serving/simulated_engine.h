// RequestQueue in simulated time, over devices, one link and a pool that only keep accounts. The
// cache's real planner decides what is loaded.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "runtime/plan/restore_planner.h"
#include "serving/request_queue.h"

namespace reckv::serving {

// Of a history of 64 blocks and its candidates.
struct MachineCosts {
  double fixed_seconds;
  double hit_seconds;      // With the fixed part.
  double history_seconds;  // That a miss adds.
  double load_seconds;
  int64_t batch_tokens;
  bool batches_yield;
  size_t devices = 1;
  int64_t pool_histories = 64;
  bool may_recompute = true;
  double slowness = 1;  // Passes take so many times their estimate,
  double noise = 0.05;  // give or take this share.
};

// Estimates for the default model, with one drive. Neither is a measurement.
inline constexpr MachineCosts kLikeH100 = {0.15e-3, 0.43e-3, 0.67e-3, 9.6e-3, 8192, false};
inline constexpr MachineCosts kLikeCpu = {5e-3, 100e-3, 500e-3, 30e-3, 512, true};

class SimulatedEngine {
 public:
  enum class Kind : uint8_t { kHit, kLoad, kMiss };
  struct Visit {
    Kind kind = Kind::kHit;
    double arrives = 0;
    double deadline = INFINITY;  // From its arrival, as is the next.
    double cancels = INFINITY;

    double starts = INFINITY;
    double ends = INFINITY;
    std::optional<RequestQueue::Reason> dropped = {};
    size_t batch_size = 0;
    int64_t blocks_loaded = 0;

    double latency() const { return ends - arrives; }
  };

  explicit SimulatedEngine(const MachineCosts& costs, size_t max_requests = 4096,
                           double max_wait = 0)
      : costs_(costs),
        queue_({.devices = costs.devices,
                .requests = max_requests,
                .batch_tokens = costs.batch_tokens,
                .max_wait = FromSeconds(max_wait),
                .pool_pages = costs.pool_histories * kBlocks,
                .batches_yield = costs.batches_yield}),
        busy_seconds(costs.devices),
        computing_(costs.devices) {}

  // Runs until every visit has ended.
  std::vector<Visit> Serve(std::vector<Visit> visits) {
    visits_ = std::move(visits);
    states_.assign(visits_.size(), {});
    for (Id id = 0; id < visits_.size(); ++id) {
      At(visits_[id].arrives, [this, id] { Arrive(id); });
      At(visits_[id].arrives + visits_[id].cancels, [this, id] { queue_.Cancel(id); });
    }
    while (!events_.empty()) {
      auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
      Decide();
    }
    EXPECT_EQ(queue_.size(), 0) << "requests are stuck";
    EXPECT_EQ(held_histories_, 0);
    return visits_;
  }

 private:
  using Id = RequestQueue::Id;
  static constexpr int kLayers = 8;
  static constexpr int64_t kBlocks = 64;
  static constexpr int64_t kCandidates = 256;

  struct State {
    bool holds_pages = false;
    RequestCost cost;
    double load_begins = 0;
    double load_ends = 0;
  };
  struct Running {
    RequestQueue::Run run;
    double layer_seconds = 0;
    int layer = 0;
  };

  Time Now() const { return Time() + FromSeconds(now_); }
  void At(double seconds, std::function<void()> event) {
    if (std::isfinite(seconds)) events_.emplace(std::max(seconds, now_), std::move(event));
  }

  RequestCost CostOf(int64_t computed, int64_t loaded) const {
    const double per_block = costs_.history_seconds / kBlocks;
    return {.fixed_seconds = costs_.fixed_seconds,
            .seconds = costs_.hit_seconds - costs_.fixed_seconds + computed * per_block,
            .history_seconds = computed * per_block,
            .tokens = kCandidates + 32 * computed,
            .new_tokens = 32 * computed,
            .load_pages = loaded,
            .recompute_seconds = costs_.may_recompute ? loaded * per_block : INFINITY};
  }

  void Arrive(Id id) {
    Visit& visit = visits_[id];
    const RequestCost cost =
        CostOf(visit.kind == Kind::kMiss ? kBlocks : 0, visit.kind == Kind::kLoad ? kBlocks : 0);
    const Time deadline =
        std::isinf(visit.deadline) ? Time::max() : Now() + FromSeconds(visit.deadline);
    visit.dropped =
        queue_.Admit({.id = id, .deadline = deadline, .cost = cost, .history = id}, Now());
    if (visit.dropped) visit.ends = now_;
  }

  void End(Id id) {
    EXPECT_TRUE(std::isinf(visits_[id].ends)) << "request " << id << " ended twice";
    visits_[id].ends = now_;
    held_histories_ -= std::exchange(states_[id].holds_pages, false) ? 1 : 0;
  }

  void Decide() {
    while (true) {
      std::erase_if(resuming_, [&](Id pass) {
        if (!queue_.Resume(pass, Now())) return false;
        Compute(pass);
        return true;
      });
      const RequestQueue::Action action = queue_.Next(Now());
      if (const auto* idle = std::get_if<RequestQueue::Idle>(&action)) {
        if (idle->until != Time::max() && std::exchange(wake_, idle->until) != idle->until)
          At(ToSeconds(idle->until - Time()) + 1e-8, [] {});
        return;
      }
      if (const auto* drop = std::get_if<RequestQueue::Drop>(&action)) {
        visits_[drop->id].dropped = drop->reason;
        End(drop->id);
      } else if (const auto* stage = std::get_if<RequestQueue::Stage>(&action)) {
        Stage(*stage);
      } else {
        Start(std::get<RequestQueue::Run>(action));
      }
    }
  }

  void Stage(const RequestQueue::Stage& stage) {
    const Id id = stage.id;
    State& state = states_[id];
    held_histories_ -= std::exchange(state.holds_pages, false) ? 1 : 0;
    if (held_histories_ == costs_.pool_histories) {
      EXPECT_FALSE(stage.may_wait);
      return queue_.NoRoom(id, Now());
    }
    ++held_histories_;
    state = {.holds_pages = true, .cost = CostOf(visits_[id].kind == Kind::kMiss ? kBlocks : 0, 0)};
    if (visits_[id].kind == Kind::kLoad) {
      state.load_begins = std::max(now_, link_free_at_);
      const std::vector<RestoreItem> items(
          kBlocks,
          {0, costs_.may_recompute ? costs_.history_seconds / kBlocks : INFINITY, Route::kBus});
      const RestoreSplit split =
          PlanRestore({.bus = {state.load_begins - now_, costs_.load_seconds / kBlocks},
                       .layers = kLayers,
                       .fixed_compute_seconds = costs_.hit_seconds,
                       .queued_seconds = stage.queued_seconds},
                      items);
      const auto computed = static_cast<int64_t>(split.recompute);
      state.cost = CostOf(computed, visits_[id].blocks_loaded = kBlocks - computed);
      state.cost.load_seconds = split.load_seconds;
      if (computed < kBlocks) {
        link_free_at_ = state.load_ends = now_ + split.load_seconds;
        link_seconds += state.load_ends - state.load_begins;
        At(state.load_ends, [this, id] { queue_.Loaded(id); });
      }
    }
    queue_.Staged(id, id % costs_.devices, state.cost, Now());
  }

  void Start(const RequestQueue::Run& run) {
    double seconds = costs_.fixed_seconds;
    int64_t tokens = 0;
    for (const Id id : run.ids) {
      seconds += states_[id].cost.seconds;
      tokens += states_[id].cost.tokens;
      visits_[id].starts = now_;
      visits_[id].batch_size = run.ids.size();
      EXPECT_EQ(run.device, id % costs_.devices);
    }
    EXPECT_TRUE(tokens <= costs_.batch_tokens || run.ids.size() == 1) << tokens << " tokens";
    seconds *= costs_.slowness *
               (1 + std::uniform_real_distribution(-costs_.noise, costs_.noise)(random_));
    passes_[run.ids.front()] = {run, seconds / kLayers};
    BeforeLayer(run.ids.front());
  }

  void BeforeLayer(Id id) {
    const Running& pass = passes_.at(id);
    double arrives = 0;
    for (const Id member : pass.run.ids) {
      const State& state = states_[member];
      if (state.cost.load_pages == 0) continue;
      arrives = std::max(
          arrives, std::lerp(state.load_begins, state.load_ends, (pass.layer + 1.0) / kLayers));
    }
    if (pass.run.may_pause && queue_.Pause(id, Now()))
      return At(arrives, [this, id] { resuming_.push_back(id); });
    EXPECT_LE(arrives, now_) << "a pass holds its device while it waits";
    Compute(id);
  }

  void Compute(Id id) {
    Running& pass = passes_.at(id);
    const size_t device = pass.run.device;
    EXPECT_EQ(++computing_[device], 1) << "two passes share a device";
    busy_seconds[device] += pass.layer_seconds;
    At(now_ + pass.layer_seconds, [this, id, device, &pass] {
      --computing_[device];
      if (++pass.layer < kLayers) return BeforeLayer(id);
      for (const Id member : pass.run.ids) End(member);
      passes_.erase(id);
      queue_.Finished(id, Now());
    });
  }

  const MachineCosts costs_;
  RequestQueue queue_;

 public:
  std::vector<double> busy_seconds;  // By device.
  double link_seconds = 0;

 private:
  std::vector<int> computing_;
  std::mt19937_64 random_;
  double now_ = 0;
  Time wake_;
  std::multimap<double, std::function<void()>> events_;
  std::vector<Visit> visits_;
  std::vector<State> states_;
  std::map<Id, Running> passes_;
  std::vector<Id> resuming_;
  int64_t held_histories_ = 0;
  double link_free_at_ = 0;
};

}  // namespace reckv::serving
