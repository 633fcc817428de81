#include "runtime/transfer/remote_lookup.h"

#include <algorithm>

namespace reckv {
namespace {

constexpr size_t kKeysAtOnce = 128;

}  // namespace

std::shared_ptr<RemoteQuery> RemoteLookup::Ask(std::span<const BlockInfo> blocks,
                                               const std::function<void(Location)>& on_found) {
  auto query = std::make_shared<RemoteQuery>();
  query->unanswered.resize(tiers_.lower.size());
  const auto close_one = [this, query, serial = queries_.Open(),
                          asked_at = asked_at_.insert(context_.Now())](bool measured) {
    if (--query->open_questions > 0) return;
    if (measured) {
      const Time now = context_.Now();
      const double took = ToSeconds(now - *asked_at);
      round_trip_seconds_.Add(took, /*weight=*/0.25, now);
      round_trip_seconds_.AtMost(took, now);
    }
    asked_at_.erase(asked_at);
    queries_.Close(serial);
    query->answered.notify_one();
  };

  for (size_t rank = 0; rank < tiers_.lower.size(); ++rank) {
    LowerTier& tier = *tiers_.lower[rank];
    if (!tier.traits().shared) continue;
    const LowerTier::AskDone answered = [=, &tier](const BlockKey& name,
                                                   const BlockKey& key) RECKV_NEEDS_LOCK {
      if (const std::optional<Location> found = on_found ? tier.Find(key) : std::nullopt)
        on_found(*found);
      query->unanswered[rank].erase(name);
      close_one(/*measured=*/true);
    };
    for (size_t first = 0; first < blocks.size(); first += kKeysAtOnce) {
      if (first > 0) context_.lock.Yield();
      const std::vector<BlockKey> asked =
          tier.Ask(blocks.subspan(first, std::min(kKeysAtOnce, blocks.size() - first)), answered);
      query->unanswered[rank].insert(asked.begin(), asked.end());
      query->open_questions += asked.size();
    }
  }
  close_one(/*measured=*/false);
  return query;
}

void RemoteLookup::ReportTimeout(const RemoteQuery& query) {
  for (size_t rank = 0; rank < tiers_.lower.size(); ++rank) {
    for (const BlockKey& name : query.unanswered[rank]) tiers_.lower[rank]->ReportTimeout(name);
  }
}

bool RemoteLookup::MayAnswerWithin(Duration time, Time now) const {
  const Duration round_trip = FromSeconds(round_trip_seconds_.value());
  if (asked_at_.empty()) return round_trip <= time || round_trip_seconds_.IsStale(now);
  return std::max(round_trip, now - *asked_at_.begin()) <= time;
}

}  // namespace reckv
