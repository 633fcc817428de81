#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "storage/ssd/ssd_format.h"

namespace reckv {

// Some slots of a tier, at a bit each, which are taken from the highest down.
class SlotSet {
 public:
  bool empty() const { return words_.empty(); }

  void Add(SlotId slot) {
    if (Index(slot) / 64 >= words_.size()) words_.resize(Index(slot) / 64 + 1);
    words_[Index(slot) / 64] |= uint64_t{1} << Index(slot) % 64;
  }
  // The set must not be empty.
  SlotId Take() {
    const int bit = 63 - std::countl_zero(words_.back());
    const SlotId highest{static_cast<uint32_t>((words_.size() - 1) * 64 + bit)};
    words_.back() ^= uint64_t{1} << bit;
    while (!words_.empty() && words_.back() == 0) words_.pop_back();
    return highest;
  }

 private:
  std::vector<uint64_t> words_;  // The last word is never 0.
};

}  // namespace reckv
