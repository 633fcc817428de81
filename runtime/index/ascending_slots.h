#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/index/tier_index.h"

namespace reckv {

// Allocates the slots for a history's blocks, and hands them out in ascending order. Victims are
// mostly an older history's neighbouring slots, but a pool gives those up from the last. Only
// blocks that ascend in both tiers can move between them in one strided copy.
class AscendingSlots {
 public:
  // It allocates at most `expected` slots before they are asked for. The other two arguments
  // are those of TierIndex::Allocate.
  AscendingSlots(TierIndex& tier, size_t expected, std::optional<size_t> zone = std::nullopt,
                 bool spare = false)
      : tier_(tier), expected_(expected), zone_(zone), spare_(spare) {}

  // Empty if every slot is leased.
  Lease Take() {
    if (ready_.empty()) Refill();
    if (ready_.empty()) return {};
    Lease lowest = std::move(ready_.back());
    ready_.pop_back();
    return lowest;
  }

 private:
  void Refill() {
    constexpr size_t kMostAtOnce = 256;  // The cache's lock is held throughout.
    const size_t count =
        std::min<size_t>(std::clamp<size_t>(expected_, 1, kMostAtOnce), tier_.available());
    expected_ -= std::min(expected_, count);
    ready_.reserve(count);
    while (ready_.size() < count) ready_.push_back(tier_.Allocate(zone_, spare_));
    if (!std::ranges::is_sorted(ready_, std::greater(), &Lease::slot))
      std::ranges::sort(ready_, std::greater(), &Lease::slot);
  }

  TierIndex& tier_;
  size_t expected_;
  const std::optional<size_t> zone_;
  const bool spare_;
  std::vector<Lease> ready_;
};

}  // namespace reckv
