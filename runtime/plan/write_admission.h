#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "reckv/options.h"
#include "reckv/types.h"
#include "runtime/plan/token_bucket.h"

namespace reckv {

// Decides which blocks the SSD tier takes, so that the flash lasts. Without a budget, all of them.
class WriteAdmission {
 public:
  WriteAdmission(const Options& options, uint64_t block_bytes);

  void NoteVisit(UserId user);
  bool WouldAdmit(UserId owner, Time now, bool spare = false) const;
  // Charges the budget for one block, if it is admitted.
  bool Admit(UserId owner, Time now, bool spare = false);

 private:
  bool HasReturned(UserId user) const;

  double block_bytes_;
  std::optional<TokenBucket> budget_;
  // Recent visitors by hash: a fingerprint, and in the lowest bit whether they came again. A
  // collision only makes a returning user look new.
  std::vector<uint32_t> visitors_;
};

}  // namespace reckv
