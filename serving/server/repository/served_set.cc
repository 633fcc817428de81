#include "serving/server/repository/served_set.h"

#include <malloc.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/status.h"
#include "serving/server/repository/model_parameters.h"

namespace reckv::serving {
namespace {

std::vector<LoadedVersion> VersionsOf(std::span<const ModelLease> leases) {
  std::vector<LoadedVersion> versions;
  for (const ModelLease& lease : leases) versions.push_back({lease->folder, lease->model});
  return versions;
}

}  // namespace

Status ServedSet::OpenCaches() {
  caching_ = detached_ = true;
  if (!caches_.Holds(Layouts())) {
    RECKV_RETURN_IF_ERROR(ReinstallAll(/*cached=*/false));
    RECKV_RETURN_IF_ERROR(caches_.Divide(Layouts()));
  }
  RECKV_RETURN_IF_ERROR(ReinstallAll(/*cached=*/true));
  detached_ = false;
  return {};
}

Status ServedSet::Serve(const std::string& name, std::span<const LoadedVersion> versions) {
  if (!caching_) return Install(name, versions, /*cached=*/false);
  std::vector<KvLayout> layouts = Layouts(/*except=*/name);
  for (const LoadedVersion& version : versions) layouts.push_back(version.model->kv_layout());
  if (caches_.Holds(layouts)) return Install(name, versions, /*cached=*/true);

  // The sizes are totals, so the old caches close before the new ones open. Meanwhile every model
  // answers without one, which ends any rollout.
  detached_ = true;
  Status status = ReinstallAll(/*cached=*/false);
  // A version that is new here stays out if there is no cache for it.
  const auto is_new = [served = Served(name)](const LoadedVersion& version) {
    return std::ranges::count(served, version.model, &LoadedVersion::model) == 0;
  };
  if (status.ok() && std::ranges::any_of(versions, is_new)) status = caches_.Divide(layouts);
  if (status.ok()) status = Install(name, versions, /*cached=*/false);
  if (const Status opened = OpenCaches(); !opened.ok()) {
    LogWarning("serving without a cache until this is mended: %s", opened.message());
    // The new version is not to blame, and so is tried again.
    if (!status.ok()) return Unavailable("%s", status.message());
  }
  return status;
}

Status ServedSet::Install(const std::string& name, std::span<const LoadedVersion> versions,
                          bool cached) {
  const auto publish = [&]() -> Status {
    const SharedLineup before = Find(name);
    const std::vector<ModelLease> running = before ? before->All() : std::vector<ModelLease>();
    std::vector<ModelLease> served;
    for (const LoadedVersion& version : versions) {
      const auto found = std::ranges::find_if(running, [&](const ModelLease& lease) {
        return lease->model == version.model && lease->cache.has_value() == cached;
      });
      RECKV_ASSIGN_OR_RETURN(served.emplace_back(),
                             found != running.end() ? *found : Start(name, version, cached));
    }
    const Time until = std::chrono::steady_clock::now() + FromSeconds(options_.rollout_s);
    Publish(name, before ? before->Next(std::move(served), until) : Lineup(std::move(served)));
    return {};
  };
  const Status status = publish();
  StopUnused();
  return status;
}

Status ServedSet::ReinstallAll(bool cached) {
  for (const std::string& name : Names())
    RECKV_RETURN_IF_ERROR(Install(name, Served(name), cached));
  return {};
}

Result<ModelLease> ServedSet::Start(const std::string& name, const LoadedVersion& version,
                                    bool cached) {
  const Model& model = *version.model;
  std::optional<KvCache> cache = cached ? caches_.Share(model.kv_layout()) : std::nullopt;
  RECKV_ASSIGN_OR_RETURN(Engine engine, Engine::Start(model, cache ? &*cache : nullptr, options_));
  auto served = std::make_unique<ServedModel>(
      ServedModel{version, DescribeTensors(name, version.folder.version, model.description()),
                  std::move(cache), std::move(engine), options_});
  served->info.parameters = DescribeParameters(model, options_);
  const auto released = std::make_shared<std::promise<void>>();
  ModelLease lease(served.get(), [released](ServedModel*) { released->set_value(); });
  running_.push_back({std::move(served), released->get_future()});
  return lease;
}

void ServedSet::Publish(const std::string& name, Lineup lineup) {
  SharedLineup shared = std::make_shared<const Lineup>(std::move(lineup));
  const MutexLock lock(mutex_);
  lineups_[name].swap(shared);
}

void ServedSet::StopUnused() {
  std::set<const ServedModel*> used;
  for (const auto& [name, lineup] : All()) {
    for (const ModelLease& lease : lineup->All()) used.insert(lease.get());
  }
  const size_t stopped = running_.remove_if([&](const Running& running) {
    if (used.contains(running.served.get())) return false;
    running.released.wait();
    if (!running.served->cache) return true;
    const KvLayout& layout = running.served->model->kv_layout();
    std::erase_if(leftovers_, [&](const Leftover& other) { return other.layout == layout; });
    leftovers_.push_back(
        {layout, std::chrono::steady_clock::now() + FromSeconds(options_.rollout_s)});
    return true;  // Its engine first answers what it has accepted.
  });
  if (stopped > 0) malloc_trim(0);
}

void ServedSet::Maintain() {
  if (detached_) static_cast<void>(OpenCaches());
  for (const auto& [name, lineup] : All()) {
    if (std::optional<Lineup> next = lineup->WithoutExpired()) Publish(name, *std::move(next));
  }
  StopUnused();
  RetireLeftovers();
}

void ServedSet::RetireLeftovers() {
  std::erase_if(leftovers_, [&](const Leftover& leftover) {
    if (std::chrono::steady_clock::now() < leftover.retire_at) return false;
    // Versions that differ only in their heads or their rows have one layout, and share blocks.
    const bool in_use = std::ranges::any_of(running_, [&](const Running& running) {
      return running.served->model->kv_layout() == leftover.layout;
    });
    if (in_use) return true;
    if (std::optional<KvCache> cache = caches_.Share(leftover.layout)) cache->Retire();
    return true;
  });
}

void ServedSet::Close() {
  for (const Running& running : running_) running.served->engine.Close();
}

std::vector<KvLayout> ServedSet::Layouts(const std::string& except) const {
  std::vector<KvLayout> layouts;
  for (const auto& [name, lineup] : All()) {
    if (name == except) continue;
    for (const ModelLease& lease : lineup->served()) layouts.push_back(lease->model->kv_layout());
  }
  return layouts;
}

std::vector<std::string> ServedSet::Names() const {
  std::vector<std::string> names;
  for (const auto& [name, lineup] : All()) names.push_back(name);
  return names;
}

std::vector<LoadedVersion> ServedSet::Served(const std::string& name) const {
  const SharedLineup lineup = Find(name);
  return lineup ? VersionsOf(lineup->served()) : std::vector<LoadedVersion>();
}

std::vector<LoadedVersion> ServedSet::Loaded(const std::string& name) const {
  const SharedLineup lineup = Find(name);
  return lineup ? VersionsOf(lineup->All()) : std::vector<LoadedVersion>();
}

SharedLineup ServedSet::Find(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = lineups_.find(name);
  return found == lineups_.end() ? nullptr : found->second;
}

std::map<std::string, SharedLineup> ServedSet::All() const {
  const MutexLock lock(mutex_);
  return lineups_;
}

}  // namespace reckv::serving
