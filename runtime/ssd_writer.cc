#include "runtime/ssd_writer.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

// A read that arrives waits behind whatever the disk has been given, so it is given little.
constexpr uint64_t kBytesInFlight = 8 * kMiB;
constexpr uint64_t kMinDepth = 2;
constexpr uint64_t kMaxDepth = 24;

}  // namespace

SsdWriter::SsdWriter(Tiers& tiers, const SsdReader& reader, const Options& options,
                     Duration patience)
    : tiers_(tiers),
      reader_(reader),
      patience_(patience),
      depth_(static_cast<int>(
          std::clamp(kBytesInFlight / tiers.image().image_bytes(), kMinDepth, kMaxDepth))),
      admission_(options, tiers.image().image_bytes()),
      backlog_(tiers.host.index, tiers.stats.skipped_write_backs),
      writes_in_folder_(tiers.ssds.size()) {}

bool SsdWriter::Wants(UserId owner, Time now) const {
  return tiers_.AnySsdInService() && admission_.WouldAdmit(owner, now);
}

size_t SsdWriter::writes_under_way() const {
  return std::ranges::count_if(writes_, [](const Write& write) { return write.job.has_value(); });
}

// Reads go first, but one write at a time goes on, or steady reading would starve Flush.
bool SsdWriter::HasRoom(size_t folder) const {
  const SsdTier& ssd = tiers_.ssds[folder];
  return ssd.health.in_service() && ssd.index.available() > 0 &&
         writes_in_folder_[folder] < (reader_.HasUrgentWork(folder) ? 1 : depth_);
}

std::optional<size_t> SsdWriter::NextFolder() {
  for (size_t tried = 0; tried < tiers_.ssds.size(); ++tried) {
    const size_t folder = (next_folder_ + tried) % tiers_.ssds.size();
    if (HasRoom(folder)) return folder;
  }
  return std::nullopt;
}

bool SsdWriter::Prepare(Time now) {
  GiveUpOnLateWrites(now);
  while (pauses_ == 0 && backlog_.has_waiting()) {
    const std::optional<size_t> folder = NextFolder();
    if (!folder && tiers_.AnySsdInService()) break;
    std::optional<Backlog::Job> job = backlog_.Take();
    if (!job) break;

    const BlockInfo info = job->source.info();
    if (!folder) {
      ++tiers_.stats.skipped_write_backs;
    } else if (job->source.listed() && !tiers_.FindOnSsd(info.key)) {
      if (admission_.Admit(info.owner, now)) {
        SsdTier& ssd = tiers_.ssds[*folder];
        Write write = {.page = job->source.Share(),
                       .slot = ssd.index.Allocate(),
                       .folder = *folder,
                       .info = info,
                       .image = tiers_.HostImage(job->source),
                       .needs_seal = tiers_.host.TakeSealing(job->source),
                       .started = now};
        write.job = std::move(job);
        ssd.states[Index(write.slot.slot())] = SlotState::kMixed;
        ++writes_in_folder_[*folder];
        next_folder_ = *folder + 1;
        unsealed_.push_back(writes_.insert(writes_.end(), std::move(write)));
        continue;
      }
      ++tiers_.stats.ssd_blocks_refused;
    }
    backlog_.Done(*std::move(job));
  }
  return !unsealed_.empty();
}

void SsdWriter::GiveUpOnLateWrites(Time now) {
  for (Write& write : writes_) {
    if (now - write.started <= patience_) continue;
    write.started = now;  // It counts against the folder again if it goes on hanging.
    SsdTier& ssd = tiers_.ssds[write.folder];
    if (ssd.health.in_service()) tiers_.NoteIo(ssd, IoOp::kWrite, ETIMEDOUT);
    if (!write.job) continue;
    ++failed_writes_;
    backlog_.Done(*std::exchange(write.job, std::nullopt));
  }
}

void SsdWriter::Run() {
  for (const Writes::iterator write : unsealed_) {
    if (write->needs_seal) tiers_.image().Seal(write->info, write->image);
  }
}

void SsdWriter::Finish(Time /*now*/) {
  for (const Writes::iterator write : unsealed_) {
    const SlotRecord record = {SlotState::kBlock, write->info, ++tiers_.last_sequence};
    tiers_.ssds[write->folder].store.Write(write->slot.slot(), record, write->image,
                                           [this, write](int error) { Ended(write, error); });
  }
  unsealed_.clear();
}

void SsdWriter::Ended(Writes::iterator write, int error) {
  SsdTier& ssd = tiers_.ssds[write->folder];
  tiers_.NoteIo(ssd, IoOp::kWrite, error);
  if (error == 0) {
    tiers_.stats.ssd_bytes_written += tiers_.image().image_bytes();
    ssd.states[Index(write->slot.slot())] = SlotState::kBlock;
    ssd.index.SetInfo(write->slot.slot(), write->info);
    if (write->page.listed()) ssd.index.Publish(write->slot, write->info, write->page.reused());
  }
  if (write->job) {
    if (error != 0) ++failed_writes_;
    backlog_.Done(*std::move(write->job));
  }
  --writes_in_folder_[write->folder];
  writes_.erase(write);
}

Duration SsdWriter::Rest(Time /*now*/) const { return writes_.empty() ? kIdle : kDiskWatch; }

}  // namespace reckv
