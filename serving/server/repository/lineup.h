// The versions that answer for one model, and which of them answers a call.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/time.h"
#include "reckv/engine.h"
#include "serving/rollout.h"
#include "serving/server/protocol.h"
#include "serving/server/repository/listing.h"

namespace reckv::serving {

struct LoadedVersion {
  VersionFolder folder;
  std::shared_ptr<const Model> model;
};

// One version of one model, with its engine.
struct ServedModel : LoadedVersion {
  ModelInfo info;
  std::optional<KvCache> cache;
  Engine engine;
  const Options& options;
};

// Keeps a version in service. Hold it only until the call's last request is submitted.
using ModelLease = std::shared_ptr<ServedModel>;

// It never changes, so any thread may use it. It holds a lease on each of its versions.
class Lineup {
 public:
  // `served` is not empty, and has the newest first.
  explicit Lineup(std::vector<ModelLease> served) : served_(std::move(served)) {}

  // The lineup that follows this one. If its newest version is a newer one, this one's newest goes
  // on answering its own users `until` that time, if it can.
  Lineup Next(std::vector<ModelLease> served, Time until) const;
  // Gives nothing if every old version may still answer.
  std::optional<Lineup> WithoutExpired() const;

  // The versions that a call may name.
  std::span<const ModelLease> served() const { return served_; }
  const ServedModel& newest() const { return *served_.front(); }
  // Those, and then the old versions that only answer calls which name none.
  std::vector<ModelLease> All() const;

  // Both are for a call that names no version. Route gives the one version that answers it.
  ModelLease Route(std::span<const Request> requests, Time arrived) const;
  Status Prefetch(Request request, Time arrived) const;

 private:
  struct OldVersion {
    ModelLease lease;
    uint64_t serial;
    Time until;
  };

  // The end of `old_` that may still answer. A version's end is also that of all before it, so that
  // no user moves back.
  std::span<const OldVersion> Unexpired() const;
  // Gives `old`, and then the newest version.
  std::vector<Rollout::Version> RolloutVersions(std::span<const OldVersion> old) const;

  std::vector<ModelLease> served_;
  uint64_t serial_ = 1;               // That of the newest version.
  std::vector<OldVersion> old_;       // Oldest first.
  std::shared_ptr<Rollout> rollout_;  // It is null if `old_` is empty.
};

using SharedLineup = std::shared_ptr<const Lineup>;

}  // namespace reckv::serving
