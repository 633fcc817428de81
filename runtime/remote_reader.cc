#include "runtime/remote_reader.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

using Queue = RemoteRequest::Queue;

// Redis is quickest with large ranges, and with few enough replies waiting to stay in its caches.
constexpr uint64_t kMinRangeBytes = 384 * kKiB;
constexpr uint64_t kRangeBytesInFlight = 4 * kMiB;
constexpr uint64_t kMaxRangesInFlight = 64;
constexpr size_t kMaxOpenInquiries = 1024;  // Beyond it, prefetches are dropped.
constexpr Duration kRemeasureInterval = std::chrono::seconds(1);

int RangesInFlight(const ImageLayout& image) {
  const uint64_t range_bytes = std::min<uint64_t>(kMinRangeBytes, image.image_bytes());
  return static_cast<int>(std::min(kRangeBytesInFlight / range_bytes, kMaxRangesInFlight));
}

}  // namespace

RemoteReader::RemoteReader(Tiers& tiers)
    : Fetcher(tiers, {kMinRangeBytes, RangesInFlight(tiers.image())}) {
  if (tiers.remote) {
    AddLane(tiers.remote->index(), {/*bytes_per_second=*/1e9, /*latency_seconds=*/200e-6});
  }
}

std::shared_ptr<const Inquiry> RemoteReader::Ask(std::span<const BlockInfo> blocks) {
  return Inquire(blocks, /*prefetch=*/false);
}

void RemoteReader::AskAndPrefetch(std::span<const BlockInfo> blocks) {
  if (inquiries_.open_jobs() < kMaxOpenInquiries) Inquire(blocks, /*prefetch=*/true);
}

std::shared_ptr<const Inquiry> RemoteReader::Inquire(std::span<const BlockInfo> blocks,
                                                     bool prefetch) {
  RemoteTier& remote = *tiers_.remote;
  auto inquiry = std::make_shared<Inquiry>();
  std::vector<BlockKey> keys;
  for (const BlockInfo& block : blocks) {
    if (!remote.store().Reaches(block.key)) {
      remote.Unlist(block.key);
    } else if (inquiry->unanswered.insert(block.key).second) {
      keys.push_back(block.key);
    }
  }
  if (keys.empty()) return inquiry;

  const uint64_t serial = inquiries_.Open();
  const auto asked_at = asked_at_.insert(tiers_.clock.Now());
  for (const BlockKey& key : keys) {
    remote.Look(key, Queue::kLookup, [=, this](RemoteOutcome /*outcome*/) {
      const std::optional<SlotId> entry = tiers_.remote->index().Find(key);
      if (prefetch && entry && !tiers_.FindOnHost(key)) Prefetch(0, *entry);
      inquiry->unanswered.erase(key);
      if (!inquiry->unanswered.empty()) return;
      answered_at_ = tiers_.clock.Now();
      // Quick to believe good news, since one late answer should not shut the tier out.
      const Duration took = answered_at_ - *asked_at;
      round_trip_ = std::min(took, (3 * round_trip_ + took) / 4);
      asked_at_.erase(asked_at);
      inquiries_.Close(serial);
    });
  }
  remote.Submit();
  return inquiry;
}

bool RemoteReader::MayAnswerWithin(Duration time, Time now) const {
  if (asked_at_.empty()) return round_trip_ <= time || now - answered_at_ > kRemeasureInterval;
  return std::max(round_trip_, now - *asked_at_.begin()) <= time;
}

void RemoteReader::Blame(const Inquiry& inquiry) {
  for (const BlockKey& key : inquiry.unanswered) tiers_.remote->store().Shun(key);
}

void RemoteReader::GiveUpIfHung(Fetch& fetch) {
  if (fetch.reads_in_flight > 0) tiers_.remote->store().Shun(fetch.slot.info().key);
  Fetcher::GiveUpIfHung(fetch);
}

void RemoteReader::Probe(Time now) {
  if (tiers_.remote) ProbeLane(0, now);
}

LinkCost RemoteReader::Cost(Time now) const {
  if (!tiers_.remote) return {};
  const Lane& lane = lanes().front();
  return {.delay_seconds = DelaySeconds(lane, now),
          .seconds_per_block =
              lane.meter.seconds_per_byte() * static_cast<double>(tiers_.image().image_bytes()),
          .layers_per_transfer = layers_per_read()};
}

void RemoteReader::Read(const Fetch& fetch, uint64_t begin, uint64_t end, ReadDone done) {
  // `done` keeps `fetch` alive.
  auto ended = [this, &fetch, begin, end, done = std::move(done)](RemoteOutcome outcome) {
    if (outcome == RemoteOutcome::kDone) {
      tiers_.stats.remote_bytes_read += end - begin;
    } else if (fetch.slot.listed()) {
      if (outcome == RemoteOutcome::kDamaged) ++tiers_.stats.corrupt_blocks;
      // A value that lacks a later range may have been evicted meanwhile, or may have been cut.
      if (outcome == RemoteOutcome::kDamaged || (outcome == RemoteOutcome::kAbsent && begin > 0)) {
        NoteDamage(fetch);
      }
    }
    done(outcome == RemoteOutcome::kDone);
  };
  tiers_.remote->Add({.queue = fetch.urgent ? Queue::kLoad : Queue::kBackground,
                      .key = fetch.slot.info().key,
                      .offset = begin,
                      .bytes = {tiers_.HostImage(fetch.page) + begin, end - begin}},
                     std::move(ended));
}

// Its header looks well, so it would never be written again. The erasure shares the writes' queue,
// and so comes before them.
void RemoteReader::NoteDamage(const Fetch& fetch) {
  tiers_.remote->Add({.op = RemoteRequest::Op::kErase, .key = fetch.slot.info().key},
                     [](RemoteOutcome /*outcome*/) {});
}

}  // namespace reckv
