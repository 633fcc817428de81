#pragma once

#include <cstdint>

#include "absl/container/btree_set.h"

namespace reckv {

// Numbers operations that end in any order, so that one can wait for those begun so far while more
// arrive.
class PendingOperations {
 public:
  uint64_t Open() {
    open_.insert(open_.end(), next_);
    return next_++;
  }
  void Close(uint64_t serial) { open_.erase(serial); }

  size_t size() const { return open_.size(); }
  // Every operation begun so far has a lower number than this.
  uint64_t next() const { return next_; }
  // Every operation with a lower number than this has ended.
  uint64_t frontier() const { return open_.empty() ? next_ : *open_.begin(); }

 private:
  absl::btree_set<uint64_t> open_;
  uint64_t next_ = 0;
};

}  // namespace reckv
