#include "serving/server/repository/repository.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "reckv/ssd_folder.h"
#include "serving/probe.h"
#include "serving/server/repository/list_eraser.h"

namespace reckv::serving {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(500);
// A load that may work another time is repeated after so many times its own duration.
constexpr int kRetryPauseFactor = 10;

// A name goes into URLs, JSON and labels.
bool IsPlainName(const std::string& name) {
  return std::ranges::all_of(name, [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '_' || letter == '-' || letter == '.';
  });
}

const LoadedVersion* FindVersion(std::span<const LoadedVersion> versions,
                                 const std::string& version) {
  const auto found = std::ranges::find(versions, version,
                                       [](const LoadedVersion& one) { return one.folder.version; });
  return found == versions.end() ? nullptr : &*found;
}

// What to serve of a model whose policy is unknown: what is served already. At the start that is
// nothing, unless there is no choice, since a policy may be there to keep a bad version out.
std::vector<VersionFolder> HeldFolders(std::span<const LoadedVersion> served,
                                       const std::vector<VersionFolder>& listed) {
  if (served.empty() && listed.size() == 1) return listed;
  std::vector<VersionFolder> folders;
  for (const LoadedVersion& version : served) {
    const auto now = std::ranges::find(listed, version.folder.path, &VersionFolder::path);
    folders.push_back(now == listed.end() ? version.folder : *now);
  }
  return folders;
}

}  // namespace

Repository::Repository(RepositorySettings settings)
    : settings_(std::move(settings)), served_(settings_.options) {}

Repository::~Repository() { Close(); }

Listing Repository::List() const {
  if (settings_.model_dir.empty()) return ListRepositories(settings_.repositories);
  return {{{settings_.model_name, {{VersionFolder::At("1", settings_.model_dir)}}}}};
}

Status Repository::CheckHasModel(const Listing& listing) const {
  if (!listing.unreadable.empty()) return listing.unreadable.begin()->second;
  const std::string roots = absl::StrJoin(settings_.repositories, " or ");
  if (served_.Names().empty()) {
    if (!failures_.empty()) return failures_.rbegin()->second.status;
    if (const std::vector<IndexEntry> index = index_.List(served_); !index.empty())
      return InvalidArgument("%s has no model to serve: %s", roots, index.front().reason);
    return InvalidArgument(
        "%s has no model; put one in NAME/VERSION/, such as ranker/1/, or use --model-dir", roots);
  }
  if (const auto named = listing.models.find(settings_.model_name);
      !settings_.model_name.empty() &&
      (named == listing.models.end() || named->second.versions.empty())) {
    return InvalidArgument("--model-name is %s, which is not in %s; name one of its models",
                           Quote(settings_.model_name), roots);
  }
  return {};
}

Result<bool> Repository::Open(const AwaitModel& await) {
  if (!settings_.forget_file.empty()) {
    eraser_ = std::make_unique<ListEraser>(settings_.forget_file, settings_.options, caches());
    RECKV_RETURN_IF_ERROR(eraser_->Start());
  }
  Listing listing = List();
  for (Listing before = listing;; before = std::exchange(listing, List())) {
    if (listing.unreadable.empty()) Refresh(listing, before);
    const Status missing = CheckHasModel(listing);
    if (missing.ok()) break;
    if (Result<bool> again = await(missing, kPollInterval); !again.ok() || !*again) return again;
    if (eraser_) eraser_->StartOnDisks();
  }
  if (!settings_.no_cache) RECKV_RETURN_IF_ERROR(served_.OpenCaches());
  if (eraser_) eraser_->AwaitErasure();
  watcher_.emplace(kPollInterval, [this, before = std::move(listing)]() mutable {
    Listing now = List();
    Refresh(now, before);
    before = std::move(now);
    served_.Maintain();
  });
  return true;
}

void Repository::Close() {
  watcher_.reset();
  served_.Close();
}

Status Repository::Flush() {
  Status flushed = caches().Flush();
  if (eraser_) {
    eraser_->Finish();
  } else if (caches().openings() > 0 && !settings_.options.remote_url.empty() &&
             !caches().StoreIsDown()) {
    // Other replicas may follow a list, and this one may just have written its users' blocks.
    if (const Result<bool> had = StoreEraser(settings_.options).RemoveMark(); had.ok() && *had) {
      LogWarning(
          "other servers of this cache_namespace have a --forget-file, and must now erase all its "
          "users from the remote store again; give this one the file too");
    }
  }
  return flushed;
}

