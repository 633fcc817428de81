// A tier below host memory. It adds only its way of moving bytes and of telling when it is unwell:
// queues, priorities, pacing, timeouts, verifying and pricing are written once, in transfer/.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/context.h"
#include "runtime/plan/link_meter.h"
#include "runtime/plan/restore_planner.h"
#include "runtime/platform.h"
#include "runtime/tiers/watchdog.h"
#include "storage/io/io_engine.h"

namespace reckv {

// One disk or one store, and the blocks that it holds. A tier's blocks are spread over its links.
struct Link {
  Link(LowerTier& owner, size_t nth, uint32_t slots, EvictionPolicy policy, LinkMeter guess,
       const AwakeClock& clock)
      : tier(owner), number(nth), index(slots, policy), meter(guess), watchdog(clock) {}

  LowerTier& tier;
  const size_t number;  // The link's place among those of its tier.
  TierIndex index ABSL_GUARDED_BY(cache_lock);
  LinkMeter meter;         // The meter times only reads.
  Watchdog watchdog;       // The watchdog covers every request.
  bool in_service = true;  // The tier clears this to keep the link from being searched or used.
  int urgent_fetches = 0;  // The number of fetches here that steps are waiting for.
};

struct Location {
  Link* link = nullptr;
  SlotId slot{};
};

// Callbacks run inside a later Poll. Memory that a request uses stays leased until its callback has
// run. An override repeats the mark of the method that it overrides.
class LowerTier {
 public:
  struct Traits {
    Source source = Source::kSsd;  // What plans and statistics call the tier.
    // Others write to it and it evicts as it likes, so its index is only what was last heard. A
    // step asks it first and gives it one timeout in all, and what it fails to store fails no
    // Flush.
    bool shared = false;
    uint64_t min_read_bytes = 0;  // Smaller layers are read several at a time.
    uint64_t max_read_bytes = 0;  // Reads grow to this size where that delays nothing.
    int max_reads_in_flight = 1;  // The most reads that each link is given at once.
    uint64_t max_read_bytes_in_flight = UINT64_MAX;  // The same in bytes.
    int max_writes_in_flight = 1;          // The most writes that each link is given at once.
    int max_flush_writes_in_flight = 0;    // A higher limit on writes for when a Flush is waiting.
    double max_read_bytes_per_second = 0;  // The limit on all links together, or 0 for none.
    uint32_t host_slots_per_lease = 2;     // Queued writes hold at most one host slot in so many.
  };
  struct ReadRequest {
    Link& link;
    const Lease& slot;
    std::byte* image;  // Bytes [begin, end) of the block's image go to the same place in this one.
    uint64_t begin;
    uint64_t end;
    bool urgent;  // A step is waiting.
  };
  enum class Interest : uint8_t { kNone, kOverBudget, kWanted };
  enum class WriteOutcome : uint8_t { kWritten, kAlreadyThere, kFailed };
  using AskDone = std::function<void(const BlockKey& name, const BlockKey& key)>;
  using ReadDone = std::function<void(bool whole)>;
  using WriteDone = std::function<void(WriteOutcome)>;

  explicit LowerTier(Traits traits) : traits_(traits) {}
  virtual ~LowerTier() = default;
  LowerTier(const LowerTier&) = delete;
  LowerTier& operator=(const LowerTier&) = delete;

  const Traits& traits() const { return traits_; }
  std::deque<Link>& links() { return links_; }
  bool in_service() const RECKV_NEEDS_LOCK {
    return std::ranges::any_of(links_, &Link::in_service);
  }

  // Finding.
  std::optional<Location> Find(const BlockKey& key) RECKV_NEEDS_LOCK {
    for (Link& link : links_) {
      if (!link.in_service) continue;
      if (const std::optional<SlotId> slot = link.index.Find(key)) return Location{&link, *slot};
    }
    return std::nullopt;
  }
  // The name under which the tier keeps a slot's block.
  virtual BlockKey NameOf(const Lease& slot) const RECKV_NEEDS_LOCK { return slot.info().key; }
  // For a shared tier: starts bringing the index up to date on `blocks`. Gives the names that it
  // looks under, and calls `answered` for each.
  virtual std::vector<BlockKey> Ask(std::span<const BlockInfo> /*blocks*/,
                                    const AskDone& /*answered*/) RECKV_NEEDS_LOCK {
    return {};
  }

