#include "runtime/maintenance.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "storage/ssd/folder_tree.h"
#include "storage/ssd/ssd_files.h"

namespace reckv {
namespace {

// These rounds are enough for a folder that fails every write to go out of service.
constexpr int kFlushRounds = 4;

// This is twice the transfers' own timeout, so that they give up on a hung disk before their
// caller gives up on them.
Duration StallTimeout(const Context& context) { return 2 * BackgroundTimeout(context.options); }

// Waits for the operations that have begun so far.
bool AwaitPending(CacheState& cache, const PendingOperations& operations,
                  Time deadline = Time::max()) RECKV_MAY_YIELD {
  Context& context = cache.context;
  const uint64_t goal = operations.next();
  if (operations.frontier() < goal) context.lock.WakeControl();
  std::pair<uint64_t, Duration> seen;
  for (Timeout stuck(StallTimeout(context), context.Now()); operations.frontier() < goal;) {
    const Time now = context.Now();
    stuck.Advance(now);
    // They may be in line behind any other transfer. But that says nothing of work on a device,
    // which nothing times out, nor of work that needs a host page when a hung disk holds them all.
    const bool in_line = &operations != &cache.reservations.commits() &&
                         !cache.downloader.has_copies_in_flight() && !cache.reader.host_is_stuck();
    const std::pair progress(operations.frontier(), in_line ? context.progressed_at : seen.second);
    if (std::exchange(seen, progress) != progress) stuck.Restart();
    if (stuck.expired() || now >= deadline) return false;
    context.lock.AwaitChange(std::min(stuck.NextCheck(now), deadline));
  }
  return true;
}

// The spare blocks join the queue first, since a busy one would never get to them.
bool AwaitQueue(CacheState& cache, WriteQueue& queue, Time deadline) RECKV_MAY_YIELD {
  for (size_t left = queue.deferred(); left > 0 && queue.AdmitDeferred(); --left)
    cache.context.lock.Checkpoint();
  return AwaitPending(cache, queue.pending(), deadline);
}

// Asks every lower tier, whatever the ones before it answer, and gives the first failure.
template <typename Call>
Status OnEachLowerTier(CacheState& cache, const Call& call) RECKV_MAY_YIELD {
  Status outcome;
  for (const std::unique_ptr<LowerTier>& tier : cache.tiers->lower) {
    if (Status status = call(*tier); outcome.ok()) outcome = std::move(status);
  }
  return outcome;
}

void DropFromGpus(CacheState& cache, const Owners& owners,
                  ErasedBlocks* erased = nullptr) RECKV_MAY_YIELD {
  for (GpuTier& gpu : cache.tiers->gpus) {
    cache.context.Drop(gpu.index, owners, erased);
    if (gpu.inputs) cache.context.Drop(*gpu.inputs, owners);
  }
}

// Erases in the folders that the options name but the cache has not opened. It needs no lock.
Status EraseInIdleFolders(std::span<const std::filesystem::path> roots, bool roots_are_open,
                          const Owners& owners, ErasedBlocks& erased) {
  const auto matches = [&](const BlockInfo& block) {
    if (owners.Contains(block.owner)) erased.Note(block);
    return owners.Contains(block.owner);
  };
  Status outcome;
  for (const std::filesystem::path& root : roots) {
    const Result<std::vector<std::filesystem::path>> folders = CacheFoldersIn(root);
    if (!folders.ok()) outcome = folders.status();
    for (size_t i = 0; folders.ok() && i < folders->size(); ++i) {
      if (roots_are_open && (*folders)[i] == root) continue;
      if (Status status = SsdFiles::Erase((*folders)[i], matches); !status.ok()) outcome = status;
    }
  }
  if (outcome.ok()) return outcome;
  return Unavailable("the user's blocks may remain on disk: %s", outcome.message());
}

// The caller ends what this begins in Context::forgotten. Until then no block of these users is
// published anywhere, so a tier stays clean once searched.
const Owners& BeginForgetting(Context& context, std::span<const UserId> users) RECKV_MAY_YIELD {
  Owners collected;
  const auto collect = [&] { collected = Owners(users); };
  context.lock.IsLong(users.size()) ? context.lock.WhileUnlocked(collect) : collect();
  return context.forgotten.Begin(std::move(collected));
}

void DropFromMachine(CacheState& cache, const Owners& owners,
                     ErasedBlocks& erased) RECKV_MAY_YIELD {
  DropFromGpus(cache, owners, &erased);
  cache.context.Drop(cache.tiers->host.index, owners, &erased);
  for (const std::unique_ptr<LowerTier>& tier : cache.tiers->lower) {
    if (tier->traits().shared) continue;
    for (Link& link : tier->links()) cache.context.Drop(link.index, owners, &erased);
  }
  cache.reader.CancelPrefetches(owners);
}

void CountErased(Context& context, ErasedBlocks& erased) RECKV_MAY_YIELD {
  uint64_t count = 0;
  context.lock.WhileUnlocked([&] { count = erased.CountNew(); });
  context.stats.erased_blocks += count;
}

Status EraseBelowHost(CacheState& cache, const Owners& owners, bool with_shared,
                      ErasedBlocks& erased) RECKV_MAY_YIELD {
  Context& context = cache.context;
  bool disk_failed = false;
  Status outcome = OnEachLowerTier(cache, [&](LowerTier& tier) RECKV_MAY_YIELD {
    if (tier.traits().shared && !with_shared) return Status();
    Status status = tier.Erase(owners, erased);
    disk_failed |= !status.ok() && tier.traits().source == Source::kSsd;
    return status;
  });
  // The calls on idle folders have no timeout, and a disk that has failed may hang.
  if (!disk_failed) {
    context.lock.WhileUnlocked([&] {
      Status idle =
          EraseInIdleFolders(cache.tiers->named_folders,
                             /*roots_are_open=*/context.options.ssd_cache_gb > 0, owners, erased);
      if (outcome.ok()) outcome = std::move(idle);
    });
  }
  outcome.ok() ? context.stats.forgotten_users += owners.size() : ++context.stats.failed_erasures;
  return outcome;
}

}  // namespace

bool AwaitCommits(CacheState& cache) {
  cache.reservations.ReapCompleted();
  return AwaitPending(cache, cache.reservations.commits());
}

bool AwaitWriteBacks(CacheState& cache, bool below_host, Time deadline) {
  cache.reservations.ReapCompleted();
  for (size_t gpu = 0; gpu < cache.tiers->gpus.size(); ++gpu) {
    if (!AwaitQueue(cache, cache.downloader.queue(gpu), deadline)) return false;
  }
  for (size_t tier = 0; below_host && tier < cache.tiers->lower.size(); ++tier) {
    if (!AwaitQueue(cache, cache.writer.queue(tier), deadline)) return false;
  }
  return true;
}

Status FlushCache(CacheState& cache) {
  const bool prefetched = AwaitPending(cache, cache.remote_lookup.queries()) &&
                          AwaitPending(cache, cache.reader.prefetches());
  // The caller may not have waited for its stream, and what it committed counts as resident.
  const bool published = AwaitCommits(cache);
  // What one folder fails to take, another may.
  bool written = false;
  uint64_t failed = 0;
  for (int round = 0; round == 0 || (written && failed > 0 && round < kFlushRounds); ++round) {
    const uint64_t failed_before = cache.writer.failed_writes();
    cache.writer.BeginFlush();
    cache.downloader.OfferAll(cache.context.Now());
    written = AwaitWriteBacks(cache, /*below_host=*/true);
    cache.writer.EndFlush();
    failed = cache.writer.failed_writes() - failed_before;
  }
  RECKV_RETURN_IF_ERROR(
      OnEachLowerTier(cache, [](LowerTier& tier) RECKV_MAY_YIELD { return tier.Sync(); }));
  if (!prefetched || !published || !written) {
    return Unavailable("transfers made no progress for %.0f s; check the device and the disks",
                       ToSeconds(StallTimeout(cache.context)));
  }
  if (failed > 0) {
    return Unavailable("%d blocks could not be written to the SSD; check its disk, then try again",
                       failed);
  }
  return {};
}

Status EvictBlocks(CacheState& cache, Tier tier, std::optional<UserId> user) {
  const Owners owners = user ? Owners({&*user, 1}) : Owners();
  if (tier == Tier::kSsd) {
    return OnEachLowerTier(cache,
                           [&](LowerTier& lower) RECKV_MAY_YIELD { return lower.Evict(owners); });
  }
  if (tier == Tier::kCpu) cache.context.Drop(cache.tiers->host.index, owners);
  if (tier == Tier::kGpu) DropFromGpus(cache, owners);
  return {};
}

Status ForgetBlocks(CacheState& cache, std::span<const UserId> users, ErasedBlocks& erased) {
  if (users.empty()) return {};
  Context& context = cache.context;
  const Owners& owners = BeginForgetting(context, users);
  const absl::Cleanup end = [&]()
                                RECKV_NEEDS_LOCK { context.forgotten.End(owners, context.Now()); };
  DropFromMachine(cache, owners, erased);
  Status outcome = EraseBelowHost(cache, owners, /*with_shared=*/true, erased);
  CountErased(context, erased);
  return outcome;
}

// An exception fails the cache for good, so nothing needs to end the Forget then.
void DropBlocks(CacheState& cache, std::span<const UserId> users) {
  Context& context = cache.context;
  const Owners& owners = BeginForgetting(context, users);
  ErasedBlocks erased;
  DropFromMachine(cache, owners, erased);
  context.forgotten.End(owners, context.Now());
  CountErased(context, erased);
}

Status ScrubBlocks(CacheState& cache, const Owners& owners) {
  ErasedBlocks counted_when_dropped;
  return EraseBelowHost(cache, owners, /*with_shared=*/false, counted_when_dropped);
}

}  // namespace reckv
