#include "runtime/transfer/reader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "runtime/plan/batch_plan.h"

namespace reckv {
namespace {

// A read cannot be taken back, so a link is given only so much time's worth at once.
constexpr size_t kMinReadsInFlight = 2;
constexpr double kUrgentQueueSeconds = 20e-3;
constexpr double kBackgroundQueueSeconds = 2e-3;
// A longer read would save nothing more, and others might have to wait behind it.
constexpr double kLongestReadSeconds = 5e-3;

constexpr uint64_t kProbeBytes = 4 * kMiB;

double SecondsInFlight(const Link& link) RECKV_NEEDS_LOCK {
  return static_cast<double>(link.meter.bytes_in_flight()) * link.meter.seconds_per_byte();
}

}  // namespace

Reader::Reader(Context& context, Tiers& tiers)
    : context_(context), tiers_(tiers), timeout_(LinkTimeout(context.options)) {
  for (const std::unique_ptr<LowerTier>& tier : tiers.lower) {
    const int layers = LayersPerRead(tier->traits().min_read_bytes, context.image().layer_bytes());
    for (Link& link : tier->links()) {
      by_link_.push_back({&link, limits_.size(), std::max(layers, 1)});
    }
    limits_.emplace_back(tier->traits().max_read_bytes_per_second);
  }
}

FetchPtr Reader::NewFetch(Location from) {
  auto fetch = std::make_shared<Fetch>();
  fetch->link = from.link;
  fetch->slot = from.link->index.Acquire(from.slot);
  fetch->link_index = std::ranges::find(by_link_, from.link, &LinkReads::link) - by_link_.begin();
  fetch->place = open_.insert(open_.end(), fetch);
  return fetch;
}

FetchPtr Reader::FindOrStart(Location from, const BlockInfo& block, Standing standing) {
  Fetch*& known = fetches_[block.key];
  if (known == nullptr || !known->slot.listed()) {
    known = NewFetch(from).get();
    // The owner stays, so that a Forget of whoever wrote these bytes reaches every copy.
    known->info = known->slot.info();
    known->info.key = block.key;
    known->info.parent = block.parent;
    known->standing = standing;
  }
  return *known->place;
}

void Reader::ReadInBackground(const FetchPtr& fetch) {
  if (!fetch->step && !std::exchange(fetch->in_background, true))
    by_link_[fetch->link_index].queue.AddBackground(fetch);
  context_.lock.WakeControl();
}

uint64_t Reader::UnrequestedBytes(const Fetch& fetch) const {
  return context_.image().image_bytes() - context_.image().ReadEnd(fetch.layers_requested);
}

FetchPtr Reader::Demand(Location from, const BlockInfo& block, Standing standing,
                        const LoadProgress& step) {
  FetchPtr fetch = FindOrStart(from, block, standing);
  step.spare ? ReadInBackground(fetch) : Urge(fetch, step);
  return fetch;
}

void Reader::Urge(const FetchPtr& fetch, const LoadProgress& step) {
  if (fetch->step || fetch->ended()) return;
  LinkReads& reads = by_link_[fetch->link_index];
  fetch->step = reads.queue.QueuesOf(step, reads.tier);
  ++reads.link->urgent_fetches;
  reads.unrequested_bytes += UnrequestedBytes(*fetch);
  // The background reads a block at once, so a fetch that has its page needs no more turns.
  if (!fetch->page) fetch->step->fresh.push_back(fetch);
  context_.lock.WakeControl();
}

void Reader::Leave(Fetch& fetch) {
  if (fetch.ended()) return;
  if (fetch.prefetch && fetch.layers_requested == context_.image().layers()) return;
  // A prefetch that a step had taken over starts again, behind the steps that are still waiting.
  const std::optional<uint64_t> prefetch = std::exchange(fetch.prefetch, std::nullopt);
  const bool resumes = prefetch && context_.MayCopy(fetch.slot);
  const Location from = {fetch.link, fetch.slot.slot()};
  End(fetch, LoadError::kFailed);
  if (resumes) {
    const FetchPtr resumed = FindOrStart(from, fetch.info, fetch.standing);
    resumed->prefetch = prefetch;
    ReadInBackground(resumed);
  } else if (prefetch) {
    prefetches_.Close(*prefetch);
  }
}

void Reader::GiveUpIfHung(Fetch& fetch, LoadError error) {
  if (fetch.ended() || fetch.reads_in_flight == 0) return;
  fetch.link->tier.ReportTimeout(fetch.link->tier.NameOf(fetch.slot));
  End(fetch, error);
}

void Reader::Prefetch(Location from, const BlockInfo& block, Standing standing) {
  const FetchPtr fetch = FindOrStart(from, block, standing);
  if (!fetch->prefetch) fetch->prefetch = prefetches_.Open();
  ReadInBackground(fetch);
}

void Reader::CancelPrefetches(const Owners& owners) {
  for (const LinkReads& reads : by_link_) {
    for (const FetchPtr& fetch : reads.queue.Waiting(/*with_background=*/true)) {
      if (!fetch->step && owners.Contains(fetch->slot.info().owner))
        End(*fetch, LoadError::kFailed);
      context_.lock.Checkpoint();
    }
  }
}

void Reader::FailLink(LinkReads& reads) {
  for (const FetchPtr& fetch : reads.queue.Waiting(/*with_background=*/true))
    End(*fetch, LoadError::kFailed);
  for (const PendingRead& read : reads.in_flight) End(*read.fetch, LoadError::kFailed);
  reads.queue = {};
}

void Reader::Abandon() {
  while (!open_.empty()) End(*open_.front(), LoadError::kFailed);
}

void Reader::End(Fetch& fetch, LoadError error) {
  if (fetch.ended()) return;
  fetch.state = Fetch::State::kEnded;
  const FetchPtr self = std::move(*fetch.place);
  open_.erase(fetch.place);
  fetch.error = error;
  if (fetch.step) {
    --fetch.link->urgent_fetches;
    by_link_[fetch.link_index].unrequested_bytes -= UnrequestedBytes(fetch);
  }
  if (fetch.prefetch) prefetches_.Close(*fetch.prefetch);
  const auto entry = fetches_.find(fetch.info.key);
  if (entry != fetches_.end() && entry->second == &fetch) fetches_.erase(entry);
  if (error == LoadError::kNone) return;
  if (!fetch.uploads.empty()) changed_.push_back(self);
  context_.lock.WakeControl();
}

void Reader::NoteVerified(Fetch& fetch, int layers, bool corrupt) {
  fetch.layers_verified = layers;
  if (corrupt) {
    ++context_.stats.corrupt_blocks;
    fetch.link->index.Drop(fetch.slot.slot());
    fetch.link->tier.ReportCorrupt(fetch.link->tier.NameOf(fetch.slot));
    End(fetch, LoadError::kFailed);
  } else if (layers == context_.image().layers() && !fetch.ended()) {
    if (context_.MayCopy(fetch.slot)) Publish(fetch);
    if (fetch.prefetch) ++context_.stats.prefetched_blocks;
    End(fetch, LoadError::kNone);
  }
}

void Reader::Publish(const Fetch& fetch) {
  tiers_.host.Publish(fetch.page, fetch.info, fetch.standing);
  // A spare block may never be written again, so its former copy keeps its place.
  if (fetch.info.key == fetch.slot.info().key || fetch.standing.spare) return;
  // The block is about to be written under its present key. That should take the place of the old
  // copy, and not of another user's. But only the host can write back what a codec has stored.
  if (tiers_.host.index.retains() || context_.shape.codec == OffloadCodec::kNone) {
    fetch.link->index.Expire(fetch.slot.slot());
  } else {
    fetch.link->index.Touch(fetch.slot.slot());
  }
}

void Reader::Probe(Time now) {
  const uint64_t blocks = std::min<uint64_t>(DivCeil(kProbeBytes, context_.image().image_bytes()),
                                             DivCeil(tiers_.host.index.capacity(), 8U));
  for (LinkReads& reads : by_link_) {
    Link& link = *reads.link;
    if (!link.in_service || !reads.in_flight.empty() || reads.queue.HasBackground() ||
        !link.meter.IsStale(now) ||
        limits_[reads.tier].seconds_per_byte() > link.meter.seconds_per_byte()) {
      continue;
    }
    // Only slots that have been written: reading the others would never reach the link.
    for (const SlotId slot : link.index.SomeListed(blocks)) {
      const FetchPtr fetch = NewFetch({&link, slot});
      fetch->state = Fetch::State::kProbing;
      reads.queue.AddBackground(fetch);
      context_.lock.WakeControl();
    }
  }
}

// How long a new read would wait for its first byte.
double Reader::DelaySeconds(const LinkReads& reads, Time now) const {
  const LinkMeter& meter = reads.link->meter;
  const double queued = SecondsInFlight(*reads.link) +
                        meter.seconds_per_byte() * static_cast<double>(reads.unrequested_bytes);
  // A link that has just slowed down shows it here before the meter believes it.
  Duration overdue{};
  if (!reads.in_flight.empty()) {
    const Duration silent_since = std::max(reads.heard_at, reads.in_flight.front().started_at);
    overdue = context_.awake.At(now) - std::min(silent_since, reads.in_flight.back().started_at);
  }
  return meter.latency_seconds() + std::max(queued, ToSeconds(overdue));
}

// Blocks are spread evenly over a tier's links, so the slowest one sets the pace.
LinkCost Reader::Cost(size_t tier, Time now) const {
  LinkCost cost;
  double seconds_per_byte = 0;
  double links = 0;
  double unrequested_bytes = 0;
  for (const LinkReads& reads : by_link_) {
    if (reads.tier != tier || !reads.link->in_service) continue;
    seconds_per_byte = std::max(seconds_per_byte, reads.link->meter.seconds_per_byte());
    cost.delay_seconds = std::max(cost.delay_seconds, DelaySeconds(reads, now));
    cost.layers_per_transfer = reads.layers_per_read;
    unrequested_bytes += static_cast<double>(reads.unrequested_bytes);
    ++links;
  }
  if (links == 0) return {};
  const double limit = limits_[tier].seconds_per_byte();
  cost.delay_seconds = std::max(cost.delay_seconds, limit * unrequested_bytes);
  cost.seconds_per_block = std::max(seconds_per_byte / links, limit) *
                           static_cast<double>(context_.image().image_bytes());
  const double max_read_bytes =
      std::min(static_cast<double>(tiers_.lower[tier]->traits().max_read_bytes),
               kLongestReadSeconds / std::max(seconds_per_byte, limit));
  cost.max_layers_per_transfer = static_cast<int>(max_read_bytes / context_.image().layer_bytes());
  return cost;
}

void Reader::Advance(Time now) {
  paced_until_.reset();
  for (LinkReads& reads : by_link_) {
    if (!reads.link->in_service) FailLink(reads);
    reads.link->meter.Sample();
  }
  for (size_t refused = 0, i = next_link_; refused < by_link_.size(); ++i) {
    refused = StartRead(by_link_[i % by_link_.size()], now) ? 0 : refused + 1;
  }
  for (LinkReads& reads : by_link_) WatchLink(reads);
  WatchHostPages();
}

// Under a limit, reading ahead of a step on another link would spend that step's share.
bool Reader::MayReadAhead(const LinkReads& reads) const {
  return limits_[reads.tier].unlimited() ||
         std::ranges::none_of(reads.link->tier.links(), &Link::urgent_fetches);
}

bool Reader::HasRoom(const LinkReads& reads, const Fetch& next) const {
  const Link& link = *reads.link;
  const LowerTier::Traits& traits = link.tier.traits();
  if (std::ssize(reads.in_flight) >= traits.max_reads_in_flight) return false;
  if (reads.in_flight.size() < kMinReadsInFlight) return true;
  // A disk may answer all that it has at once, so a step's later layers stay out of a long queue
  // that holds its earlier ones.
  const PendingRead& last = reads.in_flight.back();
  const bool later =
      next.step && next.step == last.step && next.layers_requested > last.first_layer;
  return link.meter.bytes_in_flight() < traits.max_read_bytes_in_flight / (later ? 2 : 1) &&
         SecondsInFlight(link) <
             (link.urgent_fetches > 0 ? kUrgentQueueSeconds : kBackgroundQueueSeconds);
}

bool Reader::StartRead(LinkReads& reads, Time now) {
  Link& link = *reads.link;
  const bool urgent = link.urgent_fetches > 0;
  const ReadQueue::Limits limits = {tiers_.host.index.available() > 0, urgent,
                                    !urgent && MayReadAhead(reads)};
  const std::optional<ReadQueue::Turn> turn = reads.queue.Next(limits, now);
  if (!turn || !HasRoom(reads, *turn->fetch)) return false;

  Fetch& fetch = *turn->fetch;
  const ImageLayout& image = context_.image();
  const int first = fetch.layers_requested;
  int end = fetch.step ? fetch.step->schedule.EndOf(first) : image.layers();
  while (end < image.layers() && image.ReadEnd(end + 1) == image.ReadEnd(end)) ++end;
  const uint64_t bytes = image.ReadEnd(end) - image.ReadEnd(first);
  context_.NoteProgress();
  if (const std::optional<Time> until = limits_[reads.tier].Delay(bytes, now)) {
    paced_until_ = std::min(*until, paced_until_.value_or(*until));
    return false;
  }

  reads.queue.Take(*turn, bytes, limits, now);
  next_link_ = fetch.link_index + 1;
  if (!fetch.page) {
    fetch.page = tiers_.host.index.Allocate(
        fetch.uploads.empty() ? std::nullopt : tiers_.host.ZoneNear(fetch.uploads.front()->gpu),
        fetch.standing.spare);
  }
  const Duration awake = context_.awake.elapsed();
  if (fetch.step) {
    if (end < image.layers()) fetch.step->started.push_back(turn->fetch);
    if (fetch.step->in_flight++ == 0) fetch.step->counted_at = awake;
    reads.unrequested_bytes -= bytes;
  }
  fetch.layers_requested = end;
  ++fetch.reads_in_flight;
  const auto read = reads.in_flight.insert(
      reads.in_flight.end(), {turn->fetch, fetch.step, first, end, link.watchdog.Started(), awake});
  link.meter.Started(bytes, now);
  link.tier.Read({link, fetch.slot, tiers_.host.ImageOf(fetch.page), image.ReadEnd(first),
                  image.ReadEnd(end), fetch.step != nullptr},
                 [this, read](bool whole) RECKV_NEEDS_LOCK { ReadEnded(read, whole); });
  return true;
}

void Reader::ReadEnded(std::list<PendingRead>::iterator pending, bool whole) {
  const PendingRead read = std::move(*pending);
  Fetch& fetch = *read.fetch;
  Link& link = *fetch.link;
  LinkReads& reads = by_link_[fetch.link_index];
  reads.in_flight.erase(pending);
  pages_moved_at_ = reads.heard_at = context_.awake.elapsed();
  link.watchdog.Ended(read.ticket);
  const uint64_t bytes =
      context_.image().ReadEnd(read.end_layer) - context_.image().ReadEnd(read.first_layer);
  link.meter.Ended(bytes, context_.awake.last_check());
  context_.NoteProgress();
  --fetch.reads_in_flight;
  if (read.step) {
    read.step->served += reads.heard_at - std::exchange(read.step->counted_at, reads.heard_at);
    --read.step->in_flight;
  }
  if (!whole) {
    link.index.Drop(fetch.slot.slot());
    return End(fetch, LoadError::kFailed);
  }
  CacheStats& stats = context_.stats;
  (link.tier.traits().source == Source::kSsd ? stats.ssd_bytes_read : stats.remote_bytes_read) +=
      bytes;
  if (fetch.state == Fetch::State::kProbing) End(fetch, LoadError::kNone);
  if (fetch.ended()) return;

  fetch.early.emplace_back(read.first_layer, read.end_layer);
  std::ranges::sort(fetch.early, std::greater());
  for (; !fetch.early.empty() && fetch.early.back().first == fetch.layers_arrived;
       fetch.early.pop_back()) {
    fetch.layers_arrived = fetch.early.back().second;
    changed_.push_back(read.fetch);
  }
}

// A fetch times out when its own read goes unanswered, or when the reads that keep it from starting
// one do. Waiting in line at a link that answers takes as long as it takes.
void Reader::WatchLink(LinkReads& reads) {
  if (reads.in_flight.empty()) return;
  Link& link = *reads.link;
  const Duration now = context_.awake.elapsed();
  const auto time_out = [&](Fetch& fetch) RECKV_NEEDS_LOCK {
    GiveUpIfHung(fetch, LoadError::kTimedOut);
    End(fetch, LoadError::kTimedOut);
  };
  // A slow server keeps answering, so it gets one timeout for all of a step's own reads.
  if (link.tier.traits().shared) {
    for (const PendingRead& read : reads.in_flight) {
      if (read.step && read.step->served + (now - read.step->counted_at) >= timeout_)
        time_out(*read.fetch);
    }
  }
  if (!link.watchdog.Overdue(reads.in_flight.front().ticket, timeout_)) return;

  bool all_overdue = true;
  for (const PendingRead& read : reads.in_flight) {
    const bool urgent = read.fetch->step != nullptr;
    all_overdue &= link.watchdog.Overdue(read.ticket, timeout_);
    if (link.watchdog.Overdue(read.ticket,
                              urgent ? timeout_ : BackgroundTimeout(context_.options))) {
      time_out(*read.fetch);
    }
  }
  if (now - reads.heard_at < timeout_) return;
  if (all_overdue) {
    for (const FetchPtr& fetch : reads.queue.Waiting(/*with_background=*/false)) time_out(*fetch);
  }
  if (now - reads.reported_at >= timeout_) {
    reads.reported_at = now;
    link.tier.ReportSilence(link, IoOp::kRead);
  }
}

// Requests that hang at one link may hold every host page, and so keep a sound link from reading.
void Reader::WatchHostPages() {
  const TierIndex& host = tiers_.host.index;
  const Duration now = context_.awake.elapsed();
  if (std::exchange(host_releases_, host.releases()) != host.releases() || host.available() > 0 ||
      paced_until_) {
    pages_moved_at_ = now;
  }
  const auto hangs = [&](const LinkReads& reads) {
    return reads.link->watchdog.AnyOverdue(timeout_);
  };
  host_is_stuck_ = now - pages_moved_at_ >= timeout_ && std::ranges::any_of(by_link_, hangs);
  if (!host_is_stuck_) return;
  for (const LinkReads& reads : by_link_) {
    for (const FetchPtr& fetch : reads.queue.Waiting(/*with_background=*/true)) {
      if (!fetch->page) End(*fetch, LoadError::kTimedOut);
    }
  }
}

Duration Reader::NextWakeup(Time now) const {
  // Time has passed since Advance, so this may be overdue.
  if (paced_until_) return std::min(*paced_until_ - now, context_.awake.tick());
  const bool reading = std::ranges::any_of(
      by_link_, [](const LinkReads& reads) { return !reads.in_flight.empty(); });
  return reading ? context_.awake.tick() : kIdle;
}

}  // namespace reckv
