#include "benchmarks/replay/deployment.h"

#include <algorithm>

#include "base/status.h"

namespace reckv::bench {

Result<size_t> Deployment::Enter(size_t index) {
  if (index < end_) return end_;
  StopEngine();
  const std::vector<Visit>& visits = workload_.visits;
  const uint32_t release = visits[index].release;
  if (workload_.facts.releases > 0)
    ModelCore::Of(model_)->loaded().RenameWeights("release " + std::to_string(release));
  RECKV_ASSIGN_OR_RETURN(cache_, tiers_.Share(model_.kv_layout()));
  end_ = std::ranges::upper_bound(visits, release, {}, &Visit::release) - visits.begin();
  return end_;
}

Result<Engine*> Deployment::StartEngine() {
  if (!engine_) {
    RECKV_ASSIGN_OR_RETURN(Engine started, Engine::Start(model_, &cache(), options_));
    engine_.emplace(std::move(started));
  }
  return &*engine_;
}

Prefetches Deployment::StopEngine() {
  if (!engine_) return prefetches_;
  engine_->Close();  // None is pending or ready after this.
  const EngineStats stats = engine_->Stats();
  engine_.reset();
  prefetches_.used += stats.prefetches.used;
  prefetches_.late += stats.prefetches.late;
  prefetches_.wasted += stats.prefetches.wasted;
  prefetches_.dropped += stats.prefetches.dropped;
  prefetches_.computed_tokens += stats.spare_tokens;
  return prefetches_;
}

}  // namespace reckv::bench
