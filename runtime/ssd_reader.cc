#include "runtime/ssd_reader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

// Smaller reads waste the disk: see docs/ssd-format.md.
constexpr uint64_t kMinReadBytes = 128 * kKiB;
constexpr int kMaxReadsInFlight = 96;
constexpr double kBurstSeconds = 20e-3;

}  // namespace

SsdReader::SsdReader(Tiers& tiers, const Options& options)
    : Fetcher(tiers, {kMinReadBytes, kMaxReadsInFlight}),
      patience_(
          std::max<Duration>(std::chrono::milliseconds(options.load_timeout_ms), kMinPatience)),
      limit_seconds_per_byte_(options.ssd_read_mb_per_s > 0 ? 1 / (options.ssd_read_mb_per_s * kMiB)
                                                            : 0),
      last_complaints_(tiers.ssds.size()) {
  for (SsdTier& ssd : tiers.ssds) {
    AddLane(ssd.index, {/*bytes_per_second=*/2e9, /*latency_seconds=*/200e-6});
  }
  if (const double rate = options.ssd_read_mb_per_s * kMiB; rate > 0) {
    limit_.emplace(rate, rate * kBurstSeconds);
  }
}

void SsdReader::Probe(Time now) {
  for (size_t folder = 0; folder < lanes().size(); ++folder) {
    if (tiers_.ssds[folder].health.in_service() &&
        limit_seconds_per_byte_ <= lanes()[folder].meter.seconds_per_byte()) {
      ProbeLane(folder, now);
    }
  }
}

LinkCost SsdReader::Cost(Time now) const {
  // Blocks are spread evenly over the folders, so the slowest one sets the pace.
  double seconds_per_byte = 0;
  double delay_seconds = 0;
  double folders = 0;
  uint64_t unrequested_bytes = 0;
  for (size_t folder = 0; folder < lanes().size(); ++folder) {
    if (!tiers_.ssds[folder].health.in_service()) continue;
    const Lane& lane = lanes()[folder];
    seconds_per_byte = std::max(seconds_per_byte, lane.meter.seconds_per_byte());
    delay_seconds = std::max(delay_seconds, DelaySeconds(lane, now));
    unrequested_bytes += lane.urgent_bytes;
    ++folders;
  }
  if (folders == 0) return {};
  return {.delay_seconds = std::max(
              delay_seconds, limit_seconds_per_byte_ * static_cast<double>(unrequested_bytes)),
          .seconds_per_block = std::max(seconds_per_byte / folders, limit_seconds_per_byte_) *
                               static_cast<double>(tiers_.image().image_bytes()),
          .layers_per_transfer = layers_per_read()};
}

void SsdReader::Watch(Time now) {
  for (size_t folder = 0; folder < lanes().size(); ++folder) {
    SsdTier& ssd = tiers_.ssds[folder];
    if (lanes()[folder].meter.Silence(now) > patience_ &&
        now - last_complaints_[folder] > patience_ && ssd.health.in_service()) {
      last_complaints_[folder] = now;
      tiers_.NoteIo(ssd, IoOp::kRead, ETIMEDOUT);
    }
    if (ssd.health.in_service()) continue;
    FailLane(folder);
    if (ssd.store.io().pending() == 0) ssd.health.Retry(now);
  }
}

// Under a limit, reading ahead of a step on another folder would spend that step's share.
bool SsdReader::MayReadAhead() const {
  return !limit_ || std::ranges::none_of(lanes(), &Lane::urgent_fetches);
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

void SsdReader::Read(const Fetch& fetch, uint64_t begin, uint64_t end, ReadDone done) {
  // `done` keeps `fetch` alive.
  auto ended = [this, &fetch, bytes = end - begin, done = std::move(done)](int error) {
    if (error == kEndOfFile) {  // Someone cut the file; the disk itself is well.
      if (fetch.slot.listed()) ++tiers_.stats.corrupt_blocks;
    } else {
      tiers_.NoteIo(tiers_.ssds[fetch.lane], IoOp::kRead, error);
    }
    if (error == 0) tiers_.stats.ssd_bytes_read += bytes;
    done(error == 0);
  };
  tiers_.ssds[fetch.lane].store.Read(fetch.slot.slot(), tiers_.HostImage(fetch.page), begin, end,
                                     std::move(ended));
}

Duration SsdReader::Rest(Time now) const {
  if (prepaid_bytes_ > 0 && paid_at_ > now) return std::min(paid_at_ - now, kDiskWatch);
  const bool watching = std::ranges::any_of(lanes(), &Lane::reads_in_flight) ||
                        tiers_.SsdFoldersDown() > tiers_.unopened_folders;
  return watching ? kDiskWatch : kIdle;
}

}  // namespace reckv
