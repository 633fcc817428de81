#include "runtime/remote_tier.h"

#include <algorithm>
#include <utility>

namespace reckv {
namespace {

// After this long, a block in use here is checked for in the store, and written again if it is
// gone.
constexpr Duration kLongestTrust = std::chrono::minutes(5);

}  // namespace

RemoteTier::RemoteTier(std::unique_ptr<RemoteStore> store, Duration expiry,
                       const ImageLayout& image, uint32_t entries, Scheduler& clock,
                       CacheStats& stats)
    : image_(image),
      trust_(expiry > Duration::zero() ? std::min(expiry / 2, kLongestTrust) : kLongestTrust),
      clock_(clock),
      stats_(stats),
      index_(entries, EvictionPolicy(Eviction::kLru, 1)),
      heard_at_(entries),
      store_(std::move(store)) {}

void RemoteTier::Add(RemoteRequest request, Callback done) {
  request.tag = ++last_tag_;
  pending_[request.tag] = std::move(done);
  unsubmitted_.push_back(request);
}

void RemoteTier::Look(const BlockKey& key, RemoteRequest::Queue queue, Callback done) {
  const auto header = std::make_shared<std::vector<std::byte>>(image_.header_bytes());
  auto read = [this, key, header, erasures = erasures_,
               done = std::move(done)](RemoteOutcome outcome) {
    if (outcome == RemoteOutcome::kDone) {
      const std::optional<BlockInfo> info = image_.ReadHeader(header->data());
      if (!info || info->key != key) {
        outcome = RemoteOutcome::kDamaged;
      } else if (erasures == erasures_) {
        List(*info);
      }
    }
    if (outcome == RemoteOutcome::kDamaged) ++stats_.corrupt_blocks;
    if (outcome != RemoteOutcome::kDone) Unlist(key);
    done(outcome);
  };
  Add({.queue = queue, .key = key, .bytes = *header}, std::move(read));
}

void RemoteTier::Submit() {
  if (unsubmitted_.empty()) return;
  store_->Submit(unsubmitted_);
  unsubmitted_.clear();
}

bool RemoteTier::Poll() {
  completions_.clear();
  store_->Reap(completions_);
  for (const auto [tag, outcome] : completions_) {
    if (outcome == RemoteOutcome::kRefused || outcome == RemoteOutcome::kUnreachable) {
      ++stats_.remote_errors;
    }
    pending_.extract(tag).mapped()(outcome);
  }
  if (const uint64_t outages = store_->outages(); std::exchange(outages_, outages) != outages) {
    last_outage_ = clock_.Now();
  }
  return !completions_.empty();
}

void RemoteTier::List(const BlockInfo& info) {
  std::optional<SlotId> slot = index_.Find(info.key);
  if (slot && index_.info(*slot) == info) {
    index_.Touch(*slot);
  } else {
    Unlist(info.key);  // Someone else has written it since.
    if (info.owner == hidden_) return;
    const Lease entry = index_.Allocate();
    if (!entry) return;
    index_.Publish(entry, info, /*reused=*/false);
    slot = entry.slot();
  }
  heard_at_[Index(*slot)] = clock_.Now();
}

void RemoteTier::Unlist(const BlockKey& key) {
  if (const std::optional<SlotId> slot = index_.Find(key)) index_.Drop(*slot);
}

bool RemoteTier::HeldLately(const BlockKey& key, Time now) const {
  const std::optional<SlotId> slot = index_.Find(key);
  return slot && store_->outages() == outages_ &&
         heard_at_[Index(*slot)] > std::max(now - trust_, last_outage_);
}

void RemoteTier::Hide(UserId user) {
  hidden_ = user;
  index_.DropAll(user);
}

void RemoteTier::Unhide() {
  hidden_.reset();
  ++erasures_;
}

Status RemoteTier::Erase(UserId user) const {
  return store_->EraseIf(image_.header_bytes(), std::bind_front(ImageLayout::MayBelongTo, user));
}

}  // namespace reckv
