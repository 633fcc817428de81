#include "serving/server/repository.h"

#include <malloc.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "reckv/ssd_folder.h"
#include "serving/server/hstu_tensors.h"

namespace reckv::serving {
namespace {

namespace fs = std::filesystem;

// A folder is loaded once it has looked the same twice, so that a copy under way is left alone.
constexpr auto kPollInterval = std::chrono::milliseconds(500);
// A load that may work another time is repeated after so many times its own duration.
constexpr int kRetryPauseFactor = 10;

std::string StampOf(const fs::path& folder) {
  std::string stamp;
  for (const char* name : {"config.json", "model.safetensors"}) {
    struct stat file {};
    stat((folder / name).c_str(), &file);  // A missing file leaves zeros.
    absl::StrAppend(&stamp, file.st_ino, ":", file.st_size, ":", file.st_ctim.tv_sec, ".",
                    file.st_ctim.tv_nsec, " ");
  }
  return stamp;
}

std::vector<std::string> Subfolders(const fs::path& folder, std::error_code& error) {
  std::vector<std::string> names;
  for (fs::directory_iterator child(folder, error), end; child != end; child.increment(error)) {
    std::error_code ignored;
    const std::string name = child->path().filename();
    if (child->is_directory(ignored) && !name.starts_with('.')) names.push_back(name);
  }
  return names;
}

// A name goes into URLs, JSON and labels.
bool IsPlainName(const std::string& name) {
  return std::ranges::all_of(name, [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '_' || letter == '-' || letter == '.';
  });
}

bool IsVersion(const std::string& name) {
  return std::ranges::all_of(name, absl::ascii_isdigit) && (name == "0" || name.front() != '0');
}

}  // namespace

Result<Repository::Listing> Repository::List() const {
  if (!settings_.model_dir.empty())
    return Listing{
        {settings_.model_name, {{"1", settings_.model_dir, StampOf(settings_.model_dir)}}}};
  const fs::path root = settings_.repository;
  Listing listing;
  std::error_code error;
  for (const std::string& name : Subfolders(root, error)) {
    std::error_code ignored;
    std::vector<std::string> versions = Subfolders(root / name, ignored);
    std::erase_if(versions, [](const std::string& version) { return !IsVersion(version); });
    std::ranges::sort(versions, std::greater(), [](const std::string& version) {
      return std::pair(version.size(), version);
    });
    for (const std::string& version : versions) {
      const fs::path path = root / name / version;
      listing[name].push_back({version, path, StampOf(path)});
    }
  }
  if (!error) return listing;
  return InvalidArgument("cannot list %s: %s; name a folder that has NAME/VERSION/ in it",
                         settings_.repository, error.message());
}

Status Repository::Open() {
  RECKV_ASSIGN_OR_RETURN(const Listing listing, List());
  Status failure = InvalidArgument(
      "%s has no model; put one in NAME/VERSION/, such as ranker/1/, or use --model-dir",
      settings_.repository);
  for (const auto& [name, folders] : listing) {
    if (Status status = Refresh(name, folders, listing); !status.ok()) failure = std::move(status);
  }
  if (slots_.empty()) return failure;
  if (!settings_.model_name.empty() && !listing.contains(settings_.model_name)) {
    return InvalidArgument("--model-name is %s, which is not in %s; name one of its models",
                           Quote(settings_.model_name), settings_.repository);
  }
  caching_ = !settings_.no_cache;
  if (caching_) RECKV_RETURN_IF_ERROR(AttachCaches());
  ChooseDefault(listing);
  watcher_ = std::thread(&Repository::Watch, this, stop_.get_future());
  return {};
}

// Every model counts that has a version, even one that does not load, or that is still served. So
// no other becomes the default while a model is being replaced.
void Repository::ChooseDefault(const Listing& listing) {
  std::vector<std::string> names;
  for (const auto& [name, folders] : listing) names.push_back(name);
  for (const auto& [name, slot] : slots_) {
    if (!listing.contains(name)) names.push_back(name);
  }
  if (!settings_.model_name.empty()) names = {settings_.model_name};
  {
    const MutexLock lock(mutex_);
    if (std::exchange(default_names_, names) == names) return;
  }
  if (names.size() > 1) LogWarning("%s", FindDefault().status().message());
}

void Repository::Close() {
  if (watcher_.joinable()) {
    stop_.set_value();
    watcher_.join();
  }
  for (auto& [name, slot] : slots_) slot.served->engine.Close();
}

void Repository::Watch(const std::future<void>& stopped) {
  Listing before;
  do {
    try {
      if (detached_) static_cast<void>(AttachCaches());
      // A repository that has gone, as a mount may for a moment, takes no model out of service.
      if (Result<Listing> listing = List(); listing.ok()) {
        ChooseDefault(*listing);
        for (const auto& [name, folders] : *listing)
          static_cast<void>(Refresh(name, folders, before));
        before = *std::move(listing);
      }
    } catch (const std::bad_alloc&) {
      detached_ = caching_;  // The caches may have been in the middle of a change.
    }
  } while (stopped.wait_for(kPollInterval) == std::future_status::timeout);
}

Status Repository::Refresh(const std::string& name, const std::vector<Folder>& folders,
                           const Listing& before) {
  const auto slot = slots_.find(name);
  const auto earlier = before.find(name);
  Status failure;
  for (const Folder& folder : folders) {
    if (slot != slots_.end() && slot->second.folder == folder) break;
    if (earlier == before.end() || std::ranges::count(earlier->second, folder) == 0) break;
    const auto now = std::chrono::steady_clock::now();
    if (const auto known = failures_.find(folder.path); known == failures_.end() ||
                                                        known->second.stamp != folder.stamp ||
                                                        known->second.retry_at <= now) {
      const Status loaded = Load(name, folder);
      if (loaded.ok()) {
        failures_.erase(folder.path);
        return {};
      }
      NoteFailure(name, folder, loaded, now);
      if (failure.ok()) failure = loaded;
    }
    // Its files have been spoiled, but what was loaded from them is still better than an older one.
    if (slot != slots_.end() && slot->second.folder.path == folder.path &&
        slot->second.served->model->CheckHealth().ok()) {
      break;
    }
  }
  return failure;
}

// Files that are wrong stay so until they change. But a writer closes its file, and a disk comes
// back, without a change of stamp.
void Repository::NoteFailure(const std::string& name, const Folder& folder, const Status& status,
                             Time started) {
  const auto now = std::chrono::steady_clock::now();
  const auto retry_at = status.code() == StatusCode::kUnavailable
                            ? now + kRetryPauseFactor * (now - started)
                            : Time::max();
  const Failure last =
      std::exchange(failures_[folder.path], {folder.stamp, status.message(), retry_at});
  if (last.stamp == folder.stamp && last.message == status.message()) return;
  ++load_failures_;
  LogWarning("not serving version %s of %s: %s", folder.version, name, status.message());
}

Status Repository::Load(const std::string& name, const Folder& folder) {
  if (!IsPlainName(name) || std::ranges::count(settings_.reserved_names, name) > 0) {
    return InvalidArgument(
        "a model cannot be named %s; use letters, digits, '_', '-' and '.', and none of %s",
        Quote(name), absl::StrJoin(settings_.reserved_names, ", "));
  }
  // model_version names the large tables that the server started with. Later ones are hashed, or
  // they would find the blocks of those.
  Options options = settings_.options;
  if (!slots_.empty()) options.model_version.clear();
  RECKV_ASSIGN_OR_RETURN(Model loaded,
                         Model::Load(folder.path, options, settings_.ranking_defaults));
  const auto model = std::make_shared<const Model>(std::move(loaded));
  std::vector<KvLayout> layouts;
  if (!settings_.no_cache) {
    layouts = Layouts(/*except=*/name);
    layouts.push_back(model->kv_layout());
    // Hashing may have found a fault in the file.
    RECKV_RETURN_IF_ERROR(model->CheckHealth());
    RECKV_RETURN_IF_ERROR(SsdGeometry(settings_.options, model->kv_layout()).status());
  }

  Status status;
  if (!caching_ || caches_.Holds(layouts)) {
    status = Install(name, folder, model, /*cached=*/true);
  } else {
    // The sizes are totals, so the old caches close before the new ones open. Meanwhile every model
    // answers without one.
    status = ReinstallAll(/*cached=*/false);
    if (status.ok()) status = caches_.Divide(layouts);
    if (status.ok()) status = Install(name, folder, model, /*cached=*/false);
    if (const Status attached = AttachCaches(); !attached.ok()) {
      LogWarning("serving without a cache until this is mended: %s", attached.message());
      // The new version is not to blame, and so is tried again.
      if (!status.ok()) return Unavailable("%s", status.message());
    }
  }
  if (status.ok())
    LogInfo("serving version %s of %s, on %s", folder.version, name, model->device());
  return status;
}

Status Repository::Install(const std::string& name, const Folder& folder,
                           std::shared_ptr<const Model> model, bool cached) {
  std::optional<KvCache> cache =
      cached && !settings_.no_cache ? caches_.Share(model->kv_layout()) : std::nullopt;
  RECKV_ASSIGN_OR_RETURN(Engine engine,
                         Engine::Start(*model, cache ? &*cache : nullptr, settings_.options));
  ModelInfo info = DescribeTensors(name, folder.version, model->description());
  auto served = std::make_unique<ServedModel>(ServedModel{
      std::move(info), std::move(model), std::move(cache), std::move(engine), settings_.options});

  const auto released = std::make_shared<std::promise<void>>();
  ModelLease lease(served.get(), [released](ServedModel*) { released->set_value(); });
  Slot old = std::exchange(slots_[name], {folder, std::move(served), released->get_future()});
  {
    const MutexLock lock(mutex_);
    leases_[name] = std::move(lease);
  }
  if (!old.served) return {};
  old.released.wait();
  old.served = nullptr;  // Its engine first answers what it has accepted.
  malloc_trim(0);
  return {};
}

Status Repository::AttachCaches() {
  detached_ = true;
  if (!caches_.Holds(Layouts())) RECKV_RETURN_IF_ERROR(caches_.Divide(Layouts()));
  RECKV_RETURN_IF_ERROR(ReinstallAll(/*cached=*/true));
  detached_ = false;
  return {};
}

Status Repository::ReinstallAll(bool cached) {
  for (const auto& [name, slot] : slots_)
    RECKV_RETURN_IF_ERROR(Install(name, slot.folder, slot.served->model, cached));
  return {};
}

std::vector<KvLayout> Repository::Layouts(const std::string& except) const {
  std::vector<KvLayout> layouts;
  for (const auto& [name, slot] : slots_) {
    if (name != except) layouts.push_back(slot.served->model->kv_layout());
  }
  return layouts;
}

ModelLease Repository::Find(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = leases_.find(name);
  return found == leases_.end() ? nullptr : found->second;
}

Result<ModelLease> Repository::FindDefault() const {
  const MutexLock lock(mutex_);
  if (default_names_.size() > 1) {
    return InvalidArgument(
        "the repository has several models (%s), so there is no default model; start the server "
        "with --model-name, or call a model by its name",
        absl::CEscape(absl::StrJoin(default_names_, ", ")));
  }
  const auto found = default_names_.empty() ? leases_.end() : leases_.find(default_names_.front());
  if (found != leases_.end()) return found->second;
  return Unavailable("the default model has no version that loads; see the log");
}

std::vector<ModelLease> Repository::All() const {
  const MutexLock lock(mutex_);
  std::vector<ModelLease> models;
  models.reserve(leases_.size());
  for (const auto& [name, lease] : leases_) models.push_back(lease);
  return models;
}

}  // namespace reckv::serving
