#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "runtime/index/block_geometry.h"
#include "runtime/plan/batch_plan.h"
#include "runtime/plan/write_admission.h"
#include "runtime/tiers/lower_tier.h"
#include "runtime/tiers/ssd/ssd_eraser.h"

namespace reckv {
namespace {

LowerTier::Traits SsdTraits(const Context& context) {
  const uint64_t image_bytes = context.image().image_bytes();
  // A read that arrives waits behind whatever the disk has been given, so it is given little.
  const uint64_t writes = 8 * kMiB / image_bytes;
  return {.source = Source::kSsd,
          .min_read_bytes = kMinSsdReadBytes,
          .max_read_bytes = IoQueue::kMaxMergedBytes,
          .max_reads_in_flight = 192,
          .max_read_bytes_in_flight = 12 * kMiB,
          .max_writes_in_flight = static_cast<int>(std::clamp<uint64_t>(writes, 2, 24)),
          .max_flush_writes_in_flight = static_cast<int>(std::clamp<uint64_t>(8 * writes, 2, 128)),
          .max_read_bytes_per_second = context.options.ssd_read_mb_per_s * kMiB};
}

class SsdTier final : public LowerTier {
 public:
  explicit SsdTier(Context& context)
      : LowerTier(SsdTraits(context)),
        context_(context),
        admission_(context.options, context.image().image_bytes()) {}

  Status Open(const LowerTierSetup& setup) RECKV_NEEDS_LOCK {
    const Options& options = context_.options;
    const std::span<const std::filesystem::path> paths = setup.folders;
    RECKV_ASSIGN_OR_RETURN(const uint32_t slots, SlotsPerFolder(options, context_.geometry));
    const uint64_t index_bytes = TierIndex::kBytesPerSlot * slots * paths.size();
    if (const uint64_t available = AvailableMemoryBytes(); index_bytes > available) {
      return InvalidArgument(
          "ssd_cache_gb is %g, whose index needs %.2f GiB of memory, but %.2f GiB is available; "
          "lower it",
          options.ssd_cache_gb, ToGiB(index_bytes), ToGiB(available));
    }

    IoEngineSetup io = {.doorbell = context_.scheduler.doorbell(), .buffers = setup.host_memory};
    io.registration_budget /= std::ssize(paths);
    CacheStats& stats = context_.stats;
    stats.direct_io = stats.registered_buffers = true;
    for (const std::filesystem::path& path : paths) {
      RECKV_ASSIGN_OR_RETURN(std::unique_ptr<IoEngine> engine, setup.platform.open_io_engine(io));
      Result<SsdFiles> files = SsdFiles::Open(path, context_.geometry, slots);
      if (!files.ok()) {
        // One dead disk of several must not keep a server from starting; a wrong option must.
        const bool dead_disk = files.status().code() == StatusCode::kUnavailable;
        if (!dead_disk || ++unopened_folders_ == paths.size()) return files.status();
        LogWarning("%s; going on without that folder", files.status().message());
        continue;
      }
      stats.io_engine = engine->name();
      stats.direct_io &= files->direct_io();
      stats.registered_buffers &= engine->has_registered_buffers();
      const LinkMeter guess(/*bytes_per_second=*/2e9, /*latency_seconds=*/200e-6);
      Link& link =
          links_.emplace_back(*this, links_.size(), slots, setup.policy, guess, context_.awake);
      folders_.emplace_back(context_, link, BlockStore(*std::move(files), std::move(engine)));
    }
    RECKV_ASSIGN_OR_RETURN(last_sequence_, RecoverBlocks(folders_));
    return {};
  }

  void Read(const ReadRequest& request, ReadDone done) override RECKV_NEEDS_LOCK {
    SsdFolder& folder = folders_[request.link.number];
    auto ended = [&folder, &slot = request.slot,
                  done = std::move(done)](int error) RECKV_NEEDS_LOCK {
      if (error != kEndOfFile) {
        folder.NoteIo(IoOp::kRead, error);
      } else if (slot.listed()) {  // Someone cut the file; the disk itself is well.
        ++folder.context.stats.corrupt_blocks;
      }
      done(error == 0);
    };
    folder.store.Read(request.slot.slot(), request.image, request.begin, request.end,
                      std::move(ended));
  }

  void ReportSilence(Link& link, IoOp op) override RECKV_NEEDS_LOCK {
    if (link.in_service) folders_[link.number].NoteIo(op, ETIMEDOUT);
  }

  void NoteVisit(UserId user) override { admission_.NoteVisit(user); }

  Interest InterestIn(const BlockInfo& block, Time now) override RECKV_NEEDS_LOCK {
    if (!in_service() || Find(block.key)) return Interest::kNone;
    return admission_.WouldAdmit(block.owner, now) ? Interest::kWanted : Interest::kOverBudget;
  }

