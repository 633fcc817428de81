#include "runtime/cache_core.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "runtime/cache_state.h"

namespace reckv {
namespace {

// For queued write-backs at close, and again for the I/O that is then in flight.
constexpr Duration kClosingTime = std::chrono::seconds(2);
// Enough for a folder that fails every write to go out of service.
constexpr int kFlushRounds = 4;

bool HasPendingIo(const Tiers& tiers) {
  return std::ranges::any_of(tiers.ssds,
                             [](const SsdTier& ssd) { return ssd.store.io().pending() > 0; });
}

// The kernel may yet write to memory whose I/O hangs, so it must never be freed or reused.
void KeepForever(std::unique_ptr<CacheState> state) {
  static Mutex mutex;
  static auto* const kept = new std::vector<std::unique_ptr<CacheState>>;
  MutexLock lock(mutex);
  kept->push_back(std::move(state));
}

}  // namespace

Result<KvCache> CacheCore::Open(const Options& options, const KvLayout& layout, Platform platform) {
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Tiers> tiers, Tiers::Open(options, layout, platform));
  auto state = std::make_unique<CacheState>(options, std::move(tiers));
  Scheduler& scheduler = *platform.scheduler;
  if (options.restore == Restore::kAuto) {
    state->reader.Probe(scheduler.Now());
    for (size_t gpu = 0; gpu < state->tiers->gpus.size(); ++gpu) {
      state->uploader.Probe(gpu, scheduler.Now());
    }
  }
  auto core = std::make_shared<CacheCore>(options, std::move(platform), std::move(state));
  RECKV_RETURN_IF_ERROR(scheduler.Start([core = core.get()] { return core->Pump(); }));
  return KvCache(std::move(core));
}

CacheCore::CacheCore(const Options& options, Platform platform, std::unique_ptr<CacheState> state)
    : options_(options),
      platform_(std::move(platform)),
      shape_(state->tiers->shape),
      keys_(state->tiers->geometry.Describe(), shape_.layout.model_version, options.cache_namespace,
            options.page_size),
      patience_(BackgroundPatience(options)),
      state_(std::move(state)) {}

CacheCore::~CacheCore() {
  {
    MutexLock lock(mutex_);
    state_->reader.Abandon();
    state_->remote_reader.Abandon();
    const bool lasts = !state_->tiers->ssds.empty() || state_->tiers->remote;
    AwaitWriteBacks(Tier::kSsd, Now() + (lasts ? kClosingTime : Duration()));
    state_->writer.Pause();
    for (const Time deadline = Now() + kClosingTime;
         (HasPendingIo(*state_->tiers) || state_->writer.writes_under_way() > 0) &&
         Await(deadline);) {
    }
  }
  platform_.scheduler->Stop();
  if (HasPendingIo(*state_->tiers)) {
    LogWarning("an SSD does not answer; closing without freeing the memory that its I/O may use");
    KeepForever(std::move(state_));
  }
}

Duration CacheCore::Pump() {
  MutexLock lock(mutex_);
  std::deque<SsdTier>& ssds = state_->tiers->ssds;
  const uint64_t releases = state_->tiers->Releases();
  bool busy = false;
  for (SsdTier& ssd : ssds) busy |= ssd.store.io().Poll();
  RemoteTier* const remote = state_->tiers->remote.get();
  if (remote != nullptr) busy |= remote->Poll();

  for (Stage* const stage : state_->stages()) {
    if (!stage->Prepare(Now())) continue;
    if (remote != nullptr) remote->Submit();
    mutex_.Unlock();
    changed_.NotifyAll();
    for (SsdTier& ssd : ssds) ssd.store.io().Submit();  // The disks work while this thread does.
    stage->Run();
    mutex_.Lock();
    stage->Finish(Now());
    busy = true;
  }
  // A lease that a later stage ended may be what an earlier one was waiting for.
  busy |= state_->tiers->Releases() != releases;
  Duration rest = busy ? Duration::zero() : Duration::max();
  for (const Stage* const stage : state_->stages()) rest = std::min(rest, stage->Rest(Now()));

  if (remote != nullptr) remote->Submit();
  mutex_.Unlock();
  changed_.NotifyAll();
  for (SsdTier& ssd : ssds) ssd.store.io().Submit();
  mutex_.Lock();
  return rest;
}

