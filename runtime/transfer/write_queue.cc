#include "runtime/transfer/write_queue.h"

#include <algorithm>
#include <utility>

namespace reckv {

WriteQueue::WriteQueue(TierIndex& tier, uint64_t& skipped, uint32_t one_in)
    : tier_(tier),
      skipped_(skipped),
      lease_limit_(std::max(tier.capacity() / one_in, 1U)),
      offered_(tier.capacity()),
      deferred_keys_(tier.capacity()) {}

void WriteQueue::Offer(SlotId slot) {
  Enqueue(slot);
  LeaseHead(stalled_ ? 0 : lease_limit_);
}

void WriteQueue::Defer(SlotId slot) {
  if (std::exchange(deferred_keys_[Index(slot)], tier_.info(slot).key.low) == 0)
    deferred_.push_back(slot);
  AdmitWhileShort();
}

bool WriteQueue::AdmitDeferred() {
  if (deferred_.empty()) return false;
  const SlotId slot = deferred_.front();
  deferred_.pop_front();
  const uint64_t key = std::exchange(deferred_keys_[Index(slot)], 0);
  if (tier_.listed(slot) && tier_.info(slot).key.low == key) Enqueue(slot);
  return true;
}

// Leased spare blocks cannot make room for others, so they must be well under their share.
void WriteQueue::AdmitWhileShort() {
  constexpr size_t kMostSpare = 128;
  while (pending_.size() < std::clamp<size_t>(lease_limit_ / 4, 1, kMostSpare) && AdmitDeferred()) {
  }
}

void WriteQueue::Enqueue(SlotId slot) {
  const uint64_t key = tier_.info(slot).key.low;
  const uint64_t earlier = std::exchange(offered_[Index(slot)], key);
  if (earlier == 0) {
    unleased_.push_back({slot, pending_.Open()});
  } else if (earlier != key) {
    ++skipped_;  // The slot's earlier block was evicted, and this one inherits its turn.
  }
}

std::optional<WriteQueue::Entry> WriteQueue::Take() {
  LeaseHead(stalled_ ? 1 : lease_limit_);
  stalled_ &= !unleased_.empty();
  if (leased_.empty()) return std::nullopt;
  Entry entry = std::move(leased_.front());
  leased_.pop_front();
  return entry;
}

void WriteQueue::Stall() {
  stalled_ = true;
  for (; !leased_.empty(); leased_.pop_back()) {
    unleased_.push_front({leased_.back().source.slot(), leased_.back().serial});
  }
}

void WriteQueue::Done(Entry entry) {
  offered_[Index(entry.source.slot())] = 0;
  pending_.Close(entry.serial);
  AdmitWhileShort();
}

void WriteQueue::LeaseHead(size_t blocks) {
  while (!unleased_.empty() && leased_.size() < blocks &&
         pending_.size() - unleased_.size() < lease_limit_) {
    const auto [slot, serial] = unleased_.front();
    unleased_.pop_front();
    if (tier_.listed(slot) && tier_.info(slot).key.low == offered_[Index(slot)]) {
      leased_.push_back({tier_.Acquire(slot), serial});
    } else {
      ++skipped_;
      offered_[Index(slot)] = 0;
      pending_.Close(serial);
      AdmitWhileShort();
    }
  }
}

}  // namespace reckv
