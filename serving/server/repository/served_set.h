// The versions that are in service, with their engines and their caches.
#pragma once

#include <future>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "serving/server/repository/cache_set.h"
#include "serving/server/repository/lineup.h"

namespace reckv::serving {

// Any thread may call the const methods, and caches(). One thread at a time calls the rest, and
// must hold no lineup or lease meanwhile: a call returns once the versions that it took out of
// service have answered their requests.
class ServedSet {
 public:
  // `options` must outlive it.
  explicit ServedSet(const Options& options) : options_(options), caches_(options) {}

  // Until this is called, versions are served without a cache. So a server can first load all its
  // models, and divide the sizes only once.
  Status OpenCaches();
  // Serves these versions of a model, of which there is at least one, newest first. If that fails,
  // the ones before them stay.
  Status Serve(const std::string& name, std::span<const LoadedVersion> versions);
  // Ends the rollouts whose time is up, retires old blocks, and tries again to open caches that
  // failed to. Call it every second or so.
  void Maintain();
  // Waits until every accepted request has ended.
  void Close();

  std::vector<std::string> Names() const;
  std::vector<LoadedVersion> Served(const std::string& name) const;
  // These include the old versions of a rollout.
  std::vector<LoadedVersion> Loaded(const std::string& name) const;

  // Null if the model is not served.
  SharedLineup Find(const std::string& name) const;
  std::map<std::string, SharedLineup> All() const;
  CacheSet& caches() { return caches_; }

 private:
  struct Running {
    std::unique_ptr<ServedModel> served;
    std::future<void> released;  // By its last lease.
  };
  // The blocks of a version that has left service, and when a rollback will have become unlikely.
  struct Leftover {
    KvLayout layout;
    Time retire_at;
  };

  // Gives each version an engine, with its shape's cache if `cached`, unless it has such a one.
  Status Install(const std::string& name, std::span<const LoadedVersion> versions, bool cached);
  Status ReinstallAll(bool cached);
  Result<ModelLease> Start(const std::string& name, const LoadedVersion& version, bool cached);
  void Publish(const std::string& name, Lineup lineup);
  // Stops the engines that are in no lineup.
  void StopUnused();
  void RetireLeftovers();
  // Those of the served versions, but for one model's.
  std::vector<KvLayout> Layouts(const std::string& except = "") const;

  const Options& options_;
  CacheSet caches_;
  bool caching_ = false;
  bool detached_ = false;  // The caches should be open and in use, and may not be.
  std::list<Running> running_;
  std::vector<Leftover> leftovers_;

  mutable Mutex mutex_;
  std::map<std::string, SharedLineup> lineups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
