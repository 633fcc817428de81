#include "benchmarks/scenarios/scenario_cache.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/status.h"
#include "benchmarks/scenarios/requests.h"

namespace reckv::bench {

Result<ScenarioCache> ScenarioCache::Open(const Settings& settings, const BenchModel& model,
                                          Options options) {
  Options sharing = options;
  sharing.share_prefixes = true;
  RECKV_ASSIGN_OR_RETURN(ScratchCache scratch, ScratchCache::Open(sharing, model.kv_layout()));
  options.ssd_cache_dir = scratch.options().ssd_cache_dir;
  return ScenarioCache(settings, model, std::move(options), std::move(scratch));
}

Status ScenarioCache::Prime(std::vector<Request> histories) {
  RECKV_RETURN_IF_ERROR(EvictEverywhere(kResident));
  histories_ = std::move(histories);
  for (Request& history : histories_) history.user = kResident;
  return StoreHistories();
}

Status ScenarioCache::StoreHistories() {
  RECKV_RETURN_IF_ERROR(model_.forward_with_kvcache(histories_, kv_cache()).status());
  return kv_cache().Flush();
}

Status ScenarioCache::Sink(Source tier, Progress& progress) {
  if (tier == Source::kSsd && settings_.pressure_users > 0) return ApplyPressure(progress);
  return EvictAbove(tier, kResident);
}

Status ScenarioCache::Reset() {
  RECKV_RETURN_IF_ERROR(EvictEverywhere(kVisitor));
  if (crowd_is_stored_) RECKV_RETURN_IF_ERROR(EvictAbove(Source::kSsd, kCrowd));
  // Blocks that the visitor recomputed in place of loading them have just gone with it.
  return options_.restore == Restore::kAuto ? StoreHistories() : kv_cache().Flush();
}

Status ScenarioCache::EvictAbove(Source tier, UserId user) {
  for (const TierInfo& above : kTiers) {
    if (SourceOf(above.tier) < tier) RECKV_RETURN_IF_ERROR(kv_cache().Evict(above.tier, user));
  }
  return {};
}

Status ScenarioCache::EvictEverywhere(UserId user) {
  return options_.remote_url.empty() ? EvictAbove(Source::kRemote, user) : kv_cache().Forget(user);
}

// The crowd is computed once. After that it comes from the SSD, which fills memory just as well.
Status ScenarioCache::ApplyPressure(Progress& progress) {
  const int first_index = std::ranges::max(settings_.batch_sizes);
  for (int user = 1; user <= settings_.pressure_users; ++user) {
    progress.Starting("SSD pressure, user %d of %d", user, settings_.pressure_users);
    Request request = MakeRequest(model_.shape, settings_.seed, first_index + user,
                                  settings_.LongestRequestEvents(), 0);
    request.user = kCrowd;
    RECKV_RETURN_IF_ERROR(model_.forward_with_kvcache({&request, 1}, kv_cache()).status());
    // A write-back that was skipped would push nothing out of the host tier.
    RECKV_RETURN_IF_ERROR(kv_cache().Flush());
    const int batch = settings_.pressure_batch_size;
    if (!crowd_is_stored_ && batch > 0 && (user % batch == 0 || user == settings_.pressure_users)) {
      std::this_thread::sleep_for(std::chrono::duration<double>(settings_.pressure_sleep_s));
    }
  }
  crowd_is_stored_ = true;
  return {};
}

}  // namespace reckv::bench
