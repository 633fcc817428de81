#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/units.h"
#include "runtime/pending_operations.h"
#include "runtime/plan/batch_plan.h"
#include "runtime/tiers/lower_tier.h"
#include "storage/remote_store.h"

namespace reckv {
namespace {

// After this long, a block in use here is looked for in the store, and written again if it is gone.
constexpr Duration kLongestWithoutRecheck = std::chrono::minutes(5);

LowerTier::Traits RemoteTraits(const ImageLayout& image) {
  // Redis is quickest with few enough replies waiting to stay in its caches.
  const uint64_t reads = 4 * kMiB / std::min<uint64_t>(kMinRemoteReadBytes, image.image_bytes());
  const uint64_t writes = 8 * kMiB / image.image_bytes();
  return {.source = Source::kRemote,
          .shared = true,
          .min_read_bytes = kMinRemoteReadBytes,
          .max_reads_in_flight = static_cast<int>(std::min<uint64_t>(reads, 64)),
          .max_writes_in_flight = static_cast<int>(std::clamp<uint64_t>(writes, 2, 128)),
          // The SSD's writes may hold half of the host tier, and loads need pages too.
          .host_slots_per_lease = 4};
}

// A slot of its index holds no bytes. It only names a block that the store was heard to have.
//
// A value is written under the key that this cache knows it by. A cache that shares prefixes, or
// one of an earlier release, writes under the content key. A private cache looks there too, and
// takes such a value if the history's own user wrote it.
class RemoteTier final : public LowerTier {
 public:
  RemoteTier(Context& context, std::unique_ptr<RemoteStore> store, Duration expiry,
             uint32_t entries)
      : LowerTier(RemoteTraits(context.image())),
        context_(context),
        recheck_after_(expiry > Duration::zero() ? std::min(expiry / 2, kLongestWithoutRecheck)
                                                 : kLongestWithoutRecheck),
        index_(links_
                   .emplace_back(*this, 0, entries, EvictionPolicy(),
                                 LinkMeter(/*bytes_per_second=*/1e9, /*latency_seconds=*/200e-6),
                                 context.awake)
                   .index),
        sightings_(entries),
        store_(std::move(store)) {}

  BlockKey NameOf(const Lease& slot) const override RECKV_NEEDS_LOCK {
    return sightings_[Index(slot.slot())].name;
  }

  // Nodes that are out of service are not asked, and count as having nothing.
  std::vector<BlockKey> Ask(std::span<const BlockInfo> blocks,
                            const AskDone& answered) override RECKV_NEEDS_LOCK {
    std::vector<BlockKey> asked;
    for (const BlockInfo& block : blocks) {
      const auto ask = [&, key = block.key](const BlockKey& name) RECKV_NEEDS_LOCK {
        if (!store_->Reaches(name)) return Unlist(key, name);
        CheckHeader(key, name, Queue::kLookup,
                    [=](RemoteOutcome /*outcome*/) { answered(name, key); });
        asked.push_back(name);
      };
      ask(block.key);
      if (const BlockKey content = context_.ToStored(block).key; content != block.key) ask(content);
    }
    Submit();
    return asked;
  }

  void Read(const ReadRequest& request, ReadDone done) override RECKV_NEEDS_LOCK {
    const BlockKey name = NameOf(request.slot);
    auto ended = [this, name, &slot = request.slot, later_range = request.begin > 0,
                  done = std::move(done)](RemoteOutcome outcome) RECKV_NEEDS_LOCK {
      const bool damaged = outcome == RemoteOutcome::kDamaged;
      // A value that lacks a later range may have been evicted meanwhile, or may have been cut.
      if (slot.listed() && (damaged || (outcome == RemoteOutcome::kAbsent && later_range))) {
        context_.stats.corrupt_blocks += damaged ? 1 : 0;
        ReportCorrupt(name);
      }
      done(outcome == RemoteOutcome::kDone);
    };
    Add({.queue = request.urgent ? Queue::kLoad : Queue::kBackground,
         .key = name,
         .offset = request.begin,
         .bytes = {request.image + request.begin, request.image + request.end}},
        std::move(ended));
  }

  // Its header looks well, so it would never be written again. The erasure shares the writes'
  // queue, and so comes before them.
  void ReportCorrupt(const BlockKey& name) override RECKV_NEEDS_LOCK {
    Add({.op = RemoteRequest::Op::kErase, .key = name}, [](RemoteOutcome /*outcome*/) {});
  }
  // Spares the next step the same wait.
  void ReportTimeout(const BlockKey& name) override { store_->ReportTimeout(name); }

