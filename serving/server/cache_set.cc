#include "serving/server/cache_set.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/config/folders.h"
#include "base/log.h"
#include "base/prometheus.h"
#include "base/status.h"
#include "device/codec.h"
#include "reckv/ssd_folder.h"

namespace reckv::serving {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShapePrefix = "shape-";

std::string ShapeName(const KvLayout& layout, OffloadCodec codec) {
  constexpr std::array kTypes = {"bf16", "fp16", "fp32"};
  return absl::StrCat(std::string(kShapePrefix), layout.num_layers, "x", layout.num_heads, "x",
                      layout.head_dim, "-", kTypes[static_cast<size_t>(layout.dtype)],
                      StoresInputs(codec) ? absl::StrCat("-", layout.inputs.width) : "");
}

std::vector<std::string> RootFolders(const Options& options) {
  return options.ssd_cache_gb > 0 ? SplitFolders(options.ssd_cache_dir)
                                  : std::vector<std::string>();
}

// The refusal of a folder that has another shape's blocks describes them.
bool IsRefusedForItsBlocks(const std::string& folder, const Status& refusal) {
  const Result<SsdFolderReport> stored = InspectSsdFolder(folder, /*verify=*/false);
  return stored.ok() && absl::StrContains(refusal.message(), stored->geometry);
}

}  // namespace

Result<CacheSet::Entry> CacheSet::Open(const std::string& shape, const KvLayout& layout) const {
  std::vector<std::string> folders = RootFolders(options_);
  const auto open = [&]() -> Result<Entry> {
    Options options = options_;
    options.ssd_cache_dir = absl::StrJoin(folders, ";");
    RECKV_ASSIGN_OR_RETURN(KvCache cache, KvCache::Open(options, layout));
    return Entry{shape, std::move(cache), folders, /*models=*/1};
  };
  std::error_code ignored;
  if (folders.empty() ||
      !(IsInUse(folders.front()) || exists(fs::path(folders.front()) / shape, ignored))) {
    Result<Entry> entry = open();
    const auto has_other_blocks = [&](const std::string& folder) {
      return IsRefusedForItsBlocks(folder, entry.status());
    };
    if (entry.ok() || std::ranges::none_of(folders, has_other_blocks)) return entry;
  }
  for (std::string& folder : folders) folder = fs::path(folder) / shape;
  return open();
}

Result<KvCache> CacheSet::Acquire(const KvLayout& layout) {
  const std::string shape = ShapeName(layout, options_.offload_codec);
  {
    const MutexLock lock(mutex_);
    if (const auto found = std::ranges::find(entries_, shape, &Entry::shape);
        found != entries_.end()) {
      Result<KvCache> shared = found->cache.Share(layout);
      found->models += shared.ok() ? 1 : 0;
      return shared;
    }
  }
  const MutexLock changing(change_mutex_);
  RECKV_ASSIGN_OR_RETURN(Entry entry, Open(shape, layout));
  RECKV_ASSIGN_OR_RETURN(KvCache shared, entry.cache.Share(layout));
  const MutexLock lock(mutex_);
  entries_.push_back(std::move(entry));
  return shared;
}

void CacheSet::Release(const KvLayout& layout) {
  const MutexLock changing(change_mutex_);
  std::list<Entry> unused;
  {
    const MutexLock lock(mutex_);
    const auto found =
        std::ranges::find(entries_, ShapeName(layout, options_.offload_codec), &Entry::shape);
    if (--found->models > 0) return;
    unused.splice(unused.end(), entries_, found);
  }
  const std::vector<std::string> folders = std::move(unused.front().folders);
  unused.clear();
  for (const std::string& folder : folders) {
    if (const Result<uint64_t> cleared = ClearSsdFolder(folder); !cleared.ok())
      LogWarning("the blocks of a retired model remain: %s", cleared.status().message());
  }
}

bool CacheSet::IsInUse(const std::string& folder) const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(
      entries_, [&](const Entry& entry) { return std::ranges::count(entry.folders, folder) > 0; });
}

Status CacheSet::ClearUnusedFolders() const {
  std::vector<std::string> folders;
  for (const std::string& root : RootFolders(options_)) {
    std::error_code error;
    if (fs::exists(root, error)) folders.push_back(root);
    for (fs::directory_iterator child(root, error), end; child != end; child.increment(error)) {
      if (child->path().filename().native().starts_with(kShapePrefix))
        folders.push_back(child->path());
    }
  }
  for (const std::string& folder : folders) {
    if (IsInUse(folder)) continue;
    RECKV_ASSIGN_OR_RETURN(const uint64_t bytes, ClearSsdFolder(folder));
    if (bytes > 0) LogInfo("forget has emptied %s, which had blocks of no served model", folder);
  }
  return {};
}

Status CacheSet::OnEach(absl::FunctionRef<Status(KvCache&)> call) {
  std::vector<KvCache*> caches;
  {
    const MutexLock lock(mutex_);
    for (Entry& entry : entries_) caches.push_back(&entry.cache);
  }
  Status worst;
  for (KvCache* const cache : caches) {
    if (Status status = call(*cache); !status.ok()) worst = std::move(status);
  }
  return worst;
}

Status CacheSet::Forget(std::span<const UserId> users) {
  const MutexLock changing(change_mutex_);
  const Status served = OnEach([&](KvCache& cache) { return cache.ForgetUsers(users); });
  const Status unused = ClearUnusedFolders();
  return served.ok() ? unused : served;
}

Status CacheSet::Flush() {
  const MutexLock changing(change_mutex_);
  return OnEach([](KvCache& cache) { return cache.Flush(); });
}

std::string CacheSet::PrometheusText() const {
  const MutexLock lock(mutex_);
  if (entries_.size() == 1) return reckv::PrometheusText(entries_.front().cache.Stats());
  // Every cache has the same lines in the same order, and a family's samples must stay together.
  std::vector<std::string> merged;
  for (const Entry& entry : entries_) {
    const std::vector<std::string> lines =
        absl::StrSplit(reckv::PrometheusText(entry.cache.Stats()), '\n', absl::SkipEmpty());
    merged.resize(lines.size());
    for (size_t i = 0; i < lines.size(); ++i) {
      const std::string& line = lines[i];
      const size_t name = line.find_first_of("{ ");
      if (line.starts_with('#')) {
        merged[i] = line + '\n';
      } else {
        absl::StrAppend(&merged[i], line.substr(0, name), "{", Label("cache", entry.shape),
                        line[name] == '{' ? "," : "} ", line.substr(name + 1), "\n");
      }
    }
  }
  return absl::StrJoin(merged, "");
}

}  // namespace reckv::serving