  bool Write(Link& link, const Lease& page, std::byte* image,
             WriteDone done) override RECKV_NEEDS_LOCK {
    const BlockInfo info = page.info();
    if (Find(info.key)) return false;
    const Standing standing = page.standing();
    if (!admission_.Admit(info.owner, context_.Now(), standing.spare)) {
      context_.stats.ssd_blocks_refused += standing.spare ? 0 : 1;
      return false;
    }
    SsdFolder& folder = folders_[link.number];
    // A history's blocks are written in order, and can be read together if they lie side by side.
    const auto slot = std::make_shared<Lease>(
        link.index.Allocate(std::nullopt, standing.spare, folder.next_slot));
    folder.next_slot = SlotId{(Index(slot->slot()) + 1) % link.index.capacity()};
    folder.states[Index(slot->slot())] = SlotState::kMixed;
    auto ended = [&folder, &page, slot, info, done = std::move(done)](int error) RECKV_NEEDS_LOCK {
      folder.NoteIo(IoOp::kWrite, error);
      if (error != 0) return done(WriteOutcome::kFailed);
      folder.states[Index(slot->slot())] = SlotState::kBlock;
      folder.in_doubt[Index(slot->slot())] = false;
      folder.link.index.SetInfo(slot->slot(), info);
      if (folder.context.MayCopy(page)) folder.link.index.Publish(*slot, info, page.standing());
      done(WriteOutcome::kWritten);
    };
    last_sequence_ = SequenceAfter(last_sequence_, standing.version);
    folder.store.Write(slot->slot(), {SlotState::kBlock, context_.ToStored(info), last_sequence_},
                       image, std::move(ended));
    return true;
  }

  Status Erase(const Owners& owners, ErasedBlocks& erased) override RECKV_MAY_YIELD {
    const Status checked = CheckSlotsInDoubt(Folders(), owners, erased);
    const Status overwritten = EraseBlocks(Folders(), owners, erased);
    return Reached(checked.ok() ? overwritten : checked).At("the user's blocks may remain on disk");
  }
  Status Evict(const Owners& owners) override RECKV_MAY_YIELD {
    return Reached(UnlistBlocks(Folders(), owners));
  }
  // Passes over the folders that are out of service, unless all are.
  Status Sync() override RECKV_MAY_YIELD {
    return SyncFolders(Folders(/*only_in_service=*/in_service()));
  }
  // A folder that gets no stamp is only checked at its next Forget.
  void Close() override RECKV_MAY_YIELD {
    std::vector<SsdFolder*> sure = Folders(/*only_in_service=*/true);
    std::erase_if(sure, [](const SsdFolder* folder) {
      return folder->store.io().pending() > 0 ||
             std::find(folder->in_doubt.begin(), folder->in_doubt.end(), true) !=
                 folder->in_doubt.end();
    });
    if (!sure.empty()) static_cast<void>(StampFolders(sure));
  }

  void Poll(Time now) override RECKV_NEEDS_LOCK {
    for (SsdFolder& folder : folders_) folder.Poll(now);
  }
  void Submit() override RECKV_NEEDS_LOCK {
    for (SsdFolder& folder : folders_) folder.Submit();
  }
  bool NeedsWatching() const override {
    return HasPendingIo() || !std::ranges::all_of(links_, &Link::in_service);
  }
  bool HasPendingIo() const override {
    return std::ranges::any_of(
        folders_, [](const SsdFolder& folder) { return folder.store.io().pending() > 0; });
  }
  void AddStats(CacheStats& stats) const override {
    stats.ssd_folders_down +=
        unopened_folders_ + std::ranges::count(links_, false, &Link::in_service);
  }

 private:
  std::vector<SsdFolder*> Folders(bool only_in_service = false) {
    std::vector<SsdFolder*> chosen;
    for (SsdFolder& folder : folders_) {
      if (folder.link.in_service || !only_in_service) chosen.push_back(&folder);
    }
    return chosen;
  }

  // A removal must also have reached the folders that never opened.
  Status Reached(const Status& removed) const {
    if (!removed.ok() || unopened_folders_ == 0) return removed;
    return Unavailable("an SSD cache folder could not be opened; check its disk, then restart");
  }

  Context& context_;
  WriteAdmission admission_;
  std::deque<SsdFolder> folders_;  // The folder of each link, indexed by Link::number.
  size_t unopened_folders_ = 0;
  uint64_t last_sequence_ = 0;
};

}  // namespace

Result<std::unique_ptr<LowerTier>> OpenSsdTier(const LowerTierSetup& setup) {
  auto tier = std::make_unique<SsdTier>(setup.context);
  RECKV_RETURN_IF_ERROR(tier->Open(setup));
  return {std::move(tier)};
}

}  // namespace reckv
