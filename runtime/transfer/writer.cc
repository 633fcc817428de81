#include "runtime/transfer/writer.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

using Interest = LowerTier::Interest;
using Seal = HostTier::Seal;

constexpr uint64_t kSealJobBytes = kMiB;

// A shared tier evicts as it likes, so nothing could keep spare blocks from flushing it.
Interest InterestOf(LowerTier& tier, const BlockInfo& block, bool spare,
                    Time now) RECKV_NEEDS_LOCK {
  return spare && tier.traits().shared ? Interest::kNone : tier.InterestIn(block, now);
}

}  // namespace

Writer::Writer(Context& context, Tiers& tiers) : context_(context), tiers_(tiers) {
  for (const std::unique_ptr<LowerTier>& tier : tiers.lower) {
    destinations_.emplace_back(*tier, tiers.host.index, context.stats.skipped_write_backs);
  }
}

bool Writer::AnyWants(const BlockInfo& block, bool spare, Time now) const {
  return std::ranges::any_of(destinations_, [&](const Destination& to) RECKV_NEEDS_LOCK {
    return InterestOf(to.tier, block, spare, now) == Interest::kWanted;
  });
}

void Writer::Offer(SlotId page, bool counts_refusals, Time now) {
  const TierIndex& host = tiers_.host.index;
  const bool spare = IsSpare(host.standing(page));
  for (Destination& to : destinations_) {
    const Interest interest = InterestOf(to.tier, host.info(page), spare, now);
    if (interest == Interest::kOverBudget && counts_refusals && !spare)
      ++context_.stats.ssd_blocks_refused;
    if (interest != Interest::kWanted) continue;
    // Staging space keeps no block that is not leased.
    if (spare && host.retains()) {
      to.queue.Defer(page);
    } else {
      to.queue.Offer(page);
    }
    context_.lock.WakeControl();
  }
}

bool Writer::HasRoomFor(size_t blocks) const {
  return std::ranges::all_of(destinations_, [&](const Destination& to) RECKV_NEEDS_LOCK {
    return !to.tier.in_service() || to.queue.HasRoomFor(blocks);
  });
}

bool Writer::HasWritesUnderWay() const {
  return std::ranges::any_of(destinations_, [](const Destination& to) {
    return std::ranges::any_of(to.writes,
                               [](const PendingWrite& write) { return write.entry.has_value(); });
  });
}

void Writer::Advance() {
  std::vector<Unsealed> unsealed;
  for (Destination& to : destinations_) {
    GiveUpOnHungWrites(to);
    const std::optional<Duration> stuck_since = std::exchange(to.stuck_since, std::nullopt);
    if (closed_ || (to.staged.empty() && !to.queue.has_waiting())) continue;
    if (IsStuck(to)) {
      to.stuck_since = stuck_since.value_or(context_.awake.elapsed());
      Stall(to);
      continue;
    }
    const size_t pending = to.queue.pending().size();
    do {
      Stage(to, unsealed);
    } while (StartWrites(to) && !context_.lock.IsLong(pending - to.queue.pending().size()));
    // The downloader may have been waiting for room in the queue.
    if (to.queue.pending().size() < pending) context_.lock.WakeControl();
  }
  PostSealing(std::move(unsealed));
}

// Reads hold every slot, and they may be waiting for the host pages that the queue holds.
bool Writer::IsStuck(Destination& to) const {
  return to.writes.empty() && to.tier.in_service() && NextLink(to) == nullptr;
}

// If reads go on ending and yet never leave a slot free, the blocks are skipped, or Flush would not
// end.
void Writer::Stall(Destination& to) {
  for (; !to.staged.empty(); to.staged.pop_back()) to.queue.PutBack(std::move(to.staged.back()));
  to.queue.Stall();
  if (context_.progressed_at - *to.stuck_since < BackgroundTimeout(context_.options)) return;
  if (std::optional<WriteQueue::Entry> entry = to.queue.Take()) {
    ++context_.stats.skipped_write_backs;
    to.queue.Done(*std::move(entry));
    context_.lock.WakeControl();
  }
}

int Writer::DepthOf(const LowerTier& tier) const {
  return std::max(tier.traits().max_writes_in_flight,
                  flushing() ? tier.traits().max_flush_writes_in_flight : 0);
}

// Reads go first, but one write at a time goes on, or steady reading would starve Flush.
Link* Writer::NextLink(Destination& to) const {
  std::deque<Link>& links = to.tier.links();
  for (size_t tried = 0; tried < links.size(); ++tried) {
    Link& link = links[(to.next_link + tried) % links.size()];
    const int depth = link.urgent_fetches > 0 ? 1 : DepthOf(to.tier);
    if (link.in_service && link.index.available() > 0 && to.writes_by_link[link.number] < depth)
      return &link;
  }
  return nullptr;
}