// A model that is not listed, as when a mount has gone for a moment, stays in service.
void Repository::Refresh(const Listing& listing, const Listing& before) {
  if (listing.unreadable.empty()) ChooseDefault(listing);
  index_.Prune(listing);
  for (const auto& [root, status] : listing.unreadable) index_.Set(root, {{"", status.message()}});
  std::set<std::filesystem::path> listed;
  for (const auto& [name, model] : listing.models) {
    for (const VersionFolder& folder : model.versions) listed.insert(folder.path);
    const auto earlier = before.models.find(name);
    if (earlier != before.models.end() && earlier->second.policy_stamp == model.policy_stamp)
      RefreshModel(name, model, earlier->second);
  }
  std::erase_if(failures_, [&](const auto& failure) { return !listed.contains(failure.first); });
}

// Every model counts that has a version, even one that does not load, or that is still served. So
// no other becomes the default while a model is being replaced.
void Repository::ChooseDefault(const Listing& listing) {
  std::set<std::string> names;
  for (const auto& [name, model] : listing.models) {
    if (!model.versions.empty()) names.insert(name);
  }
  for (const std::string& name : served_.Names()) names.insert(name);
  if (!settings_.model_name.empty()) names = {settings_.model_name};
  {
    const MutexLock lock(mutex_);
    if (std::exchange(default_names_, names) == names) return;
  }
  if (names.size() > 1) LogWarning("%s", FindDefault().status().message());
}

void Repository::RefreshModel(const std::string& name, const ModelFolder& model,
                              const ModelFolder& before) {
  const std::vector<LoadedVersion> chosen =
      model.policy.ok()
          ? Choose(name, *model.policy, model.versions, before.versions)
          : Choose(name, {.most = SIZE_MAX}, HeldFolders(served_.Served(name), model.versions),
                   before.versions);
  // A model is replaced only by another version.
  if (!chosen.empty()) Serve(name, chosen);

  std::vector<Skipped> skipped = ExplainVersions(name, model);
  for (const Skipped& stray : model.strays) {
    if (std::ranges::count(before.strays, stray) > 0) skipped.push_back(stray);
  }
  index_.Set(name, skipped);
}

std::vector<LoadedVersion> Repository::Choose(const std::string& name, const VersionPolicy& policy,
                                              std::span<const VersionFolder> folders,
                                              std::span<const VersionFolder> settled) {
  const std::vector<LoadedVersion> loaded = served_.Loaded(name);
  std::vector<LoadedVersion> chosen;
  bool has_loaded = false;
  for (const VersionFolder& folder : folders) {
    if (chosen.size() == policy.most || !policy.Allows(folder.version)) continue;
    const LoadedVersion* const running = FindVersion(loaded, folder.version);
    if (running != nullptr && running->folder == folder) {
      chosen.push_back(*running);
      continue;
    }
    const bool is_settled = std::ranges::count(settled, folder) > 0;
    // An older version must not stand in for one that is about to come.
    if (!is_settled && !has_loaded) return {};
    if (auto model = is_settled ? TryLoading(name, folder) : nullptr) {
      chosen.push_back({folder, std::move(model)});
      has_loaded = true;
    } else if (running != nullptr && running->model->CheckHealth().ok()) {
      // Its files have been spoiled, but what was loaded from them is better than an older version.
      chosen.push_back(*running);
    }
  }
  return chosen;
}

void Repository::Serve(const std::string& name, std::span<const LoadedVersion> chosen) {
  std::vector<const LoadedVersion*> added;
  {
    const std::vector<LoadedVersion> served = served_.Served(name);
    for (const LoadedVersion& version : chosen) {
      if (std::ranges::count(served, version.model, &LoadedVersion::model) == 0)
        added.push_back(&version);
    }
    if (added.empty() && served.size() == chosen.size()) return;
  }
  const Time started = std::chrono::steady_clock::now();
  const Status status = served_.Serve(name, chosen);
  for (const LoadedVersion* const version : added) {
    if (status.ok()) {
      failures_.erase(version->folder.path);
      LogInfo("serving version %s of %s, on %s", version->folder.version, name,
              version->model->device());
    } else {
      NoteFailure(version->folder, status, started);
    }
  }
}

std::shared_ptr<const Model> Repository::TryLoading(const std::string& name,
                                                    const VersionFolder& folder) {
  const Time started = std::chrono::steady_clock::now();
  if (const Failure* const known = FailureOf(folder); known != nullptr && started < known->retry_at)
    return nullptr;
  if (FailureOf(folder) == nullptr) index_.SetLoading(name, folder.version);
  Result<Model> model = Load(name, folder);
  if (model.ok()) return std::make_shared<const Model>(*std::move(model));
  NoteFailure(folder, model.status(), started);
  return nullptr;
}

