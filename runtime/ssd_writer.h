// Writes host pages through to the SSD in the background, striped over the folders in service.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "runtime/backlog.h"
#include "runtime/ssd_reader.h"
#include "runtime/stage.h"
#include "runtime/tiers.h"
#include "runtime/write_admission.h"

namespace reckv {

class SsdWriter final : public Stage {
 public:
  // A write that takes longer than `patience` is given up and counted against its folder.
  SsdWriter(Tiers& tiers, const SsdReader& reader, const Options& options, Duration patience);

  WriteAdmission& admission() { return admission_; }
  const Backlog& backlog() const { return backlog_; }

  // Whether a block of `owner` that the SSD lacks would be written now.
  bool Wants(UserId owner, Time now) const;
  void Offer(SlotId host_slot) { backlog_.Offer(host_slot); }

  // While paused, no write starts. Pauses nest.
  void Pause() { ++pauses_; }
  void Resume() { --pauses_; }
  // Writes that have started and have neither ended nor been given up.
  size_t writes_under_way() const;
  uint64_t failed_writes() const { return failed_writes_; }

  bool Prepare(Time now) override;
  void Run() override;
  void Finish(Time now) override;
  Duration Rest(Time now) const override;

 private:
  struct Write {
    std::optional<Backlog::Job> job;  // Gone once the write is given up,
    Lease page;                       // but the kernel may still read this.
    Lease slot;
    size_t folder;
    BlockInfo info;
    std::byte* image;
    bool needs_seal;
    Time started;
  };
  using Writes = std::list<Write>;

  bool HasRoom(size_t folder) const;
  std::optional<size_t> NextFolder();
  void GiveUpOnLateWrites(Time now);
  void Ended(Writes::iterator write, int error);

  Tiers& tiers_;
  const SsdReader& reader_;
  const Duration patience_;
  const int depth_;
  WriteAdmission admission_;
  Backlog backlog_;
  Writes writes_;
  std::vector<Writes::iterator> unsealed_;
  std::vector<int> writes_in_folder_;
  size_t next_folder_ = 0;
  int pauses_ = 0;
  uint64_t failed_writes_ = 0;
};

}  // namespace reckv
