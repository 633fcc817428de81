#pragma once

#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "base/time.h"
#include "runtime/index/standing.h"
#include "storage/block_image.h"

namespace reckv {

enum class HistoryStart : uint8_t { kSameOrUnknown, kChangedByCaller, kMovedByCap };

// The last request of each recent user. It keeps one user in each place, and so may lose a request,
// but never invents one.
class RecentRequests {
 public:
  // Notes a request by its first block, and compares that with the start of the user's last history
  // under the same version. A cap only ever drops more of a history that grows.
  HistoryStart NoteStart(const BlockInfo& first, uint32_t dropped_events, VersionTag version,
                         Time now) {
    const Entry last = std::exchange(entries_[PlaceOf(first.owner)],
                                     {first.owner, first.key.low, now, version, dropped_events});
    if (!last.IsOf(first.owner) || last.version != version || last.key == first.key.low)
      return HistoryStart::kSameOrUnknown;
    return dropped_events > last.dropped_events ? HistoryStart::kMovedByCap
                                                : HistoryStart::kChangedByCaller;
  }

  // Whether `user` has just been served by another version than this one.
  bool IsActiveElsewhere(int64_t user, VersionTag version, Time now) const {
    const Entry& last = entries_[PlaceOf(user)];
    return last.IsOf(user) && last.version != version && now - last.at < std::chrono::minutes(1);
  }

 private:
  struct Entry {
    bool IsOf(int64_t wanted) const { return key != 0 && user == wanted; }

    int64_t user = 0;
    uint64_t key = 0;
    Time at;
    VersionTag version = 0;
    uint32_t dropped_events = 0;
  };

  size_t PlaceOf(int64_t user) const { return absl::Hash<int64_t>()(user) % entries_.size(); }

  std::vector<Entry> entries_ = std::vector<Entry>(size_t{1} << 16);
};

}  // namespace reckv