// Keeps as many pages sealed in advance as the tier can take at once.
void Writer::Stage(Destination& to, std::vector<Unsealed>& unsealed) {
  while (to.staged.size() < to.writes_by_link.size() * DepthOf(to.tier)) {
    std::optional<WriteQueue::Entry> entry = to.queue.Take();
    if (!entry) return;
    const Lease& page = to.staged.emplace_back(*std::move(entry)).source;
    if (tiers_.host.SealOf(page) != Seal::kNone) continue;
    tiers_.host.SealOf(page) = Seal::kUnderWay;
    unsealed.push_back({page.Share(), page.info(), tiers_.host.ImageOf(page)});
  }
}

// True if that has made room for more to be staged.
bool Writer::StartWrites(Destination& to) {
  const size_t staged = to.staged.size();
  for (; !to.staged.empty(); to.staged.pop_front()) {
    WriteQueue::Entry& entry = to.staged.front();
    if (!to.tier.in_service() || !context_.MayCopy(entry.source)) {
      if (!to.tier.in_service()) ++context_.stats.skipped_write_backs;
      to.queue.Done(std::move(entry));
      continue;
    }
    Link* const link = NextLink(to);
    if (link == nullptr || tiers_.host.SealOf(entry.source) != Seal::kDone) break;

    const auto write = to.writes.insert(
        to.writes.end(), {std::nullopt, entry.source.Share(), link, {}, context_.awake.elapsed()});
    const auto ended = [this, &to, write](LowerTier::WriteOutcome outcome)
                           RECKV_NEEDS_LOCK { WriteEnded(to, write, outcome); };
    if (link->tier.Write(*link, write->page, tiers_.host.ImageOf(write->page), ended)) {
      write->entry = std::move(entry);
      write->ticket = link->watchdog.Started();
      ++to.writes_by_link[link->number];
      to.next_link = link->number + 1;
    } else {
      to.writes.erase(write);
      to.queue.Done(std::move(entry));
    }
  }
  return to.staged.size() < staged;
}

void Writer::PostSealing(std::vector<Unsealed> pages) {
  const auto pages_per_job =
      static_cast<ptrdiff_t>(DivCeil(kSealJobBytes, context_.image().image_bytes()));
  for (auto first = pages.begin(), end = first; first != pages.end(); first = end) {
    end = first + std::min(pages_per_job, pages.end() - first);
    const auto job = seal_jobs_.emplace(seal_jobs_.end(), std::make_move_iterator(first),
                                        std::make_move_iterator(end));
    const auto run = [this, job] {
      for (const Unsealed& page : *job)
        context_.image().Seal(context_.ToStored(page.info), page.image);
    };
    const auto done = [this, job]() RECKV_NEEDS_LOCK {
      for (const Unsealed& page : *job) tiers_.host.SealOf(page.page) = Seal::kDone;
      seal_jobs_.erase(job);
    };
    context_.scheduler.Post({Job::Kind::kWriteBack, run, done});
  }
}

void Writer::WriteEnded(Destination& to, std::list<PendingWrite>::iterator write,
                        LowerTier::WriteOutcome outcome) {
  write->link->watchdog.Ended(write->ticket);
  --to.writes_by_link[write->link->number];
  context_.NoteProgress();
  if (outcome == LowerTier::WriteOutcome::kWritten) {
    CacheStats& stats = context_.stats;
    (to.tier.traits().source == Source::kSsd ? stats.ssd_bytes_written
                                             : stats.remote_bytes_written) +=
        context_.image().image_bytes();
  }
  if (write->entry) {
    if (outcome == LowerTier::WriteOutcome::kFailed) CountFailure(to);
    to.queue.Done(*std::move(write->entry));
  }
  to.writes.erase(write);
}

void Writer::GiveUpOnHungWrites(Destination& to) {
  const Duration now = context_.awake.elapsed();
  const Duration timeout = BackgroundTimeout(context_.options);
  for (PendingWrite& write : to.writes) {
    if (now - write.reported_at < timeout || !write.link->watchdog.Overdue(write.ticket, timeout))
      continue;
    write.reported_at = now;
    to.tier.ReportSilence(*write.link, IoOp::kWrite);
    if (!write.entry) continue;
    CountFailure(to);
    to.queue.Done(*std::exchange(write.entry, std::nullopt));
    context_.lock.WakeControl();
  }
}

void Writer::CountFailure(const Destination& to) {
  ++(to.tier.traits().shared ? context_.stats.skipped_write_backs : failed_writes_);
}

Duration Writer::NextWakeup() const {
  const bool writing =
      std::ranges::any_of(destinations_, [](const Destination& to) { return !to.writes.empty(); });
  return writing ? context_.awake.tick() : kIdle;
}

}  // namespace reckv
