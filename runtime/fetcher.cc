#include "runtime/fetcher.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

// A read cannot be taken back, so a link is given only so much time's worth at once.
constexpr int kMinReadsInFlight = 2;
constexpr double kUrgentQueueSeconds = 20e-3;
constexpr double kBackgroundQueueSeconds = 2e-3;

constexpr uint64_t kProbeBytes = 4 * kMiB;

}  // namespace

Fetcher::Fetcher(Tiers& tiers, Pace pace)
    : tiers_(tiers),
      layers_per_read_(static_cast<int>(DivCeil(pace.min_read_bytes, tiers.image().layer_bytes()))),
      max_reads_in_flight_(pace.max_reads_in_flight) {}

FetchPtr Fetcher::NewFetch(size_t lane, SlotId slot) {
  auto fetch = std::make_shared<Fetch>();
  fetch->fetcher = this;
  fetch->lane = lane;
  fetch->slot = lanes_[lane].index->Acquire(slot);
  fetch->arrived.resize(tiers_.image().layers());
  return fetch;
}

FetchPtr Fetcher::FindOrStart(size_t lane, SlotId slot) {
  FetchPtr& fetch = fetches_[lanes_[lane].index->info(slot).key];
  if (!fetch || !fetch->slot.listed()) fetch = NewFetch(lane, slot);
  return fetch;
}

uint64_t Fetcher::UnrequestedBytes(const Fetch& fetch) const {
  return tiers_.image().image_bytes() - tiers_.image().ReadEnd(fetch.layers_requested);
}

FetchPtr Fetcher::Demand(size_t lane, SlotId slot) {
  FetchPtr fetch = FindOrStart(lane, slot);
  ++fetch->waiters;
  if (!std::exchange(fetch->urgent, true)) {
    Lane& its = lanes_[fetch->lane];
    ++its.urgent_fetches;
    its.urgent_bytes += UnrequestedBytes(*fetch);
    // A prefetch is one read, so one that has its page needs no more turns.
    if (!fetch->page) its.fresh.push_back(fetch);
    has_stale_turns_ |= fetch->prefetch.has_value();
  }
  return fetch;
}

void Fetcher::Leave(Fetch& fetch) {
  if (--fetch.waiters == 0 && !fetch.prefetch) End(fetch, /*failed=*/true);
}

void Fetcher::GiveUpIfHung(Fetch& fetch) {
  if (fetch.reads_in_flight > 0) End(fetch, /*failed=*/true);
}

bool Fetcher::Prefetch(size_t lane, SlotId slot) {
  if (prefetches_.open_jobs() >= tiers_.host.index.capacity()) return false;
  const FetchPtr fetch = FindOrStart(lane, slot);
  if (fetch->prefetch) return true;
  fetch->prefetch = prefetches_.Open();
  if (!fetch->urgent) lanes_[fetch->lane].background.push_back(fetch);
  return true;
}

void Fetcher::ProbeLane(size_t lane, Time now) {
  Lane& its = lanes_[lane];
  if (its.reads_in_flight > 0 || !its.background.empty() || !its.meter.IsStale(now)) return;
  // Only slots that have been written: reading the others would never reach the link.
  const uint64_t wanted = std::min<uint64_t>(DivCeil(kProbeBytes, tiers_.image().image_bytes()),
                                             DivCeil(tiers_.host.index.capacity(), 8U));
  for (const SlotId slot : its.index->SomeListed(wanted)) {
    its.background.emplace_back(NewFetch(lane, slot))->probe = true;
  }
}

void Fetcher::FailLane(size_t lane) {
  for (auto* turns : {&lanes_[lane].fresh, &lanes_[lane].started, &lanes_[lane].background}) {
    for (const FetchPtr& fetch : *turns) End(*fetch, /*failed=*/true);
  }
  std::vector<FetchPtr> in_flight;
  for (const auto& [key, fetch] : fetches_) {
    if (fetch->lane == lane) in_flight.push_back(fetch);
  }
  for (const FetchPtr& fetch : in_flight) End(*fetch, /*failed=*/true);
}

void Fetcher::Abandon() {
  while (!fetches_.empty()) End(*FetchPtr(fetches_.begin()->second), /*failed=*/true);
  for (Lane& lane : lanes_) lane.background.clear();
}

// The caller keeps `fetch` alive.
void Fetcher::End(Fetch& fetch, bool failed) {
  if (std::exchange(fetch.ended, true)) return;
  fetch.failed = failed;
  has_stale_turns_ |= failed;
  if (fetch.urgent) {
    --lanes_[fetch.lane].urgent_fetches;
    lanes_[fetch.lane].urgent_bytes -= UnrequestedBytes(fetch);
  }
  if (fetch.prefetch) prefetches_.Close(*fetch.prefetch);
  const auto entry = fetches_.find(fetch.slot.info().key);
  if (entry != fetches_.end() && entry->second.get() == &fetch) fetches_.erase(entry);
}

double Fetcher::DelaySeconds(const Lane& lane, Time now) {
  const double queued = lane.meter.seconds_per_byte() *
                        static_cast<double>(lane.urgent_bytes + lane.meter.bytes_in_flight());
  return lane.meter.latency_seconds() + std::max(queued, ToSeconds(lane.meter.Silence(now)));
}

