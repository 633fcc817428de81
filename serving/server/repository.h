// The models that are served, and the thread that swaps in their new versions.
#pragma once

#include <atomic>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"
#include "reckv/engine.h"
#include "serving/server/cache_set.h"
#include "serving/server/protocol.h"

namespace reckv::serving {

struct RepositorySettings {
  // One of the two is set.
  std::string model_dir;
  std::string repository;
  // The name of `model_dir`, or the repository's default model. Without one, a repository has a
  // default only while it holds a single model.
  std::string model_name;
  std::vector<std::string> reserved_names;
  bool no_cache = false;
  Options options;
  RankingOptions ranking_defaults;
};

// One version of one model.
struct ServedModel {
  ModelInfo info;
  std::shared_ptr<const Model> model;
  std::optional<KvCache> cache;
  Engine engine;
  const Options& options;
  size_t max_queued_requests = options.max_queued_requests;
};

// Keeps a version in service. Hold it only until the call's last request is submitted.
using ModelLease = std::shared_ptr<ServedModel>;

class Repository {
 public:
  explicit Repository(RepositorySettings settings)
      : settings_(std::move(settings)), caches_(settings_.options) {}
  ~Repository() { Close(); }

  // Loads the newest version that works of each model, and then keeps watch. Fails if none loads.
  Status Open();
  // Stops watching, and waits until every accepted request has ended.
  void Close();

  // Null if it is not served.
  ModelLease Find(const std::string& name) const;
  // Fails with kInvalidArgument if there is no default model, and with kUnavailable if it has no
  // version that loads.
  Result<ModelLease> FindDefault() const;
  std::vector<ModelLease> All() const;
  uint64_t load_failures() const { return load_failures_; }
  CacheSet& caches() { return caches_; }

 private:
  // A model folder as it was at one moment.
  struct Folder {
    std::string version;
    std::filesystem::path path;
    std::string stamp;  // Changes whenever its files do.

    bool operator==(const Folder&) const = default;
  };
  // By model, newest first. A model that has no version is not listed.
  using Listing = std::map<std::string, std::vector<Folder>>;

  struct Slot {
    Folder folder;
    std::unique_ptr<ServedModel> served;
    std::future<void> released;  // By its last lease.
  };

  // The last attempt to load a folder, which failed.
  struct Failure {
    std::string stamp;
    std::string message;
    Time retry_at;  // Unless the stamp changes before.
  };

  Result<Listing> List() const;
  void ChooseDefault(const Listing& listing);
  void Watch(const std::future<void>& stopped);
  // Tries the folders that are newer than the one served, and have not changed since `before`.
  Status Refresh(const std::string& name, const std::vector<Folder>& folders,
                 const Listing& before);
  void NoteFailure(const std::string& name, const Folder& folder, const Status& status,
                   Time started);
  // Puts a version in service. If that fails, the one before it stays.
  Status Load(const std::string& name, const Folder& folder);
  // Gives a model a new engine, with its shape's cache if `cached` and there is one. It returns
  // once the engine that it replaces has answered its requests and let go of its cache.
  Status Install(const std::string& name, const Folder& folder, std::shared_ptr<const Model> model,
                 bool cached);
  Status ReinstallAll(bool cached);
  // Opens the caches of the served models, and gives each model its own.
  Status AttachCaches();
  // Those of the served models, but for one.
  std::vector<KvLayout> Layouts(const std::string& except = "") const;

  const RepositorySettings settings_;
  CacheSet caches_;
  std::atomic<uint64_t> load_failures_ = 0;

  // Open's, and then the watcher's.
  std::map<std::string, Slot> slots_;
  std::map<std::filesystem::path, Failure> failures_;
  bool caching_ = false;   // Open first loads every model, so that it divides the sizes only once.
  bool detached_ = false;  // AttachCaches has failed, and the watcher keeps trying.

  mutable Mutex mutex_;
  std::map<std::string, ModelLease> leases_ ABSL_GUARDED_BY(mutex_);
  // The models that could be the default. There is a default only if this has one name.
  std::vector<std::string> default_names_ ABSL_GUARDED_BY(mutex_);
  std::promise<void> stop_;
  std::thread watcher_;
};

}  // namespace reckv::serving
