// Asks the remote tier which blocks it has, and fetches them. The whole store is one lane. Without
// a remote tier it has none, and does nothing.
#pragma once

#include <memory>
#include <set>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "runtime/fetcher.h"

namespace reckv {

// One round trip to each node concerned. The answers go into the tier's index.
struct Inquiry {
  absl::flat_hash_set<BlockKey, BlockKeyHash> unanswered;
};

class RemoteReader final : public Fetcher {
 public:
  explicit RemoteReader(Tiers& tiers);

  // Nodes that are out of service are not asked, and count as having nothing.
  std::shared_ptr<const Inquiry> Ask(std::span<const BlockInfo> blocks);
  // Also fetches what is found, behind the steps' loads.
  void AskAndPrefetch(std::span<const BlockInfo> blocks);
  // Open until all their answers are in.
  const Ledger& inquiries() const { return inquiries_; }
  // By the last inquiries and the open ones. Now and then true regardless, to measure again.
  bool MayAnswerWithin(Duration time, Time now) const;

  // These take the nodes that have kept a step waiting out of service, to spare the next one.
  void Blame(const Inquiry& inquiry);
  void GiveUpIfHung(Fetch& fetch) override;

  void Probe(Time now);
  LinkCost Cost(Time now) const;

  // The store rings the doorbell, also when a node does not answer.
  Duration Rest(Time /*now*/) const override { return kIdle; }

 private:
  std::shared_ptr<const Inquiry> Inquire(std::span<const BlockInfo> blocks, bool prefetch);
  void Read(const Fetch& fetch, uint64_t begin, uint64_t end, ReadDone done) override;
  void NoteDamage(const Fetch& fetch) override;

  Ledger inquiries_;
  std::multiset<Time> asked_at_;  // Of the open inquiries.
  Duration round_trip_{};
  Time answered_at_;
};

}  // namespace reckv