void CacheCore::Announce() {
  changed_.NotifyAll();
  if (state_->claims.TakeWakeUp()) Wake();
}

bool CacheCore::Await(Time deadline) {
  if (Now() >= deadline) return false;
  platform_.scheduler->Wait(mutex_, changed_, deadline);
  return true;
}

bool CacheCore::AwaitLedger(const Ledger& ledger, Time deadline) {
  const uint64_t goal = ledger.next();
  for (uint64_t reached = ledger.frontier(); reached < goal; reached = ledger.frontier()) {
    Wake();
    // Twice the patience, so that the stages give up on a hung disk before this gives up on them.
    const Time stuck = std::min(Now() + 2 * patience_, deadline);
    while (ledger.frontier() == reached) {
      if (!Await(stuck)) return false;
    }
  }
  return true;
}

bool CacheCore::AwaitWriteBacks(Tier down_to, Time deadline) {
  state_->claims.Settle();
  for (size_t gpu = 0; gpu < state_->tiers->gpus.size(); ++gpu) {
    if (!AwaitLedger(state_->downloader.backlog(gpu).ledger(), deadline)) return false;
  }
  return down_to != Tier::kSsd ||
         (AwaitLedger(state_->remote_writer.backlog().ledger(), deadline) &&
          AwaitLedger(state_->writer.backlog().ledger(), deadline));
}

Status CacheCore::AwaitChores(const Chores& chores) {
  if (!chores.empty()) Wake();
  Status outcome;
  for (const std::shared_ptr<Chore>& chore : chores) {
    while (!chore->outcome) Await(Now() + patience_);
    if (outcome.ok()) outcome = *chore->outcome;
  }
  return outcome;
}

Status CacheCore::AwaitRemoval(const Chores& chores) {
  RECKV_RETURN_IF_ERROR(AwaitChores(chores));
  if (state_->tiers->unopened_folders == 0) return {};
  return Unavailable("an SSD cache folder could not be opened; check its disk, then restart");
}

void CacheCore::Prefetch(const History& history) {
  if (history.tokens.size() < static_cast<size_t>(options_.prefix_cache_min_tokens)) return;
  std::vector<BlockInfo> blocks;
  keys_.Append(history, blocks);

  MutexLock lock(mutex_);
  Tiers& tiers = *state_->tiers;
  if (!tiers.host.index.retains()) return;
  // More than the host tier holds would only push out the first blocks again.
  size_t room = tiers.host.index.capacity();
  std::vector<BlockInfo> missing;
  for (const BlockInfo& block : blocks) {
    if (std::ranges::any_of(tiers.gpus, [&](const GpuTier& gpu) {
          return gpu.index.Find(block.key).has_value();
        })) {
      continue;
    }
    if (room-- == 0) break;
    if (const std::optional<SlotId> page = tiers.FindOnHost(block.key)) {
      tiers.host.index.Touch(*page);
    } else if (const std::optional<SsdSlot> slot = tiers.FindOnSsd(block.key)) {
      if (!state_->reader.Prefetch(slot->folder, slot->slot)) break;
    } else if (tiers.remote) {
      missing.push_back(block);
    }
  }
  if (!missing.empty()) state_->remote_reader.AskAndPrefetch(missing);
  if (state_->reader.prefetches().open_jobs() > 0) Wake();
}

Status CacheCore::Evict(Tier tier, std::optional<UserId> user) {
  MutexLock one_at_a_time(removal_mutex_);
  MutexLock lock(mutex_);
  // If a disk hangs, its write-backs are lost as they would be without this call.
  AwaitWriteBacks(tier == Tier::kGpu ? Tier::kCpu : Tier::kSsd, Time::max());
  state_->tiers->Drop(tier, user);
  return tier == Tier::kSsd ? AwaitRemoval(state_->janitor.Unlist(user)) : Status();
}

