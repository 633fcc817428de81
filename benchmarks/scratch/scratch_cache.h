#pragma once

#include <vector>

#include "cli/cleanup.h"
#include "cli/temporary_folder.h"
#include "reckv/kv_cache.h"

namespace reckv::bench {

class ScratchStore;

// A cache that is safe to open with a service's options. Its SSD tier is in temporary folders, and
// its remote tier in a new namespace, which is all that its Forget reaches. Both are erased when it
// goes, or when a signal ends the program.
class ScratchCache {
 public:
  static Result<ScratchCache> Open(Options options, const KvLayout& layout);

  KvCache& cache() { return cache_; }
  // As given to Open, but with the temporary folders named.
  const Options& options() const { return options_; }

  // Erases the remote tier's blocks for good. The destructor would only log a failure to do so.
  Status Close();

 private:
  ScratchCache(Options options, std::vector<cli::TemporaryFolder> folders, KvCache cache,
               ScratchStore* store);

  Options options_;
  std::vector<cli::TemporaryFolder> folders_;  // Outlive the cache.
  KvCache cache_;
  ScratchStore* store_;  // The cache owns it. Null without a remote tier.
  cli::Cleanup close_store_;
};

}  // namespace reckv::bench
