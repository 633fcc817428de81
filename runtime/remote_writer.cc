#include "runtime/remote_writer.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

constexpr uint64_t kBytesUnderWay = 8 * kMiB;
constexpr uint64_t kMinWritesUnderWay = 2;
constexpr uint64_t kMaxWritesUnderWay = 128;
// The SSD's backlog may hold half of the host tier, and loads need pages too.
constexpr uint32_t kLeasesOneSlotIn = 4;

}  // namespace

RemoteWriter::RemoteWriter(Tiers& tiers, const RemoteReader& reader)
    : tiers_(tiers),
      reader_(reader),
      depth_(std::clamp(kBytesUnderWay / tiers.image().image_bytes(), kMinWritesUnderWay,
                        kMaxWritesUnderWay)),
      backlog_(tiers.host.index, tiers.stats.skipped_write_backs, kLeasesOneSlotIn) {}

bool RemoteWriter::Wants(const BlockKey& key, Time now) const {
  return tiers_.remote && !tiers_.remote->HeldLately(key, now) &&
         tiers_.remote->store().Accepts(key);
}

bool RemoteWriter::Prepare(Time now) {
  // Reads go first, but one write at a time goes on, or steady reading would starve Flush.
  while (pauses_ == 0 && backlog_.has_waiting() &&
         writes_.size() < (reader_.HasUrgentWork(0) ? 1 : depth_)) {
    std::optional<Backlog::Job> job = backlog_.Take();
    if (!job) break;
    const BlockInfo info = job->source.info();
    std::byte* const image = tiers_.HostImage(job->source);
    const auto write = writes_.insert(writes_.end(), {*std::move(job), info, image});
    if (Wants(info.key, now)) {
      tiers_.remote->Look(info.key, RemoteRequest::Queue::kBackground,
                          std::bind_front(&RemoteWriter::Looked, this, write));
    } else {
      End(write, /*stored=*/tiers_.remote->HeldLately(info.key, now));
    }
  }
  for (const Writes::iterator write : unsent_) {
    write->needs_seal = tiers_.host.TakeSealing(write->job.source);
  }
  return !unsent_.empty();
}

void RemoteWriter::Looked(Writes::iterator write, RemoteOutcome outcome) {
  const bool lacks = outcome == RemoteOutcome::kAbsent || outcome == RemoteOutcome::kDamaged;
  if (lacks && write->job.source.listed()) {
    unsent_.push_back(write);
  } else {
    End(write, /*stored=*/outcome == RemoteOutcome::kDone);
  }
}

void RemoteWriter::Run() {
  for (const Writes::iterator write : unsent_) {
    if (write->needs_seal) tiers_.image().Seal(write->info, write->image);
  }
}

void RemoteWriter::Finish(Time /*now*/) {
  const uint64_t bytes = tiers_.image().image_bytes();
  for (const Writes::iterator write : std::exchange(unsent_, {})) {
    tiers_.remote->Add(
        {.op = RemoteRequest::Op::kWrite, .key = write->info.key, .bytes = {write->image, bytes}},
        [this, write, bytes](RemoteOutcome outcome) {
          if (outcome == RemoteOutcome::kDone) {
            tiers_.stats.remote_bytes_written += bytes;
            tiers_.remote->List(write->info);
          }
          End(write, /*stored=*/outcome == RemoteOutcome::kDone);
        });
  }
}

void RemoteWriter::End(Writes::iterator write, bool stored) {
  if (!stored) ++tiers_.stats.skipped_write_backs;
  backlog_.Done(std::move(write->job));
  writes_.erase(write);
}

}  // namespace reckv