bool Fetcher::Prepare(Time now) {
  Watch(now);
  // A turn that will never be taken would keep its fetch's host page from the others.
  if (std::exchange(has_stale_turns_, false)) {
    for (Lane& lane : lanes_) {
      std::erase_if(lane.background, [](const FetchPtr& fetch) { return fetch->urgent; });
      for (auto* turns : {&lane.fresh, &lane.started, &lane.background}) {
        std::erase_if(*turns, [](const FetchPtr& fetch) { return fetch->ended; });
      }
    }
  }
  for (bool started = true; started;) {
    started = false;
    for (Lane& lane : lanes_) started |= StartRead(lane, now);
  }

  for (FetchPtr& fetch : unchecked_) {
    const auto end = std::ranges::find(fetch->arrived, false) - fetch->arrived.begin();
    if (std::exchange(fetch->unchecked, false) && !fetch->ended && end > fetch->layers_verified) {
      checks_.push_back({fetch, fetch->slot.info().key, tiers_.HostImage(fetch->page),
                         fetch->layers_verified, static_cast<int>(end)});
    }
  }
  unchecked_.clear();
  return !checks_.empty();
}

// The queue whose first fetch reads next, if any may.
std::deque<FetchPtr>* Fetcher::NextTurn(Lane& lane) {
  const auto has_room = [&](double queue_seconds) {
    return lane.reads_in_flight < kMinReadsInFlight ||
           (lane.reads_in_flight < max_reads_in_flight_ &&
            static_cast<double>(lane.meter.bytes_in_flight()) * lane.meter.seconds_per_byte() <
                queue_seconds);
  };
  const bool has_page = tiers_.host.index.available() > 0;
  if (lane.urgent_fetches > 0) {
    if (!has_room(kUrgentQueueSeconds)) return nullptr;
    if (has_page && !lane.fresh.empty()) return &lane.fresh;
    return lane.started.empty() ? nullptr : &lane.started;
  }
  const bool may =
      has_page && MayReadAhead() && !lane.background.empty() && has_room(kBackgroundQueueSeconds);
  return may ? &lane.background : nullptr;
}

bool Fetcher::StartRead(Lane& lane, Time now) {
  std::deque<FetchPtr>* const turns = NextTurn(lane);
  if (turns == nullptr) return false;
  const FetchPtr fetch = turns->front();

  const ImageLayout& image = tiers_.image();
  const int first = fetch->layers_requested;
  int end = fetch->urgent ? std::min(first + layers_per_read_, image.layers()) : image.layers();
  while (end < image.layers() && image.ReadEnd(end + 1) == image.ReadEnd(end)) ++end;
  const uint64_t bytes = image.ReadEnd(end) - image.ReadEnd(first);
  if (!MayRead(bytes, now)) return false;

  turns->pop_front();
  if (end < image.layers()) lane.started.push_back(fetch);
  if (!fetch->page) fetch->page = tiers_.host.index.Allocate();
  if (fetch->urgent) lane.urgent_bytes -= bytes;
  fetch->layers_requested = end;
  ++fetch->reads_in_flight;
  ++lane.reads_in_flight;
  lane.meter.Started(bytes, now);
  Read(*fetch, image.ReadEnd(first), image.ReadEnd(end),
       [this, fetch, first, end](bool whole) { ReadEnded(fetch, first, end, whole); });
  return true;
}

void Fetcher::ReadEnded(const FetchPtr& fetch, int first_layer, int end_layer, bool whole) {
  Lane& lane = lanes_[fetch->lane];
  --fetch->reads_in_flight;
  --lane.reads_in_flight;
  lane.meter.Ended(tiers_.image().ReadEnd(end_layer) - tiers_.image().ReadEnd(first_layer),
                   tiers_.clock.Now());
  if (!whole) {
    lane.index->Drop(fetch->slot.slot());
    End(*fetch, /*failed=*/true);
    return;
  }
  std::fill(fetch->arrived.begin() + first_layer, fetch->arrived.begin() + end_layer, true);
  if (!fetch->probe && !std::exchange(fetch->unchecked, true)) unchecked_.push_back(fetch);
}

void Fetcher::Run() {
  for (Check& check : checks_) {
    while (check.layer < check.end && tiers_.image().Verify(check.image, check.key, check.layer)) {
      ++check.layer;
    }
  }
}

void Fetcher::Finish(Time /*now*/) {
  for (const Check& check : checks_) {
    Fetch& fetch = *check.fetch;
    fetch.layers_verified = check.layer;
    if (check.layer < check.end) {
      ++tiers_.stats.corrupt_blocks;
      NoteDamage(fetch);
      lanes_[fetch.lane].index->Drop(fetch.slot.slot());
      End(fetch, /*failed=*/true);
    } else if (check.layer == tiers_.image().layers()) {
      if (fetch.slot.listed()) {
        tiers_.host.Publish(fetch.page, fetch.slot.info(), /*reused=*/true);
      }
      if (fetch.prefetch) ++tiers_.stats.prefetched_blocks;
      End(fetch, /*failed=*/false);
    }
  }
  checks_.clear();
}

}  // namespace reckv
