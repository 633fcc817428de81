#include "serving/server/cache_set.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/config/folders.h"
#include "base/prometheus.h"
#include "base/status.h"
#include "device/codec.h"
#include "reckv/ssd_folder.h"
#include "storage/ssd/folder_tree.h"

namespace reckv::serving {
namespace {

std::string ShapeName(const KvLayout& layout, OffloadCodec codec) {
  constexpr std::array kTypes = {"bf16", "fp16", "fp32"};
  constexpr std::array kInputTypes = {"", "-fp32", "-int16"};
  std::string name =
      absl::StrCat(std::string(kShapeFolderPrefix), layout.num_layers, "x", layout.num_heads, "x",
                   layout.head_dim, "-", kTypes[static_cast<size_t>(layout.dtype)]);
  if (StoresInputs(codec)) {
    absl::StrAppend(&name, "-", layout.inputs.width,
                    kInputTypes[static_cast<size_t>(layout.inputs.type)]);
  }
  return name;
}

// What one shape's cache is opened with.
struct Part {
  const KvLayout* layout;
  std::vector<std::string> folders = {};
  uint64_t held_bytes = 0;
};

}  // namespace

bool CacheSet::Holds(std::span<const KvLayout> layouts) const {
  std::set<std::string> geometries;
  for (const KvLayout& layout : layouts) {
    const Result<std::string> geometry = SsdGeometry(options_, layout);
    if (!geometry.ok()) return false;
    geometries.insert(*geometry);
  }
  const MutexLock lock(mutex_);
  return geometries.size() == entries_.size() &&
         std::ranges::all_of(entries_, [&](const Entry& entry) {
           return geometries.contains(entry.shape.geometry);
         });
}

Result<std::list<CacheSet::Entry>> CacheSet::Open(std::span<const KvLayout> layouts) {
  std::vector<Shape> shapes;
  std::vector<Part> parts;  // One for each of `shapes`.
  for (const KvLayout& layout : layouts) {
    RECKV_ASSIGN_OR_RETURN(std::string geometry, SsdGeometry(options_, layout));
    if (std::ranges::count(shapes, geometry, &Shape::geometry) > 0) continue;
    shapes.push_back({ShapeName(layout, options_.offload_codec), std::move(geometry)});
    parts.push_back({&layout});
  }
  Options options = options_;
  for (double* size : {&options.gpu_cache_gb, &options.cpu_cache_gb, &options.ssd_cache_gb,
                       &options.ssd_read_mb_per_s, &options.ssd_write_gb_per_day}) {
    *size /= static_cast<double>(shapes.size());
  }
  const auto explain = [&](const Status& status) {
    if (shapes.size() == 1) return status;
    return status.At(
        absl::StrFormat("with each size divided among %d shapes of model", shapes.size()));
  };

  // Sizes that cannot work are refused before any folder is changed.
  for (const Part& part : parts)
    RECKV_RETURN_IF_ERROR(explain(SsdGeometry(options, *part.layout).status()));
  for (const std::string& root :
       SplitFolders(options.ssd_cache_gb > 0 ? options.ssd_cache_dir : "")) {
    const Result<std::vector<ShapeFolder>> arranged = ArrangeShapeFolders(root, shapes);
    // A cache goes on without one dead disk of several, and its Forget then fails.
    if (!arranged.ok() && arranged.status().code() != StatusCode::kUnavailable)
      return arranged.status();
    for (size_t i = 0; i < parts.size(); ++i) {
      const ShapeFolder folder =
          arranged.ok() ? (*arranged)[i]
                        : ShapeFolder{parts.size() == 1 ? root : root + '/' + shapes[i].name};
      parts[i].folders.push_back(folder.path);
      parts[i].held_bytes += folder.held_bytes;
    }
    if (arranged.ok() && parts.size() > 1) {
      RECKV_ASSIGN_OR_RETURN(roots_.emplace_back(), FolderLock::Take(root));
    }
  }

  // The folders that must shrink do so before the others grow.
  std::vector<size_t> order(parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return parts[i].held_bytes; });
  std::list<Entry> entries;
  for (const size_t i : order) {
    if (options.ssd_cache_gb > 0) options.ssd_cache_dir = absl::StrJoin(parts[i].folders, ";");
    Result<KvCache> cache = KvCache::Open(options, *parts[i].layout);
    if (!cache.ok()) return explain(cache.status());
    entries.push_back({shapes[i], *std::move(cache)});
  }
  return entries;
}

Status CacheSet::Divide(std::span<const KvLayout> layouts) {
  const MutexLock changing(change_mutex_);
  const auto replace = [this](std::list<Entry> entries) {
    const MutexLock lock(mutex_);
    entries_.swap(entries);
    return entries;  // They close once the lock is free.
  };
  replace({});
  roots_.clear();
  Result<std::list<Entry>> opened = Open(layouts);
  if (opened.ok()) {
    replace(*std::move(opened));
    return {};
  }
  roots_.clear();
  return opened.status();
}

std::optional<KvCache> CacheSet::Share(const KvLayout& layout) const {
  const MutexLock lock(mutex_);
  for (const Entry& entry : entries_) {
    if (Result<KvCache> shared = entry.cache.Share(layout); shared.ok()) return *std::move(shared);
  }
  return std::nullopt;
}

std::vector<KvCache*> CacheSet::Caches() {
  const MutexLock lock(mutex_);
  std::vector<KvCache*> caches;
  for (Entry& entry : entries_) caches.push_back(&entry.cache);
  return caches;
}

Status CacheSet::Forget(std::span<const UserId> users, std::span<uint64_t> erased_blocks) {
  const MutexLock changing(change_mutex_);
  const std::vector<KvCache*> caches = Caches();
  Status outcome = caches.empty() ? ForgetStoredUsers(options_, users, erased_blocks) : Status();
  for (KvCache* const cache : caches) {
    if (Status status = cache->ForgetUsers(users, erased_blocks); !status.ok()) outcome = status;
  }
  return outcome;
}

Status CacheSet::Flush() {
  const MutexLock changing(change_mutex_);
  Status outcome;
  for (KvCache* const cache : Caches()) {
    if (Status status = cache->Flush(); !status.ok()) outcome = status;
  }
  return outcome;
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
        absl::StrAppend(&merged[i], line.substr(0, name), "{", Label("cache", entry.shape.name),
                        line[name] == '{' ? "," : "} ", line.substr(name + 1), "\n");
      }
    }
  }
  return absl::StrJoin(merged, "");
}

}  // namespace reckv::serving