  Interest InterestIn(const BlockInfo& block, Time now) override RECKV_NEEDS_LOCK {
    return !HeldLately(block.key, now) && store_->Accepts(block.key) ? Interest::kWanted
                                                                     : Interest::kNone;
  }

  // First looks whether the store has the block, which costs far less than sending it.
  bool Write(Link& /*link*/, const Lease& page, std::byte* image,
             WriteDone done) override RECKV_NEEDS_LOCK {
    const BlockInfo info = page.info();
    if (HeldLately(info.key, context_.Now())) return false;
    if (!store_->Accepts(info.key)) {
      ++context_.stats.skipped_write_backs;
      return false;
    }
    const auto end = [this, serial = writes_.Open(), done = std::move(done)](WriteOutcome outcome) {
      writes_.Close(serial);
      done(outcome);
    };
    const std::optional<SlotId> known = index_.Find(info.key);
    CheckHeader(info.key, known ? sightings_[Index(*known)].name : info.key, Queue::kBackground,
                [=, this, &page](RemoteOutcome found) RECKV_NEEDS_LOCK {
                  if (found == RemoteOutcome::kDone) return end(WriteOutcome::kAlreadyThere);
                  const bool lacks =
                      found == RemoteOutcome::kAbsent || found == RemoteOutcome::kDamaged;
                  if (!lacks || !context_.MayCopy(page) || context_.Now() >= writable_until_)
                    return end(WriteOutcome::kFailed);
                  Add({.op = RemoteRequest::Op::kWrite,
                       .key = info.key,
                       .bytes = {image, context_.image().image_bytes()}},
                      [=, this](RemoteOutcome outcome) RECKV_NEEDS_LOCK {
                        if (outcome == RemoteOutcome::kDone) List(info, info.key);
                        end(outcome == RemoteOutcome::kDone ? WriteOutcome::kWritten
                                                            : WriteOutcome::kFailed);
                      });
                });
    return true;
  }

  // Removes every value that the owners wrote, through any cache and in any namespace.
  Status Erase(const Owners& owners, ErasedBlocks& erased) override RECKV_MAY_YIELD {
    context_.Drop(index_, owners);
    AwaitWrites();
    Mutex noting;
    const auto matches = [&](std::span<const std::byte> head) {
      const std::optional<BlockInfo> block = ImageLayout::InfoOf(head);
      if (!block || !owners.Contains(block->owner)) return !block;
      const MutexLock lock(noting);
      erased.Note(*block);
      return true;
    };
    Status swept;
    context_.lock.WhileUnlocked(
        [&] { swept = store_->EraseIf(context_.image().header_bytes(), matches); });
    ++erasures_;
    if (swept.ok()) return {};
    return Unavailable(
        "the user's blocks may remain in the remote tier: %s; forget the user again later",
        swept.message());
  }

  void Withhold(const std::shared_ptr<const Owners>& owners) override RECKV_MAY_YIELD {
    withheld_ = owners;
    ++erasures_;  // Someone may have swept the store for the users who were withheld before.
    if (owners->size() > 0) context_.Drop(index_, *owners);
  }

  void AllowWrites(Time until) override RECKV_NEEDS_LOCK { writable_until_ = until; }

  // The store ends each write in bounded time.
  void AwaitWrites() override RECKV_MAY_YIELD {
    for (const uint64_t goal = writes_.next(); writes_.frontier() < goal;) {
      context_.lock.AwaitChange(context_.Now() + context_.awake.tick());
    }
  }

  void Poll(Time now) override RECKV_NEEDS_LOCK {
    completions_.clear();
    store_->Reap(completions_);
    for (const auto [tag, outcome] : completions_) {
      if (outcome == RemoteOutcome::kRefused || outcome == RemoteOutcome::kUnreachable) {
        ++context_.stats.remote_errors;
      }
      pending_.extract(tag).mapped()(outcome);
      context_.NoteProgress();
    }
    if (const uint64_t outages = store_->outages(); std::exchange(outages_, outages) != outages) {
      last_outage_ = now;
    }
  }
  void Submit() override RECKV_NEEDS_LOCK {
    if (unsubmitted_.empty()) return;
    store_->Submit(unsubmitted_);
    unsubmitted_.clear();
  }
  void AddStats(CacheStats& stats) const override {
    stats.remote_servers_down += store_->nodes_down();
  }

 private:
  using Queue = RemoteRequest::Queue;
  using Callback = std::function<void(RemoteOutcome)>;
  struct Sighting {
    BlockKey name;
    Time at;
  };

