// Asks the shared tiers which blocks they have. The answers go into those tiers' indexes.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "runtime/pending_operations.h"
#include "runtime/plan/estimate.h"
#include "runtime/tiers/tiers.h"

namespace reckv {

// One round trip to each server concerned.
struct RemoteQuery {
  // The names that each tier has yet to answer for.
  std::vector<absl::flat_hash_set<BlockKey, BlockKeyHash>> unanswered;
  size_t open_questions = 1;  // The count is one higher until every question has been sent.
  Signal answered;

  bool done() const { return open_questions == 0; }
};

class RemoteLookup {
 public:
  RemoteLookup(Context& context, Tiers& tiers) : context_(context), tiers_(tiers) {}

  // Whether so many queries are open that one which nobody waits for should be dropped.
  bool IsBusy() const RECKV_NEEDS_LOCK { return queries_.size() >= 1024; }
  // As the answers come, it calls `on_found` under the lock, perhaps twice for one block.
  std::shared_ptr<RemoteQuery> Ask(std::span<const BlockInfo> blocks,
                                   const std::function<void(Location)>& on_found = {})
      RECKV_MAY_YIELD;
  // Tells the tiers which of their answers a step has given up waiting for.
  void ReportTimeout(const RemoteQuery& query) RECKV_NEEDS_LOCK;

  const PendingOperations& queries() const RECKV_NEEDS_LOCK { return queries_; }
  // Predicts from the last queries and the open ones. Now and then it says yes, to measure again.
  bool MayAnswerWithin(Duration time, Time now) const RECKV_NEEDS_LOCK;

 private:
  Context& context_;
  Tiers& tiers_;
  PendingOperations queries_;
  std::multiset<Time> asked_at_;  // When each open query was asked.
  Estimate round_trip_seconds_{/*guess=*/20e-6};
};

}  // namespace reckv
