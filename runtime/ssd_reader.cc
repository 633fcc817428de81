#include "runtime/ssd_reader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

// Smaller reads waste the disk: see docs/ssd-format.md.
constexpr uint64_t kMinReadBytes = 128 * kKiB;
// A read cannot be taken back, so the disk is given only so much time's worth at once.
constexpr int kMinReadsInFlight = 2;
constexpr int kMaxReadsInFlight = 96;
constexpr double kUrgentQueueSeconds = 20e-3;
constexpr double kBackgroundQueueSeconds = 2e-3;
constexpr double kBurstSeconds = 20e-3;

constexpr uint64_t kProbeBytes = 4 * kMiB;
// However impatient steps are, a disk that answers within this is not failing.
constexpr Duration kMinPatience = std::chrono::milliseconds(100);

}  // namespace

SsdReader::SsdReader(Tiers& tiers, const Options& options)
    : tiers_(tiers),
      patience_(
          std::max<Duration>(std::chrono::milliseconds(options.load_timeout_ms), kMinPatience)),
      layers_per_read_(static_cast<int>(DivCeil(kMinReadBytes, tiers.image().layer_bytes()))),
      limit_seconds_per_byte_(options.ssd_read_mb_per_s > 0 ? 1 / (options.ssd_read_mb_per_s * kMiB)
                                                            : 0),
      lanes_(tiers.ssds.size()) {
  if (const double rate = options.ssd_read_mb_per_s * kMiB; rate > 0) {
    limit_.emplace(rate, rate * kBurstSeconds);
  }
}

FetchPtr SsdReader::NewFetch(SsdSlot block) {
  auto fetch = std::make_shared<Fetch>();
  fetch->folder = block.folder;
  fetch->slot = tiers_.ssds[block.folder].index.Acquire(block.slot);
  fetch->arrived.resize(tiers_.image().layers());
  return fetch;
}

FetchPtr SsdReader::FindOrStart(SsdSlot block) {
  FetchPtr& fetch = fetches_[tiers_.ssds[block.folder].index.info(block.slot).key];
  if (!fetch || !fetch->slot.listed()) fetch = NewFetch(block);
  return fetch;
}

uint64_t SsdReader::UnrequestedBytes(const Fetch& fetch) const {
  return tiers_.image().image_bytes() - tiers_.image().ReadEnd(fetch.layers_requested);
}

FetchPtr SsdReader::Demand(SsdSlot block) {
  FetchPtr fetch = FindOrStart(block);
  ++fetch->waiters;
  if (!std::exchange(fetch->urgent, true)) {
    Lane& lane = lanes_[fetch->folder];
    ++lane.urgent_fetches;
    lane.urgent_bytes += UnrequestedBytes(*fetch);
    // A prefetch is one read, so one that has its page needs no more turns.
    if (!fetch->page) lane.fresh.push_back(fetch);
  }
  return fetch;
}

void SsdReader::Leave(Fetch& fetch) {
  if (--fetch.waiters == 0 && !fetch.prefetch) End(fetch, /*failed=*/true);
}

void SsdReader::GiveUpIfHung(Fetch& fetch) {
  if (fetch.reads_in_flight > 0) End(fetch, /*failed=*/true);
}

bool SsdReader::Prefetch(SsdSlot block) {
  if (prefetches_.open_jobs() >= tiers_.host.index.capacity()) return false;
  const FetchPtr fetch = FindOrStart(block);
  if (fetch->prefetch) return true;
  fetch->prefetch = prefetches_.Open();
  if (!fetch->urgent) lanes_[fetch->folder].background.push_back(fetch);
  return true;
}

void SsdReader::Probe(Time now) {
  for (size_t folder = 0; folder < lanes_.size(); ++folder) {
    Lane& lane = lanes_[folder];
    const SsdTier& ssd = tiers_.ssds[folder];
    if (!ssd.health.in_service() || lane.reads_in_flight > 0 || !lane.background.empty() ||
        !lane.meter.IsStale(now) || limit_seconds_per_byte_ > lane.meter.seconds_per_byte()) {
      continue;
    }
    // Only slots that have been written: reading the others would never reach the disk.
    const uint64_t wanted = std::min<uint64_t>(DivCeil(kProbeBytes, tiers_.image().image_bytes()),
                                               DivCeil(tiers_.host.index.capacity(), 8U));
    for (const SlotId slot : ssd.index.SomeListed(wanted)) {
      lane.background.emplace_back(NewFetch({folder, slot}))->probe = true;
    }
  }
}

