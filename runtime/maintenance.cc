#include "runtime/maintenance.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "storage/ssd/folder_tree.h"
#include "storage/ssd/ssd_files.h"

namespace reckv {
namespace {

// Enough for a folder that fails every write to go out of service.
constexpr int kFlushRounds = 4;

// Twice the transfers' own, so that they give up on a hung disk before their caller gives up on
// them.
Duration StallTimeout(const Context& context) { return 2 * BackgroundTimeout(context.options); }

// Waits for the jobs that have begun so far.
bool AwaitJobs(CacheState& cache, const PendingJobs& jobs, Time deadline = Time::max()) {
  Context& context = cache.context;
  const uint64_t goal = jobs.next();
  if (jobs.frontier() < goal) context.lock.WakeControl();
  std::pair<uint64_t, Duration> seen;
  for (Timeout stuck(StallTimeout(context), context.Now()); jobs.frontier() < goal;) {
    const Time now = context.Now();
    stuck.Advance(now);
    // They may be in line behind any other transfer. But that says nothing of work on a device,
    // which nothing times out, nor of work that needs a host page when a hung disk holds them all.
    const bool in_line = &jobs != &cache.reservations.commits() &&
                         !cache.downloader.has_copies_in_flight() && !cache.reader.host_is_jammed();
    const std::pair progress(jobs.frontier(), in_line ? context.progressed_at : seen.second);
    if (std::exchange(seen, progress) != progress) stuck.Restart();
    if (stuck.expired() || now >= deadline) return false;
    context.lock.AwaitChange(std::min(stuck.NextLook(now), deadline));
  }
  return true;
}

// Asks every lower tier, whatever the ones before it answer, and gives the first failure.
template <typename Call>
Status OnEachLowerTier(CacheState& cache, const Call& call) {
  Status outcome;
  for (const std::unique_ptr<LowerTier>& tier : cache.tiers->lower) {
    if (Status status = call(*tier); outcome.ok()) outcome = std::move(status);
  }
  return outcome;
}

void DropFromGpus(CacheState& cache, const Owners& owners, ErasedBlocks* erased = nullptr) {
  for (GpuTier& gpu : cache.tiers->gpus) {
    cache.context.Drop(gpu.index, owners, erased);
    if (gpu.inputs) cache.context.Drop(*gpu.inputs, owners);
  }
}

// Erases in the folders that the options name but the cache has not opened. It needs no lock.
Status EraseInIdleFolders(std::span<const std::filesystem::path> roots, bool roots_are_open,
                          const Owners& owners, ErasedBlocks& erased) {
  const auto doomed = [&](const BlockInfo& block) {
    if (owners.Contains(block.owner)) erased.Note(block);
    return owners.Contains(block.owner);
  };
  Status outcome;
  for (const std::filesystem::path& root : roots) {
    const Result<std::vector<std::filesystem::path>> folders = CacheFoldersIn(root);
    if (!folders.ok()) outcome = folders.status();
    for (size_t i = 0; folders.ok() && i < folders->size(); ++i) {
      if (roots_are_open && (*folders)[i] == root) continue;
      if (Status status = SsdFiles::Erase((*folders)[i], doomed); !status.ok()) outcome = status;
    }
  }
  if (outcome.ok()) return outcome;
  return Unavailable("the user's blocks may remain on disk: %s", outcome.message());
}

}  // namespace

bool AwaitCommits(CacheState& cache) {
  cache.reservations.Settle();
  return AwaitJobs(cache, cache.reservations.commits());
}

bool AwaitWriteBacks(CacheState& cache, bool below_host, Time deadline) {
  cache.reservations.Settle();
  for (size_t gpu = 0; gpu < cache.tiers->gpus.size(); ++gpu) {
    if (!AwaitJobs(cache, cache.downloader.pending(gpu), deadline)) return false;
  }
  for (size_t tier = 0; below_host && tier < cache.tiers->lower.size(); ++tier) {
    if (!AwaitJobs(cache, cache.writer.pending(tier), deadline)) return false;
  }
  return true;
}

Status FlushCache(CacheState& cache) {
  const bool prefetched =
      AwaitJobs(cache, cache.inquirer.inquiries()) && AwaitJobs(cache, cache.reader.prefetches());
  // The caller may not have waited for its stream, and what it committed counts as resident.
  const bool settled = AwaitCommits(cache);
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
  RECKV_RETURN_IF_ERROR(OnEachLowerTier(cache, [](LowerTier& tier) { return tier.Sync(); }));
  if (!prefetched || !settled || !written) {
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
    return OnEachLowerTier(cache, [&](LowerTier& lower) { return lower.Evict(owners); });
  }
  if (tier == Tier::kCpu) cache.context.Drop(cache.tiers->host.index, owners);
  if (tier == Tier::kGpu) DropFromGpus(cache, owners);
  return {};
}

// While it runs, no block of these users is published anywhere, so a tier stays clean once
// searched.
Status ForgetBlocks(CacheState& cache, std::span<const UserId> users, ErasedBlocks& erased) {
  if (users.empty()) return {};
  Context& context = cache.context;
  Owners collected;
  const auto collect = [&] { collected = Owners(users); };
  context.lock.IsLong(users.size()) ? context.lock.WhileUnlocked(collect) : collect();
  const Owners& owners = context.forgotten.Begin(std::move(collected));
  const absl::Cleanup end = [&] { context.forgotten.End(context.Now()); };

  DropFromGpus(cache, owners, &erased);
  context.Drop(cache.tiers->host.index, owners, &erased);
  cache.reader.CancelPrefetches(owners);
  bool disk_failed = false;
  Status outcome = OnEachLowerTier(cache, [&](LowerTier& tier) {
    Status status = tier.Erase(owners, erased);
    disk_failed |= !status.ok() && tier.traits().source == Source::kSsd;
    return status;
  });
  uint64_t count = 0;
  context.lock.WhileUnlocked([&] {
    // The calls on idle folders have no timeout, and a disk that has failed may hang.
    if (!disk_failed) {
      Status idle =
          EraseInIdleFolders(cache.tiers->named_folders,
                             /*roots_are_open=*/context.options.ssd_cache_gb > 0, owners, erased);
      if (outcome.ok()) outcome = std::move(idle);
    }
    count = erased.CountNew();
  });
  context.stats.erased_blocks += count;
  outcome.ok() ? context.stats.forgotten_users += owners.size() : ++context.stats.failed_erasures;
  return outcome;
}

}  // namespace reckv
