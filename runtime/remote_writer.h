// Writes host pages through to the remote tier in the background. It first looks whether the store
// has a block, which costs far less than sending it. Without a remote tier it wants nothing.
#pragma once

#include <list>
#include <vector>

#include "runtime/backlog.h"
#include "runtime/remote_reader.h"
#include "runtime/stage.h"
#include "runtime/tiers.h"

namespace reckv {

class RemoteWriter final : public Stage {
 public:
  RemoteWriter(Tiers& tiers, const RemoteReader& reader);

  const Backlog& backlog() const { return backlog_; }

  // Whether the store may lack the block, and would take it now.
  bool Wants(const BlockKey& key, Time now) const;
  void Offer(SlotId host_slot) { backlog_.Offer(host_slot); }

  // While paused, no write starts. Pauses nest.
  void Pause() { ++pauses_; }
  void Resume() { --pauses_; }
  // The store ends each of them in bounded time.
  size_t writes_under_way() const { return writes_.size(); }

  bool Prepare(Time now) override;
  void Run() override;
  void Finish(Time now) override;
  Duration Rest(Time /*now*/) const override { return kIdle; }

 private:
  struct Write {
    Backlog::Job job;
    BlockInfo info;
    std::byte* image;
    bool needs_seal = false;
  };
  using Writes = std::list<Write>;

  void Looked(Writes::iterator write, RemoteOutcome outcome);
  void End(Writes::iterator write, bool stored);

  Tiers& tiers_;
  const RemoteReader& reader_;
  const size_t depth_;
  Backlog backlog_;
  Writes writes_;
  std::vector<Writes::iterator> unsent_;
  int pauses_ = 0;
};

}  // namespace reckv