void SsdReader::Abandon() {
  while (!fetches_.empty()) End(*FetchPtr(fetches_.begin()->second), /*failed=*/true);
  for (Lane& lane : lanes_) lane.background.clear();
}

// The caller keeps `fetch` alive.
void SsdReader::End(Fetch& fetch, bool failed) {
  if (std::exchange(fetch.ended, true)) return;
  fetch.failed = failed;
  has_failed_turns_ |= failed;
  if (fetch.urgent) {
    --lanes_[fetch.folder].urgent_fetches;
    lanes_[fetch.folder].urgent_bytes -= UnrequestedBytes(fetch);
  }
  if (fetch.prefetch) prefetches_.Close(*fetch.prefetch);
  const auto entry = fetches_.find(fetch.slot.info().key);
  if (entry != fetches_.end() && entry->second.get() == &fetch) fetches_.erase(entry);
}

LinkCost SsdReader::Cost(Time now) const {
  // Blocks are spread evenly over the folders, so the slowest one sets the pace.
  double seconds_per_byte = 0;
  double delay_seconds = 0;
  double folders = 0;
  uint64_t unrequested_bytes = 0;
  for (size_t folder = 0; folder < lanes_.size(); ++folder) {
    if (!tiers_.ssds[folder].health.in_service()) continue;
    const Lane& lane = lanes_[folder];
    const double queued = lane.meter.seconds_per_byte() *
                          static_cast<double>(lane.urgent_bytes + lane.meter.bytes_in_flight());
    seconds_per_byte = std::max(seconds_per_byte, lane.meter.seconds_per_byte());
    delay_seconds =
        std::max(delay_seconds, lane.meter.latency_seconds() +
                                    std::max(queued, ToSeconds(lane.meter.Silence(now))));
    unrequested_bytes += lane.urgent_bytes;
    ++folders;
  }
  if (folders == 0) return {};
  return {.delay_seconds = std::max(
              delay_seconds, limit_seconds_per_byte_ * static_cast<double>(unrequested_bytes)),
          .seconds_per_block = std::max(seconds_per_byte / folders, limit_seconds_per_byte_) *
                               static_cast<double>(tiers_.image().image_bytes())};
}

