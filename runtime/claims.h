// Grants batches their pages, and takes them back, publishing what was computed in them.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "runtime/claim.h"
#include "runtime/downloader.h"
#include "runtime/lookup.h"
#include "runtime/stage.h"

namespace reckv {

class Claims final : public Stage {
 public:
  using Handle = std::list<Claim>::iterator;

  Claims(const Options& options, Tiers& tiers, SsdReader& reader, RemoteReader& remote,
         Uploader& uploader, Downloader& downloader, WriteAdmission& admission);

  std::vector<BlockInfo> Missing(const Claim& claim) const {
    return lookup_.Missing(claim, lookup_.ChooseGpu(claim, open_steps_));
  }
  // Leases all the pages of `claim`, starts its loads and takes it over. Or, if the pool has no
  // room now, does none of that.
  std::optional<Handle> TryGrant(Claim& claim, const BeginOptions& begin);

  // Lets go of some cached pages, which `fences` may still be reading, to compute them instead.
  void GiveUp(Handle claim, std::span<const size_t> pages, std::vector<FencePtr> fences);
  // Leases fresh pages in their place, all or none.
  bool TryReplace(Handle claim, std::span<const size_t> pages);

  // The pages are released, and if `committed` published, once the fences are reached.
  void End(Handle claim, bool committed, std::vector<FencePtr> fences);
  // Does that for the claims whose time has come.
  void Settle();

  // No step that has begun will publish a block of this user.
  void Void(UserId user);
  uint64_t LeasedPages() const;
  // Commits stay open here until their blocks are published.
  const Ledger& commits() const { return commits_; }
  // Whether any call since the last has left the transfer thread something to do.
  bool TakeWakeUp() { return std::exchange(wake_up_, false); }

  bool Prepare(Time now) override;
  Duration Rest(Time now) const override;

 private:
  void LeaveUpload(Claim::Page& page);
  void Publish(Claim& claim, const Claim::Line& line);

  Tiers& tiers_;
  SsdReader& reader_;
  RemoteReader& remote_;
  Uploader& uploader_;
  Downloader& downloader_;
  WriteAdmission& admission_;
  const Lookup lookup_;
  std::list<Claim> open_;
  std::list<Claim> ending_;
  std::vector<int> open_steps_;  // By device.
  Ledger commits_;
  bool wake_up_ = false;
};

}  // namespace reckv
