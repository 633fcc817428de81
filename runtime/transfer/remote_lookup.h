// Asks the shared tiers which blocks they have. The answers go into those tiers' indexes.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "runtime/plan/estimate.h"
#include "runtime/transfer/reader.h"

namespace reckv {

// One round trip to each server concerned.
struct Inquiry {
  std::vector<absl::flat_hash_set<BlockKey, BlockKeyHash>> unanswered;  // Names, by tier.
  size_t open_questions = 1;  // One more while they are still being asked.
  Signal answered;

  bool done() const { return open_questions == 0; }
};

class Inquirer {
 public:
  Inquirer(Context& context, Tiers& tiers, Reader& reader)
      : context_(context), tiers_(tiers), reader_(reader) {}

  std::shared_ptr<Inquiry> Ask(std::span<const BlockInfo> blocks) {
    return Inquire(blocks, /*prefetch=*/false);
  }
  // Also fetches what is found, behind the steps' loads.
  void AskAndPrefetch(std::span<const BlockInfo> blocks);
  // A step has given up on the inquiry.
  void ReportTimeout(const Inquiry& inquiry);

  const PendingJobs& inquiries() const { return inquiries_; }
  // By the last inquiries and the open ones. Now and then true regardless, to measure again.
  bool MayAnswerWithin(Duration time, Time now) const;

 private:
  std::shared_ptr<Inquiry> Inquire(std::span<const BlockInfo> blocks, bool prefetch);

  Context& context_;
  Tiers& tiers_;
  Reader& reader_;
  PendingJobs inquiries_;
  std::multiset<Time> asked_at_;  // Of the open inquiries.
  Estimate round_trip_seconds_{/*guess=*/20e-6};
};

}  // namespace reckv
