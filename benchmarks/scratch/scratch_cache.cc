#include "benchmarks/scratch/scratch_cache.h"

#include <random>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "benchmarks/scratch/scratch_store.h"
#include "benchmarks/scratch/temporary_ssd.h"
#include "runtime/cache_core.h"

namespace reckv::bench {

Result<ScratchCache> ScratchCache::Open(Options options, const KvLayout& layout) {
  // What a killed run leaves in the store expires after this long at most.
  constexpr int kLongestTtlSeconds = 24 * 60 * 60;
  std::vector<cli::TemporaryFolder> folders;
  if (options.ssd_cache_gb > 0) {
    RECKV_ASSIGN_OR_RETURN(folders, MakeTemporarySsd(options));
  }
  Options own = options;
  if (folders.empty()) own.ssd_cache_dir.clear();  // Forget would look there.
  std::random_device entropy;
  own.cache_namespace += absl::StrFormat("/benchmark-%08x%08x", entropy(), entropy());
  if (own.remote_ttl_s == 0 || own.remote_ttl_s > kLongestTtlSeconds) {
    own.remote_ttl_s = kLongestTtlSeconds;
  }
  RECKV_RETURN_IF_ERROR(own.Validate());

  RECKV_ASSIGN_OR_RETURN(Platform platform, Platform::For(own));
  ScratchStore* store = nullptr;
  platform.open_remote_store =
      [&](const RemoteSetup& setup) -> Result<std::unique_ptr<RemoteStore>> {
    RECKV_ASSIGN_OR_RETURN(std::unique_ptr<RemoteStore> shared, OpenRedisStore(setup));
    auto scratch = std::make_unique<ScratchStore>(std::move(shared), setup);
    store = scratch.get();
    return {std::move(scratch)};
  };
  RECKV_ASSIGN_OR_RETURN(KvCache cache, CacheCore::Open(own, layout, std::move(platform)));
  return ScratchCache(std::move(options), std::move(folders), std::move(cache), store);
}

ScratchCache::ScratchCache(Options options, std::vector<cli::TemporaryFolder> folders,
                           KvCache cache, ScratchStore* store)
    : options_(std::move(options)),
      folders_(std::move(folders)),
      cache_(std::move(cache)),
      store_(store),
      close_store_([store] {
        const Status closed = store != nullptr ? store->Close() : Status();
        if (!closed.ok()) LogWarning("%s", closed.message());
      }) {}

Status ScratchCache::Close() { return store_ != nullptr ? store_->Close() : Status(); }

}  // namespace reckv::bench
