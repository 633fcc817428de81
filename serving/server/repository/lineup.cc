#include "serving/server/repository/lineup.h"

#include <algorithm>

namespace reckv::serving {
namespace {

// Each keeps its weights in memory.
constexpr size_t kMaxOldVersions = 2;

// Whether `old` can answer a call that was written for `newest`, and has a cache to answer from.
bool CanStandIn(const ServedModel& old, const ServedModel& newest) {
  const ModelDescription& one = old.model->description();
  const ModelDescription& other = newest.model->description();
  return old.cache && newest.cache && old.info.inputs == newest.info.inputs &&
         old.info.outputs == newest.info.outputs && one.context_tables == other.context_tables &&
         one.takes_actions == other.takes_actions;
}

}  // namespace

Lineup Lineup::Next(std::vector<ModelLease> served, Time until) const {
  Lineup next(std::move(served));
  std::vector<OldVersion> old = old_;
  next.serial_ = serial_;
  if (&next.newest() != &newest()) {
    if (!IsNewer(next.newest().info.version, newest().info.version) ||
        !CanStandIn(newest(), next.newest())) {
      return next;
    }
    old.push_back({served_.front(), next.serial_++, until});
  }
  for (const OldVersion& version : old) {
    next.old_.push_back(version);
    // Two sets of weights never answer under one name.
    const auto has_its_name = [&](const ModelLease& other) {
      return other != version.lease && other->info.version == version.lease->info.version;
    };
    if (std::ranges::any_of(next.served_, has_its_name)) next.old_.clear();
  }
  if (next.old_.size() > kMaxOldVersions) next.old_.erase(next.old_.begin());
  if (!next.old_.empty()) next.rollout_ = rollout_ ? rollout_ : std::make_shared<Rollout>();
  return next.WithoutExpired().value_or(next);
}

std::optional<Lineup> Lineup::WithoutExpired() const {
  const std::span<const OldVersion> old = Unexpired();
  if (old.size() == old_.size()) return std::nullopt;
  Lineup next = *this;
  next.old_.assign(old.begin(), old.end());
  if (old.empty()) next.rollout_ = nullptr;
  return next;
}

std::span<const Lineup::OldVersion> Lineup::Unexpired() const {
  const auto expired = [](const OldVersion& version) {
    return std::chrono::steady_clock::now() >= version.until ||
           !version.lease->model->CheckHealth().ok();
  };
  return {std::find_if(old_.rbegin(), old_.rend(), expired).base(), old_.end()};
}

std::vector<ModelLease> Lineup::All() const {
  std::vector<ModelLease> all = served_;
  for (const OldVersion& version : old_) {
    if (std::ranges::count(served_, version.lease) == 0) all.push_back(version.lease);
  }
  return all;
}

std::vector<Rollout::Version> Lineup::RolloutVersions(std::span<const OldVersion> old) const {
  std::vector<Rollout::Version> versions;
  for (const OldVersion& version : old)
    versions.push_back({&version.lease->engine, version.serial});
  versions.push_back({&served_.front()->engine, serial_});
  return versions;
}

ModelLease Lineup::Route(std::span<const Request> requests, Time arrived) const {
  const std::span<const OldVersion> old = Unexpired();
  if (old.empty()) return served_.front();
  const size_t index = rollout_->Route(RolloutVersions(old), requests, arrived);
  return index < old.size() ? old[index].lease : served_.front();
}

Status Lineup::Prefetch(Request request, Time arrived) const {
  const std::span<const OldVersion> old = Unexpired();
  if (old.empty()) return served_.front()->engine.Prefetch(std::move(request), arrived);
  return rollout_->Prefetch(RolloutVersions(old), std::move(request), arrived);
}

}  // namespace reckv::serving
