#include "reckv/kv_cache.h"

#include <new>
#include <utility>

#include "base/status.h"
#include "runtime/cache_core.h"
#include "runtime/step_state.h"

namespace reckv {

Step::Step(std::unique_ptr<StepState> state) : state_(std::move(state)) {}
Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;
Step::~Step() = default;

const Plan& Step::plan() const { return state_->plan(); }
const PagePool& Step::pool() const { return state_->pool(); }
Result<LayerPages> Step::WaitLayer(int layer, Stream stream) {
  return state_->WaitLayer(layer, stream);
}
Status Step::Commit(Stream stream) { return state_->Commit(stream); }

Result<KvCache> KvCache::Open(const Options& options, const KvLayout& layout) {
  RECKV_RETURN_IF_ERROR(options.Validate());
  RECKV_ASSIGN_OR_RETURN(Platform platform, Platform::For(options));
  try {
    return CacheCore::Open(options, layout, std::move(platform));
  } catch (const std::bad_alloc&) {
    return InvalidArgument("the tiers' indexes do not fit in memory; lower their sizes");
  }
}

Result<Step> KvCache::Begin(std::span<const History> batch, const BeginOptions& options) {
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<StepState> state, StepState::Begin(core_, batch, options));
  return Step(std::move(state));
}

void KvCache::Prefetch(const History& history) { core_->Prefetch(history); }
Status KvCache::Evict(Tier tier, std::optional<UserId> user) { return core_->Evict(tier, user); }
Status KvCache::Forget(UserId user) { return core_->Forget(user); }
Status KvCache::Flush() { return core_->Flush(); }
CacheStats KvCache::Stats() const { return core_->Stats(); }

}  // namespace reckv