Status CacheCore::Forget(UserId user) {
  MutexLock one_at_a_time(removal_mutex_);
  MutexLock lock(mutex_);
  // A write under way carries this user's bytes, or replaces them; either way it must end first.
  state_->writer.Pause();
  state_->remote_writer.Pause();
  while (state_->writer.writes_under_way() + state_->remote_writer.writes_under_way() > 0) {
    Await(Now() + patience_);
  }
  state_->claims.Void(user);
  for (const Tier tier : {Tier::kGpu, Tier::kCpu, Tier::kSsd}) state_->tiers->Drop(tier, user);
  const Chores chores = state_->janitor.Erase(user);
  state_->writer.Resume();
  state_->remote_writer.Resume();
  Status swept = SweepRemote(user);
  RECKV_RETURN_IF_ERROR(AwaitRemoval(chores).At("the user's blocks may remain on disk"));
  return swept;
}

Status CacheCore::SweepRemote(UserId user) {
  RemoteTier* const remote = state_->tiers->remote.get();
  if (remote == nullptr) return {};
  remote->Hide(user);
  mutex_.Unlock();
  Wake();
  const Status erased = remote->Erase(user);
  mutex_.Lock();
  remote->Unhide();
  if (erased.ok()) return {};
  return Unavailable(
      "the user's blocks may remain in the remote tier: %s; forget the user again later",
      erased.message());
}

Status CacheCore::Flush() {
  MutexLock lock(mutex_);
  const bool prefetched = AwaitLedger(state_->reader.prefetches(), Time::max()) &&
                          AwaitLedger(state_->remote_reader.inquiries(), Time::max()) &&
                          AwaitLedger(state_->remote_reader.prefetches(), Time::max());
  // The caller may not have waited for its stream, and what it committed counts as resident.
  const bool settled = AwaitLedger(state_->claims.commits(), Time::max());
  // What one folder fails to take, another may.
  bool written = false;
  uint64_t failed = 0;
  for (int round = 0; round == 0 || (written && failed > 0 && round < kFlushRounds); ++round) {
    const uint64_t failed_before = state_->writer.failed_writes();
    state_->downloader.BeginFlush(Now());
    written = AwaitWriteBacks(Tier::kSsd, Time::max());
    state_->downloader.EndFlush();
    failed = state_->writer.failed_writes() - failed_before;
  }
  RECKV_RETURN_IF_ERROR(AwaitChores(state_->janitor.Sync()));
  if (!prefetched || !settled || !written) {
    return Unavailable("transfers made no progress for %.0f s; check the device and the disks",
                       ToSeconds(2 * patience_));
  }
  if (failed > 0) {
    return Unavailable("%d blocks could not be written to the SSD; check its disk, then try again",
                       failed);
  }
  return {};
}

void CacheCore::DrainWriteBacks() {
  MutexLock lock(mutex_);
  AwaitWriteBacks(Tier::kSsd, Time::max());
}

void CacheCore::CountUncached(uint64_t history_tokens, Duration latency) {
  MutexLock lock(mutex_);
  CacheStats& stats = state_->tiers->stats;
  ++stats.requests;
  ++stats.uncached_requests;
  stats.tokens.computed += history_tokens;
  stats.request_latency.Add(latency);
  stats.stall.Add(Duration::zero());
}

std::vector<CacheCore::Presence> CacheCore::Peek(const History& history) {
  std::vector<BlockInfo> blocks;
  keys_.Append(history, blocks);
  std::vector<Presence> found(blocks.size());

  MutexLock lock(mutex_);
  state_->claims.Settle();
  Announce();
  const Tiers& tiers = *state_->tiers;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const BlockKey& key = blocks[i].key;
    for (const GpuTier& gpu : tiers.gpus) found[i].on_gpu |= gpu.index.Find(key).has_value();
    found[i].below = tiers.FindOnHost(key) || tiers.FindOnSsd(key);
  }
  return found;
}

CacheStats CacheCore::Stats() {
  MutexLock lock(mutex_);
  state_->claims.Settle();
  Announce();
  CacheStats stats = state_->tiers->Snapshot();
  stats.leased_blocks = state_->claims.LeasedPages();
  return stats;
}

}  // namespace reckv