  // Loading.
  virtual void Read(const ReadRequest& request, ReadDone done) RECKV_NEEDS_LOCK = 0;
  // What was read has failed its checksum, and has been dropped from the index.
  virtual void ReportCorrupt(const BlockKey& /*name*/) RECKV_NEEDS_LOCK {}
  // A step has given up waiting for an answer about this block.
  virtual void ReportTimeout(const BlockKey& /*name*/) RECKV_NEEDS_LOCK {}
  // Called once in each timeout for as long as the link leaves requests of this kind unanswered.
  virtual void ReportSilence(Link& /*link*/, IoOp /*op*/) RECKV_NEEDS_LOCK {}

  // Accepting.
  virtual void NoteVisit(UserId /*user*/) RECKV_NEEDS_LOCK {}
  virtual Interest InterestIn(const BlockInfo& block, Time now) RECKV_NEEDS_LOCK = 0;
  // Starts storing the sealed `image` of the host slot `page` in a link that has a slot available,
  // and lists it there afterwards if Context::MayCopy(page). False if it declines after all.
  virtual bool Write(Link& link, const Lease& page, std::byte* image,
                     WriteDone done) RECKV_NEEDS_LOCK = 0;

  // Erasing and syncing. Only one Erase or Evict runs at a time.
  // Leaves no byte of the owners, including those of writes under way. A tier that is not shared
  // has had their blocks dropped from its indexes, and may keep any that it has listed since.
  virtual Status Erase(const Owners& owners, ErasedBlocks& erased) RECKV_MAY_YIELD = 0;
  // For a shared tier: lists no block of the owners until the next call.
  virtual void Withhold(const std::shared_ptr<const Owners>& /*owners*/) RECKV_MAY_YIELD {}
  // For a shared tier: sends no block from `until` on.
  virtual void AllowWrites(Time /*until*/) RECKV_NEEDS_LOCK {}
  // For a shared tier: waits for the writes that have begun.
  virtual void AwaitWrites() RECKV_MAY_YIELD {}
  // For a tier that is not shared: drops the owners' blocks, also from what a restart would find.
  virtual Status Evict(const Owners& /*owners*/) RECKV_MAY_YIELD { return {}; }
  virtual Status Sync() RECKV_MAY_YIELD { return {}; }
  // The cache is closing, and will write nothing more.
  virtual void Close() RECKV_MAY_YIELD {}

  // Each round of the control thread begins with Poll and ends with Submit. The tier rings
  // the scheduler's doorbell when there is something to poll.
  virtual void Poll(Time now) RECKV_NEEDS_LOCK = 0;
  virtual void Submit() RECKV_NEEDS_LOCK {}
  // Whether it needs rounds at each tick of Context::awake, although it has no read or write.
  virtual bool NeedsWatching() const RECKV_NEEDS_LOCK { return false; }
  // Whether something that its destructor cannot stop may still use host memory.
  virtual bool HasPendingIo() const { return false; }
  virtual void AddStats(CacheStats& /*stats*/) const RECKV_NEEDS_LOCK {}

 protected:
  std::deque<Link> links_;

 private:
  const Traits traits_;
};

struct LowerTierSetup {
  Context& context;
  const Platform& platform;
  EvictionPolicy policy;
  std::vector<std::span<std::byte>> host_memory;
  uint64_t blocks_in_memory;  // How many blocks the pools and the host can hold together.
  std::span<const std::filesystem::path> folders;  // The folders of ssd_cache_dir.
};

// Opens the folders of ssd_cache_dir, a link each, with the blocks that they already hold.
Result<std::unique_ptr<LowerTier>> OpenSsdTier(const LowerTierSetup& setup) RECKV_NEEDS_LOCK;
// Opens the store that remote_url names, as one link.
Result<std::unique_ptr<LowerTier>> OpenRemoteTier(const LowerTierSetup& setup);

}  // namespace reckv