Result<Model> Repository::Load(const std::string& name, const VersionFolder& folder) const {
  if (!IsPlainName(name) || std::ranges::count(settings_.reserved_names, name) > 0) {
    return InvalidArgument(
        "a model cannot be named %s; use letters, digits, '_', '-' and '.', and none of %s",
        Quote(name), absl::StrJoin(settings_.reserved_names, ", "));
  }
  RECKV_RETURN_IF_ERROR(folder.CheckIsOurs());
  // model_version names the large tables that the server started with. Later ones are hashed, or
  // they would find the blocks of those.
  Options options = settings_.options;
  if (!served_.Names().empty()) options.model_version.clear();
  RECKV_ASSIGN_OR_RETURN(Model model,
                         Model::Load(folder.path, options, settings_.ranking_defaults));
  std::optional<KvCache> probe_cache;
  if (!settings_.no_cache) {
    const KvLayout& layout = model.kv_layout();
    RECKV_RETURN_IF_ERROR(model.CheckHealth());  // Hashing may have found a fault in the file.
    RECKV_RETURN_IF_ERROR(SsdGeometry(options, layout).status());
    Result<KvCache> opened = OpenProbeCache(options, layout);
    // The version is not to blame, and so is tried again.
    if (!opened.ok()) return Unavailable("no cache for the probe: %s", opened.status().message());
    probe_cache = *std::move(opened);
  }
  RECKV_RETURN_IF_ERROR(ProbeModel(model, probe_cache ? &*probe_cache : nullptr));
  return model;
}

// Files that are wrong stay so until they change. But a writer closes its file, and a disk comes
// back, without a change of stamp.
void Repository::NoteFailure(const VersionFolder& folder, const Status& status, Time started) {
  const Time now = std::chrono::steady_clock::now();
  const Time retry_at = status.code() == StatusCode::kUnavailable
                            ? now + kRetryPauseFactor * (now - started)
                            : Time::max();
  const Failure* const last = FailureOf(folder);
  if (last == nullptr || last->status.message() != status.message()) ++load_failures_;
  failures_[folder.path] = {folder.stamp, status, retry_at};
}

const Repository::Failure* Repository::FailureOf(const VersionFolder& folder) const {
  const auto found = failures_.find(folder.path);
  return found != failures_.end() && found->second.stamp == folder.stamp ? &found->second : nullptr;
}

std::vector<Skipped> Repository::ExplainVersions(const std::string& name,
                                                 const ModelFolder& model) const {
  const std::vector<LoadedVersion> served = served_.Served(name);
  std::vector<Skipped> skipped;
  if (!model.policy.ok()) {
    skipped.push_back(
        {"", "no version comes or goes until this is mended: " + model.policy.status().message()});
  }
  size_t newer_served = 0;
  for (const VersionFolder& folder : model.versions) {
    const bool is_served = FindVersion(served, folder.version) != nullptr;
    if (const Failure* const failure = FailureOf(folder)) {
      skipped.push_back({folder.version, failure->status.message()});
    } else if (!is_served && !model.policy.ok()) {
      skipped.push_back({folder.version, "it is not clear which versions are meant", true});
    } else if (!is_served &&
               (newer_served >= model.policy->most || !model.policy->Allows(folder.version))) {
      skipped.push_back({folder.version,
                         Formatted("version_policy chooses others; to serve it, set that in %s",
                                   (folder.path.parent_path() / kPolicyFile).string()),
                         true});
    }
    newer_served += is_served ? 1 : 0;
  }
  for (const std::string& version : model.policy.ok() ? model.policy->only : VersionPolicy().only) {
    if (FindVersion(served, version) == nullptr &&
        std::ranges::count(model.versions, version, &VersionFolder::version) == 0) {
      skipped.push_back({version, Formatted("version_policy in %s names it, but it has no folder; "
                                            "add that, or name another",
                                            kPolicyFile)});
    }
  }
  return skipped;
}

Result<SharedLineup> Repository::FindDefault() const {
  const MutexLock lock(mutex_);
  if (default_names_.size() > 1) {
    return InvalidArgument(
        "the repository has several models (%s), so there is no default model; start the server "
        "with --model-name, or name a model in the call",
        absl::CEscape(absl::StrJoin(default_names_, ", ")));
  }
  if (SharedLineup found = default_names_.empty() ? nullptr : served_.Find(*default_names_.begin()))
    return found;
  return Unavailable("the default model has no version that loads; see the log");
}

}  // namespace reckv::serving
