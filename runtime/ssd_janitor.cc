#include "runtime/ssd_janitor.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace reckv {
namespace {

using Pass = Chore::Pass;

constexpr size_t kDepth = 8;

size_t OperationsIn(const Chore& chore) {
  return chore.passes.front() == Pass::kSync ? 1 : chore.slots.size();
}

}  // namespace

SsdJanitor::SsdJanitor(Tiers& tiers, Duration patience)
    : tiers_(tiers), patience_(patience), chores_(tiers.ssds.size()) {}

template <typename Wanted>
Chores SsdJanitor::Add(const std::deque<Pass>& passes, Wanted wanted) {
  Chores added;
  for (size_t folder = 0; folder < chores_.size(); ++folder) {
    SsdTier& ssd = tiers_.ssds[folder];
    const auto& chore = added.emplace_back(std::make_shared<Chore>());
    for (uint32_t slot = 0; slot < ssd.index.capacity(); ++slot) {
      if (wanted(ssd.states[slot], ssd.index.info(SlotId{slot}).owner)) {
        chore->slots.push_back(ssd.index.Acquire(SlotId{slot}));
      }
    }
    // Even with no slots there is a sync, for the write that may have replaced the owner's bytes.
    chore->passes = chore->slots.empty() ? std::deque{Pass::kSync} : passes;
    chores_[folder].push_back(chore);
  }
  return added;
}

Chores SsdJanitor::Sync() {
  Chores syncs;
  for (size_t folder = 0; folder < chores_.size(); ++folder) {
    if (!tiers_.ssds[folder].health.in_service() && tiers_.AnySsdInService()) continue;
    syncs.push_back(std::make_shared<Chore>(Chore{.passes = {Pass::kSync}}));
    chores_[folder].push_back(syncs.back());
  }
  return syncs;
}

Chores SsdJanitor::Unlist(std::optional<UserId> owner) {
  return Add({Pass::kUnlist, Pass::kSync}, [&](SlotState state, UserId its_owner) {
    return state == SlotState::kBlock && owner.value_or(its_owner) == its_owner;
  });
}

Chores SsdJanitor::Erase(UserId owner) {
  return Add({Pass::kErase, Pass::kSync, Pass::kVacate, Pass::kSync}, [&](SlotState state,
                                                                          UserId its_owner) {
    return state == SlotState::kMixed || (state != SlotState::kEmpty && its_owner == owner);
  });
}

bool SsdJanitor::Prepare(Time now) {
  for (size_t folder = 0; folder < chores_.size(); ++folder) {
    for (auto& queue = chores_[folder]; !queue.empty(); queue.pop_front()) {
      Advance(folder, queue.front(), now);
      if (!queue.front()->outcome) break;
    }
  }
  return false;
}

void SsdJanitor::Advance(size_t folder, const std::shared_ptr<Chore>& chore, Time now) {
  SsdTier& ssd = tiers_.ssds[folder];
  const auto end = [&](Status outcome) {
    chore->outcome = std::move(outcome);
    chore->slots.clear();  // An operation still in flight has a lease of its own.
  };
  const auto fail = [&](const std::string& cause) {
    end(Unavailable("SSD cache folder '%s' %s; check its disk, then try again",
                    ssd.store.files().folder().string(), cause));
  };
  if (!chore->last_progress) chore->last_progress = now;
  if (!ssd.health.in_service()) return fail("is out of service");
  if (chore->error != 0) return fail("failed a write (" + ErrnoText(chore->error) + ")");
  if (now - *chore->last_progress > patience_) {
    tiers_.NoteIo(ssd, IoOp::kWrite, ETIMEDOUT);
    return fail("does not answer");
  }

  if (chore->ended == OperationsIn(*chore)) {
    chore->passes.pop_front();
    chore->started = chore->ended = 0;
    if (chore->passes.empty()) return end({});
  }
  while (chore->started < OperationsIn(*chore) && chore->started - chore->ended < kDepth) {
    const bool erasing = chore->passes.front() == Pass::kErase;
    if (erasing && ssd.index.leases(chore->slots[chore->started].slot()) > 1) break;
    Start(ssd, chore);
    ++chore->started;
  }
}

void SsdJanitor::Start(SsdTier& ssd, const std::shared_ptr<Chore>& chore) {
  const Pass pass = chore->passes.front();
  const auto lease = std::make_shared<Lease>();
  if (pass != Pass::kSync) *lease = chore->slots[chore->started].Share();
  IoCallback done = [this, &ssd, chore, pass, lease](int error) {
    tiers_.NoteIo(ssd, IoOp::kWrite, error);
    ++chore->ended;
    chore->last_progress = tiers_.clock.Now();
    if (error != 0) {
      chore->error = error;
    } else if (pass == Pass::kUnlist || pass == Pass::kVacate) {
      ssd.states[Index(lease->slot())] =
          pass == Pass::kUnlist ? SlotState::kDropped : SlotState::kEmpty;
    }
  };
  switch (pass) {
    case Pass::kUnlist:
      return ssd.store.Unlist(lease->slot(), lease->info(), std::move(done));
    case Pass::kErase:
      return ssd.store.Erase(lease->slot(), std::move(done));
    case Pass::kVacate:
      return ssd.store.Vacate(lease->slot(), std::move(done));
    case Pass::kSync:
      return ssd.store.Sync(std::move(done));
  }
}

Duration SsdJanitor::Rest(Time /*now*/) const {
  return std::ranges::all_of(chores_, [](const auto& queue) { return queue.empty(); }) ? kIdle
                                                                                       : kDiskWatch;
}

}  // namespace reckv
