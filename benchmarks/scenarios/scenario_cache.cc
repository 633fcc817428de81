#include "benchmarks/scenarios/scenario_cache.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/status.h"
#include "benchmarks/scenarios/requests.h"

namespace reckv::bench {

Result<std::unique_ptr<Stage>> Stage::Open(const Settings& settings, const Model& model,
                                           Options options) {
  Options sharing = options;
  sharing.share_prefixes = true;
  RECKV_ASSIGN_OR_RETURN(ScratchCache scratch, ScratchCache::Open(sharing, model.kv_layout()));
  options.ssd_cache_dir = scratch.options().ssd_cache_dir;
  return std::unique_ptr<Stage>(new Stage(settings, model, std::move(options), std::move(scratch)));
}

Stage::Stage(const Settings& settings, const Model& model, Options options, ScratchCache scratch)
    : settings_(settings),
      model_(model),
      options_(std::move(options)),
      scratch_(std::move(scratch)) {}

Status Stage::Prime(std::vector<Request> histories) {
  RECKV_RETURN_IF_ERROR(EvictEverywhere(kResident));
  histories_ = std::move(histories);
  for (Request& history : histories_) history.user = kResident;
  return StoreHistories();
}

Status Stage::StoreHistories() {
  RECKV_RETURN_IF_ERROR(model_.forward_with_kvcache(histories_, cache()).status());
  return cache().Flush();
}

Status Stage::Sink(Source tier, Progress& progress) {
  if (tier == Source::kSsd && settings_.pressure_users > 0) return ApplyPressure(progress);
  return EvictAbove(tier, kResident);
}

Status Stage::Reset() {
  RECKV_RETURN_IF_ERROR(EvictEverywhere(kVisitor));
  if (crowd_is_stored_) RECKV_RETURN_IF_ERROR(EvictAbove(Source::kSsd, kCrowd));
  // Blocks that the visitor recomputed in place of loading them have just gone with it.
  return options_.restore == Restore::kAuto ? StoreHistories() : cache().Flush();
}

Status Stage::EvictAbove(Source tier, UserId user) {
  for (const TierInfo& above : kTiers) {
    if (SourceOf(above.tier) < tier) RECKV_RETURN_IF_ERROR(cache().Evict(above.tier, user));
  }
  return {};
}

Status Stage::EvictEverywhere(UserId user) {
  return options_.remote_url.empty() ? EvictAbove(Source::kRemote, user) : cache().Forget(user);
}

// The crowd is computed once. After that it comes from the SSD, which fills memory just as well.
Status Stage::ApplyPressure(Progress& progress) {
  const int first_index = std::ranges::max(settings_.batch_sizes);
  for (int user = 1; user <= settings_.pressure_users; ++user) {
    progress.Starting("SSD pressure, user %d of %d", user, settings_.pressure_users);
    Request request = MakeRequest(Ranker::Of(model_), settings_.seed, first_index + user,
                                  settings_.LongestRequestEvents(), 0);
    request.user = kCrowd;
    RECKV_RETURN_IF_ERROR(model_.forward_with_kvcache({&request, 1}, cache()).status());
    // A write-back that was skipped would push nothing out of the host tier.
    RECKV_RETURN_IF_ERROR(cache().Flush());
    const int batch = settings_.pressure_batch_size;
    if (!crowd_is_stored_ && batch > 0 && (user % batch == 0 || user == settings_.pressure_users)) {
      std::this_thread::sleep_for(std::chrono::duration<double>(settings_.pressure_sleep_s));
    }
  }
  crowd_is_stored_ = true;
  return {};
}

}  // namespace reckv::bench
