#include "serving/server/repository/index.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace reckv::serving {

void RepositoryIndex::Set(const std::string& name, const std::vector<Skipped>& skipped) {
  Notes before = {{}, skipped};
  {
    const MutexLock lock(mutex_);
    std::swap(notes_[name], before);
  }
  for (const Skipped& one : skipped) {
    if (std::ranges::count(before.skipped, one) > 0) continue;
    if (one.version.empty()) {
      LogWarning("%s: %s", name, one.reason);
    } else if (one.by_policy) {
      LogInfo("passing over version %s of %s: %s", one.version, name, one.reason);
    } else {
      LogWarning("not serving version %s of %s: %s", one.version, name, one.reason);
    }
  }
}

void RepositoryIndex::SetLoading(const std::string& name, const std::string& version) {
  const MutexLock lock(mutex_);
  notes_[name].loading.push_back(version);
}

void RepositoryIndex::Prune(const Listing& listing) {
  const MutexLock lock(mutex_);
  std::erase_if(notes_, [&](const auto& notes) {
    return !listing.models.contains(notes.first) && !listing.unreadable.contains(notes.first);
  });
}

std::vector<IndexEntry> RepositoryIndex::List(const ServedSet& served) const {
  std::vector<IndexEntry> index;
  for (const auto& [name, lineup] : served.All()) {
    for (const ModelLease& lease : lineup->All()) {
      IndexEntry& entry = index.emplace_back(IndexEntry{name, lease->info.version});
      if (std::ranges::count(lineup->served(), lease) == 0) {
        entry.state = ModelState::kUnloading;
        entry.reason = Formatted(
            "version %s is taking its users over, within --rollout-s; no call can name it any more",
            lineup->newest().info.version);
      } else if (const Status health = lease->model->CheckHealth(); !health.ok()) {
        entry.state = ModelState::kUnavailable;
        entry.reason = health.message();
      }
    }
  }
  // A version has one entry. If it is served from files that have since been spoiled, it is ready
  // and has a reason too.
  const auto add = [&](IndexEntry entry, bool is_fault) {
    const auto same = std::ranges::find_if(index, [&](const IndexEntry& other) {
      return other.name == entry.name && other.version == entry.version;
    });
    if (same == index.end() || entry.version.empty()) {
      index.push_back(std::move(entry));
    } else if (is_fault && same->state == ModelState::kReady) {
      same->reason = std::move(entry.reason);
    }
  };
  const MutexLock lock(mutex_);
  for (const auto& [name, notes] : notes_) {
    for (const std::string& version : notes.loading)
      add({name, version, ModelState::kLoading}, false);
    for (const Skipped& one : notes.skipped)
      add({name, one.version, ModelState::kUnavailable, one.reason}, !one.by_policy);
  }
  return index;
}

}  // namespace reckv::serving