  void Add(RemoteRequest request, Callback done) RECKV_NEEDS_LOCK {
    request.tag = ++last_tag_;
    pending_[request.tag] = std::move(done);
    unsubmitted_.push_back(request);
  }

  // Reads the header under `name`, and lists or unlists the block `key` accordingly. The outcome is
  // kDone if the block is there.
  void CheckHeader(const BlockKey& key, const BlockKey& name, Queue queue,
                   Callback done) RECKV_NEEDS_LOCK {
    const auto header = std::make_shared<std::vector<std::byte>>(context_.image().header_bytes());
    auto read = [this, key, name, header, erasures = erasures_,
                 done = std::move(done)](RemoteOutcome outcome) RECKV_NEEDS_LOCK {
      if (outcome == RemoteOutcome::kDone) {
        const std::optional<BlockInfo> stored = context_.image().ReadHeader(header->data());
        const BlockInfo info = context_.FromStored(stored.value_or(BlockInfo()));
        if (!stored || info.key != key) {
          // Under a content key, that is another user's block.
          outcome = stored && name != key ? RemoteOutcome::kAbsent : RemoteOutcome::kDamaged;
        } else if (erasures == erasures_) {  // Otherwise it may have been erased since.
          List(info, name);
        }
      }
      if (outcome == RemoteOutcome::kDamaged) ++context_.stats.corrupt_blocks;
      if (outcome != RemoteOutcome::kDone) Unlist(key, name);
      done(outcome);
    };
    Add({.queue = queue, .key = name, .bytes = *header}, std::move(read));
  }

  void List(const BlockInfo& info, const BlockKey& name) RECKV_NEEDS_LOCK {
    std::optional<SlotId> slot = index_.Find(info.key);
    if (slot && sightings_[Index(*slot)].name != name)
      return;  // The store has it under both names.
    if (slot && index_.info(*slot) == info) {
      index_.Touch(*slot);
    } else {
      Unlist(info.key, name);  // Someone else has written it since.
      if (context_.forgotten.InProgress(info.owner)) return;
      if (withheld_ && withheld_->Contains(info.owner)) return;
      const Lease entry = index_.Allocate();
      if (!entry) return;
      index_.Publish(entry, info);
      slot = entry.slot();
    }
    sightings_[Index(*slot)] = {name, context_.Now()};
  }

  void Unlist(const BlockKey& key, const BlockKey& name) RECKV_NEEDS_LOCK {
    const std::optional<SlotId> slot = index_.Find(key);
    if (slot && sightings_[Index(*slot)].name == name) index_.Drop(*slot);
  }

  // Whether the store held the block so lately that it is not worth offering again.
  bool HeldLately(const BlockKey& key, Time now) const RECKV_NEEDS_LOCK {
    const std::optional<SlotId> slot = index_.Find(key);
    return slot && store_->outages() == outages_ &&
           sightings_[Index(*slot)].at > std::max(now - recheck_after_, last_outage_);
  }

  Context& context_;
  const Duration recheck_after_;
  TierIndex& index_;
  std::vector<Sighting> sightings_;  // When, and under what name, each slot's block was last seen.
  Time last_outage_ = Time::min();
  uint64_t outages_ = 0;
  uint64_t erasures_ = 0;
  std::shared_ptr<const Owners> withheld_;
  Time writable_until_ = Time::max();
  PendingOperations writes_;

  absl::flat_hash_map<uint64_t, Callback> pending_;  // The callback of each request, by its tag.
  uint64_t last_tag_ = 0;
  std::vector<RemoteRequest> unsubmitted_;
  std::vector<RemoteCompletion> completions_;
  // The store comes last, so that it has stopped before the callbacks free the memory that it uses.
  const std::unique_ptr<RemoteStore> store_;
};

}  // namespace

Result<std::unique_ptr<LowerTier>> OpenRemoteTier(const LowerTierSetup& setup) {
  const Options& options = setup.context.options;
  const RemoteSetup remote = {
      .url = options.remote_url,
      .cache_namespace = options.cache_namespace,
      .expiry = std::chrono::seconds(options.remote_ttl_s),
      .timeout = std::chrono::ceil<std::chrono::milliseconds>(LinkTimeout(options)),
      .doorbell = setup.context.scheduler.doorbell()};
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<RemoteStore> store,
                         setup.platform.open_remote_store(remote));
  // Room for every block in memory, and for as many again that are being asked about.
  const uint64_t entries = std::min<uint64_t>(2 * setup.blocks_in_memory, kMaxSlots);
  return {std::make_unique<RemoteTier>(setup.context, std::move(store), remote.expiry, entries)};
}

}  // namespace reckv