bool SsdReader::Prepare(Time now) {
  for (size_t folder = 0; folder < lanes_.size(); ++folder) WatchFolder(folder, now);
  if (std::exchange(has_failed_turns_, false)) {
    for (Lane& lane : lanes_) {
      for (auto* turns : {&lane.fresh, &lane.started, &lane.background}) {
        std::erase_if(*turns, [](const FetchPtr& fetch) { return fetch->ended; });
      }
    }
  }
  for (bool started = true; started;) {
    started = false;
    for (size_t folder = 0; folder < lanes_.size(); ++folder) started |= StartRead(folder, now);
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

void SsdReader::WatchFolder(size_t folder, Time now) {
  Lane& lane = lanes_[folder];
  SsdTier& ssd = tiers_.ssds[folder];
  if (lane.meter.Silence(now) > patience_ && now - lane.last_complaint > patience_ &&
      ssd.health.in_service()) {
    lane.last_complaint = now;
    tiers_.NoteIo(ssd, IoOp::kRead, ETIMEDOUT);
  }
  if (ssd.health.in_service()) return;
  for (auto* turns : {&lane.fresh, &lane.started, &lane.background}) {
    for (const FetchPtr& fetch : *turns) End(*fetch, /*failed=*/true);
  }
  std::vector<FetchPtr> in_flight;
  for (const auto& [key, fetch] : fetches_) {
    if (fetch->folder == folder) in_flight.push_back(fetch);
  }
  for (const FetchPtr& fetch : in_flight) End(*fetch, /*failed=*/true);
  if (ssd.store.io().pending() == 0) ssd.health.Retry(now);
}

// The queue whose first fetch reads next, if any may.
std::deque<FetchPtr>* SsdReader::NextTurn(Lane& lane) {
  const auto has_room = [&](double queue_seconds) {
    return lane.reads_in_flight < kMinReadsInFlight ||
           (lane.reads_in_flight < kMaxReadsInFlight &&
            static_cast<double>(lane.meter.bytes_in_flight()) * lane.meter.seconds_per_byte() <
                queue_seconds);
  };
  const bool has_page = tiers_.host.index.available() > 0;
  if (lane.urgent_fetches > 0) {
    if (!has_room(kUrgentQueueSeconds)) return nullptr;
    if (has_page && !lane.fresh.empty()) return &lane.fresh;
    return lane.started.empty() ? nullptr : &lane.started;
  }
  std::deque<FetchPtr>& background = lane.background;
  while (!background.empty() && background.front()->urgent) background.pop_front();
  // Under a limit, reading ahead of a step on another folder would spend that step's share.
  const bool yields = limit_ && std::ranges::any_of(lanes_, &Lane::urgent_fetches);
  const bool may = has_page && !yields && !background.empty() && has_room(kBackgroundQueueSeconds);
  return may ? &background : nullptr;
}

bool SsdReader::StartRead(size_t folder, Time now) {
  Lane& lane = lanes_[folder];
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
  tiers_.ssds[folder].store.Read(
      fetch->slot.slot(), tiers_.HostImage(fetch->page), image.ReadEnd(first), image.ReadEnd(end),
      [this, fetch, first, end](int error) { ReadEnded(fetch, first, end, error); });
  return true;
}

bool SsdReader::MayRead(uint64_t bytes, Time now) {
  if (!limit_) return true;
  // What was paid for a read that was then abandoned must not add up to a burst later.
  if (now - paid_at_ > FromSeconds(2 * kBurstSeconds)) prepaid_bytes_ = 0;
  if (prepaid_bytes_ < bytes) {
    paid_at_ = limit_->Take(static_cast<double>(bytes - prepaid_bytes_), now);
    prepaid_bytes_ = bytes;
  }
  if (now < paid_at_) return false;
  prepaid_bytes_ -= bytes;
  return true;
}

void SsdReader::ReadEnded(const FetchPtr& fetch, int first_layer, int end_layer, int error) {
  Lane& lane = lanes_[fetch->folder];
  SsdTier& ssd = tiers_.ssds[fetch->folder];
  const uint64_t bytes = tiers_.image().ReadEnd(end_layer) - tiers_.image().ReadEnd(first_layer);
  --fetch->reads_in_flight;
  --lane.reads_in_flight;
  lane.meter.Ended(bytes, tiers_.clock.Now());

  if (error == kEndOfFile) {  // Someone cut the file; the disk itself is well.
    if (fetch->slot.listed()) ++tiers_.stats.corrupt_blocks;
  } else {
    tiers_.NoteIo(ssd, IoOp::kRead, error);
  }
  if (error != 0) {
    ssd.index.Drop(fetch->slot.slot());
    End(*fetch, /*failed=*/true);
    return;
  }
  tiers_.stats.ssd_bytes_read += bytes;
  std::fill(fetch->arrived.begin() + first_layer, fetch->arrived.begin() + end_layer, true);
  if (!fetch->probe && !std::exchange(fetch->unchecked, true)) unchecked_.push_back(fetch);
}

void SsdReader::Run() {
  for (Check& check : checks_) {
    while (check.layer < check.end && tiers_.image().Verify(check.image, check.key, check.layer)) {
      ++check.layer;
    }
  }
}

void SsdReader::Finish(Time /*now*/) {
  for (const Check& check : checks_) {
    Fetch& fetch = *check.fetch;
    fetch.layers_verified = check.layer;
    if (check.layer < check.end) {
      ++tiers_.stats.corrupt_blocks;
      tiers_.ssds[fetch.folder].index.Drop(fetch.slot.slot());
      End(fetch, /*failed=*/true);
    } else if (check.layer == tiers_.image().layers()) {
      if (fetch.slot.listed()) {
        tiers_.host.index.Publish(fetch.page, fetch.slot.info(), /*reused=*/true);
      }
      if (fetch.prefetch) ++tiers_.stats.prefetched_blocks;
      End(fetch, /*failed=*/false);
    }
  }
  checks_.clear();
}

Duration SsdReader::Rest(Time now) const {
  if (prepaid_bytes_ > 0 && paid_at_ > now) return std::min(paid_at_ - now, kDiskWatch);
  const bool watching = std::ranges::any_of(lanes_, &Lane::reads_in_flight) ||
                        tiers_.SsdFoldersDown() > tiers_.unopened_folders;
  return watching ? kDiskWatch : kIdle;
}

}  // namespace reckv
