#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/block_keys.h"
#include "runtime/tier_index.h"
#include "runtime/uploader.h"

namespace reckv {

// A batch's blocks and pages, from Begin until the device has finished with them.
struct Claim {
  struct Line {  // One history.
    UserId user;
    int32_t tokens;
    // Its whole pages are blocks[first_block .. first_block + blocks), unless it is under the
    // floor.
    int32_t first_block;
    int32_t blocks;
    int32_t first_page;
    int32_t pages;
    bool under_floor = false;
    bool match_under_floor = false;
    bool returning = false;  // It hit blocks that its own user wrote.
    bool forgotten = false;
  };
  struct Page {
    Lease lease;
    Source source = Source::kCompute;
    UploadPtr upload;
  };

  // Hashes the batch; touches no cache.
  static Claim Describe(std::span<const History> batch, const BlockKeys& keys,
                        const Options& options);
  Plan ToPlan(int page_size) const;

  std::vector<Line> lines;
  std::vector<BlockInfo> blocks;
  std::vector<Page> pages;
  size_t gpu = 0;
  bool asked_remote = false;  // The remote tier has just said which of the missing blocks it has.
  double planned_stall_seconds = 0;

  // Set when the step ends.
  std::optional<uint64_t> commit;  // Its number in the ledger, if it was committed.
  std::vector<FencePtr> fences;
};

}  // namespace reckv
