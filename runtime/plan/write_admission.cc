#include "runtime/plan/write_admission.h"

#include <algorithm>
#include <span>

#include "base/hash.h"
#include "base/units.h"

namespace reckv {
namespace {

constexpr size_t kVisitors = size_t{1} << 22;
constexpr uint32_t kReturned = 1;

struct Visitor {
  size_t place;
  uint32_t fingerprint;
};

Visitor VisitorOf(UserId user) {
  const uint64_t hash = Hash64(std::as_bytes(std::span(&user, 1)), 0);
  return {.place = hash % kVisitors,
          .fingerprint = (static_cast<uint32_t>(hash >> 32) | 2) & ~kReturned};
}

}  // namespace

WriteAdmission::WriteAdmission(const Options& options, uint64_t block_bytes)
    : block_bytes_(static_cast<double>(block_bytes)) {
  if (options.ssd_write_gb_per_day == 0) return;
  // An hour's worth may go at once, or more of a small budget, where that would be no whole
  // history. The burst comes out of the rate, so that no 24 hours exceed the budget.
  const double per_day = options.ssd_write_gb_per_day * kGiB;
  const double burst = std::max(per_day / 24, std::min<double>(per_day / 2, kGiB));
  budget_.emplace((per_day - burst) / 86400, burst);
  if (options.ssd_admission == SsdAdmission::kReturning) visitors_.resize(kVisitors);
}

void WriteAdmission::NoteVisit(UserId user) {
  if (visitors_.empty()) return;
  const auto [place, fingerprint] = VisitorOf(user);
  const bool seen = (visitors_[place] & ~kReturned) == fingerprint;
  visitors_[place] = fingerprint | (seen ? kReturned : 0);
}

bool WriteAdmission::HasReturned(UserId user) const {
  const auto [place, fingerprint] = VisitorOf(user);
  return visitors_[place] == (fingerprint | kReturned);
}

// First-time visitors may use only the upper half of the bucket, so they get what is left over.
// Blocks that no request has used get what they leave of the top quarter.
bool WriteAdmission::WouldAdmit(UserId owner, Time now, bool spare) const {
  if (!budget_) return true;
  const bool favoured = visitors_.empty() || HasReturned(owner);
  const double kept_share = spare ? 0.75 : favoured ? 0 : 0.5;
  return budget_->Level(now) - block_bytes_ >= kept_share * budget_->capacity();
}

bool WriteAdmission::Admit(UserId owner, Time now, bool spare) {
  if (!WouldAdmit(owner, now, spare)) return false;
  if (budget_) budget_->Take(block_bytes_, now);
  return true;
}

}  // namespace reckv
