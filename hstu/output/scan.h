// Answers `retrieve`: reads the catalogue once for several users, and keeps the best for each.
#pragma once

#include <span>
#include <vector>

#include "hstu/input/prepared_request.h"
#include "hstu/output/catalogue.h"
#include "hstu/output/pacer.h"
#include "hstu/output/shortlist.h"

namespace reckv {

// What the pool's threads did in a scan, and how long that took.
struct ScanWork {
  size_t items = 0;
  size_t users = 0;
  size_t softmax_users = 0;
  size_t singled_out = 0;  // These scores went to a shortlist, or were of a history's items.
  double seconds = 0;
};

struct Scanned {
  std::vector<std::vector<RankedItem>> ranked;  // It has one for each request.
  ScanWork work;
};

// Gives how many of `requests`, from the first on, should share a scan.
size_t ScanGroupSize(const Catalogue& catalogue, std::span<const PreparedRequest* const> requests);

// The requests have their users' states in `outputs`. It ranks so many `items` from `first_row` on,
// which is a multiple of Shortlist::kPieceItems. No result depends on the other requests, or on the
// number of threads.
Result<Scanned> Scan(const Catalogue& catalogue, std::span<const PreparedRequest* const> requests,
                     size_t first_row, size_t items, Pacer& pacer);

// The most memory that a request adds to a scan, with its result. The scan's own workspace is
// under 1 MiB, and 144 KiB for each thread.
uint64_t ScanPeakBytes(const RankingShape& shape);

}  // namespace reckv
