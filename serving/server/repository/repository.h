// Watches the model folders, and decides which of their versions are served.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"
#include "serving/server/periodic_task.h"
#include "serving/server/protocol.h"
#include "serving/server/repository/index.h"
#include "serving/server/repository/listing.h"
#include "serving/server/repository/served_set.h"

namespace reckv::serving {

class ListEraser;

struct RepositorySettings {
  // One of the two is set.
  std::string model_dir;
  std::vector<std::string> repositories;
  // The name of `model_dir`, or the repositories' default model. Without one, they have a default
  // only while they hold a single model.
  std::string model_name;
  std::vector<std::string> reserved_names;
  bool no_cache = false;
  std::string forget_file;
  Options options;
  RankingOptions ranking_defaults;
};

// One thread calls Open, Close and Flush. Any thread may call the rest, at any time.
class Repository {
 public:
  explicit Repository(RepositorySettings settings);
  ~Repository();

  // Is told what is `missing`. It gives true to look again, after it has waited for the `pause`.
  using AwaitModel = std::function<Result<bool>(const Status& missing, Duration pause)>;

  // Loads the versions that each model's policy chooses, and then keeps watch. While none loads,
  // `await` decides: Open gives its error, or false if it gives up.
  Result<bool> Open(const AwaitModel& await);
  // Stops watching, and waits until every accepted request has ended.
  void Close();
  // Call it last. It flushes the caches, and then brings the erasures up to date.
  Status Flush();

  const ServedSet& served() const { return served_; }
  // Fails with kInvalidArgument if there is no default model, and with kUnavailable if it has no
  // version that loads.
  Result<SharedLineup> FindDefault() const;
  // Everything that is in service, and everything that was found and is not.
  std::vector<IndexEntry> Index() const { return index_.List(served_); }
  uint64_t load_failures() const { return load_failures_; }
  const Options& options() const { return settings_.options; }
  CacheSet& caches() { return served_.caches(); }

 private:
  // The last attempt to load a folder, which failed.
  struct Failure {
    std::string stamp;
    Status status;
    Time retry_at;  // Unless the stamp changes before.
  };

  Listing List() const;
  Status CheckHasModel(const Listing& listing) const;
  void ChooseDefault(const Listing& listing);
  // Acts on what has not changed since `before`, so that a copy under way is left alone.
  void Refresh(const Listing& listing, const Listing& before);
  void RefreshModel(const std::string& name, const ModelFolder& model, const ModelFolder& before);
  // Loads what `policy` chooses among `folders`. Gives none if that must wait for a folder that
  // is not among the `settled`.
  std::vector<LoadedVersion> Choose(const std::string& name, const VersionPolicy& policy,
                                    std::span<const VersionFolder> folders,
                                    std::span<const VersionFolder> settled);
  void Serve(const std::string& name, std::span<const LoadedVersion> chosen);
  // Gives null if the folder does not load, or did not when it was last tried.
  std::shared_ptr<const Model> TryLoading(const std::string& name, const VersionFolder& folder);
  Result<Model> Load(const std::string& name, const VersionFolder& folder) const;
  void NoteFailure(const VersionFolder& folder, const Status& status, Time started);
  const Failure* FailureOf(const VersionFolder& folder) const;
  // Says why each version is not served, or not from its present files.
  std::vector<Skipped> ExplainVersions(const std::string& name, const ModelFolder& model) const;

  const RepositorySettings settings_;
  ServedSet served_;
  std::unique_ptr<ListEraser> eraser_;  // It is null without a forget file.
  RepositoryIndex index_;
  std::atomic<uint64_t> load_failures_ = 0;
  std::map<std::filesystem::path, Failure> failures_;  // Open's, and then the watcher's.

  mutable Mutex mutex_;
  // The models that could be the default. There is a default only if this has one name.
  std::set<std::string> default_names_ ABSL_GUARDED_BY(mutex_);
  std::optional<PeriodicTask> watcher_;
};

}  // namespace reckv::serving
