#include "serving/server/repository/cache_set.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/config/folders.h"
#include "base/log.h"
#include "base/status.h"
#include "base/units.h"
#include "device/codec.h"
#include "reckv/internal/staged_forget.h"
#include "reckv/ssd_folder.h"
#include "storage/ssd/folder_tree.h"

namespace reckv::serving {
namespace {

std::string ShapeName(const KvLayout& layout, OffloadCodec codec) {
  constexpr std::array kInputTypes = {"", "-fp32", "-int16"};
  std::string name =
      absl::StrCat(std::string(kShapeFolderPrefix), layout.num_layers, "x", layout.num_heads, "x",
                   layout.head_dim, "-", NameOf(layout.dtype));
  if (StoresInputs(codec)) {
    absl::StrAppend(&name, "-", layout.inputs.width,
                    kInputTypes[static_cast<size_t>(layout.inputs.type)]);
  }
  return name;
}

// The options of one of so many shapes.
Options PartOf(Options options, size_t shapes) {
  for (double* size : {&options.gpu_cache_gb, &options.cpu_cache_gb, &options.ssd_cache_gb,
                       &options.ssd_read_mb_per_s, &options.ssd_write_gb_per_day}) {
    *size /= static_cast<double>(shapes);
  }
  return options;
}

// Opens all but the SSD tiers, and closes them again.
Status TryOpening(Options options, std::span<const Shape> shapes) {
  options.ssd_cache_gb = 0;
  std::vector<KvCache> caches;
  for (const Shape& shape : shapes) {
    RECKV_ASSIGN_OR_RETURN(KvCache cache, KvCache::Open(options, shape.layout));
    caches.push_back(std::move(cache));
  }
  return {};
}

}  // namespace

Result<std::vector<Shape>> CacheSet::ShapesOf(std::span<const KvLayout> layouts) const {
  std::vector<Shape> shapes;
  for (const KvLayout& layout : layouts) {
    RECKV_ASSIGN_OR_RETURN(std::string geometry, SsdGeometry(options_, layout));
    if (std::ranges::count(shapes, geometry, &Shape::geometry) == 0)
      shapes.push_back({layout, ShapeName(layout, options_.offload_codec), std::move(geometry)});
  }
  return shapes;
}

bool CacheSet::Holds(std::span<const KvLayout> layouts) const {
  const Result<std::vector<Shape>> shapes = ShapesOf(layouts);
  const MutexLock lock(mutex_);
  return shapes.ok() && shapes->size() == entries_.size() &&
         std::ranges::all_of(entries_, [&](const Entry& entry) {
           return std::ranges::count(*shapes, entry.shape.geometry, &Shape::geometry) > 0;
         });
}

Result<std::vector<CacheSet::Folders>> CacheSet::Arrange(const Options& part,
                                                         std::span<const Shape> shapes) {
  std::optional<Status> tried;
  const auto may_remove = [&] { return tried ? *tried : tried.emplace(TryOpening(part, shapes)); };
  const std::vector<std::string> roots =
      SplitFolders(part.ssd_cache_gb > 0 ? part.ssd_cache_dir : "");
  std::vector<Folders> folders;
  for (const Shape& shape : shapes) folders.push_back({&shape});
  for (const std::string& root : roots) {
    const Result<std::vector<ShapeFolder>> arranged = ArrangeShapeFolders(
        root, FromGiB(options_.ssd_cache_gb) / roots.size(), shapes, may_remove);
    if (!arranged.ok()) {
      // One dead disk of several must not keep a server from starting.
      if (roots.size() == 1 || arranged.status().code() != StatusCode::kUnavailable)
        return arranged.status();
      unreached_ = arranged.status().At("the user's blocks may remain on disk");
      LogWarning("%s; forget fails until the server is restarted", arranged.status().message());
    } else if (shapes.size() > 1) {
      RECKV_ASSIGN_OR_RETURN(roots_.emplace_back(), FolderLock::Take(root));
    }
    for (size_t i = 0; i < shapes.size(); ++i) {
      const ShapeFolder folder =
          arranged.ok() ? (*arranged)[i]
                        : ShapeFolder{shapes.size() == 1 ? root : root + '/' + shapes[i].name};
      folders[i].paths.push_back(folder.path);
      folders[i].held_bytes += folder.held_bytes;
    }
  }
  return folders;
}

Result<std::vector<CacheSet::Entry>> CacheSet::Open(std::span<const Shape> shapes) {
  Options part = PartOf(options_, shapes.size());
  for (const Shape& shape : shapes) RECKV_RETURN_IF_ERROR(SsdGeometry(part, shape.layout).status());
  RECKV_ASSIGN_OR_RETURN(std::vector<Folders> folders, Arrange(part, shapes));

  // The folders that must shrink do so before the others grow.
  std::ranges::stable_sort(folders, std::greater(), &Folders::held_bytes);
  std::vector<Entry> entries;
  for (const Folders& own : folders) {
    if (part.ssd_cache_gb > 0) part.ssd_cache_dir = absl::StrJoin(own.paths, ";");
    RECKV_ASSIGN_OR_RETURN(KvCache cache, KvCache::Open(part, own.shape->layout));
    entries.push_back({*own.shape, std::move(cache)});
  }
  return entries;
}

Status CacheSet::Divide(std::span<const KvLayout> layouts) {
  RECKV_ASSIGN_OR_RETURN(const std::vector<Shape> shapes, ShapesOf(layouts));
  const MutexLock changing(change_mutex_);
  RECKV_RETURN_IF_ERROR(Replace({}));
  roots_.clear();
  unreached_ = {};
  Result<std::vector<Entry>> opened = Open(shapes);
  ++openings_;
  Status status = opened.ok() ? Replace(*std::move(opened)) : opened.status();
  if (status.ok()) return {};
  roots_.clear();
  if (shapes.size() == 1) return status;
  return status.At(Formatted("with each size divided among %d shapes of model", shapes.size()));
}

Status CacheSet::Replace(std::vector<Entry> entries) {
  const MutexLock hiding(hiding_mutex_);
  for (Entry& entry : entries) {
    RECKV_RETURN_IF_ERROR(DistrustEarlierRequests(entry.cache));
    RECKV_RETURN_IF_ERROR(reckv::AllowRemoteWrites(entry.cache, writable_until_));
    if (!withheld_.empty()) RECKV_RETURN_IF_ERROR(WithholdRemoteBlocks(entry.cache, withheld_));
    if (!dropped_.empty()) RECKV_RETURN_IF_ERROR(DropUsers(entry.cache, dropped_));
  }
  {
    const MutexLock lock(mutex_);
    entries_.swap(entries);
  }
  entries.clear();  // A cache writes back as it closes, which AwaitRemoteWrites must wait for.
  return {};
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
  if (caches.empty()) return ForgetStoredUsers(options_, users, erased_blocks);
  RECKV_RETURN_IF_ERROR(KvCache::ForgetUsers(caches, users, erased_blocks));
  return unreached_;
}

Status CacheSet::OnEachCache(absl::FunctionRef<Status(KvCache&)> call) {
  Status outcome;
  for (KvCache* const cache : Caches()) {
    if (Status status = call(*cache); !status.ok()) outcome = status;
  }
  return outcome;
}

Status CacheSet::Drop(std::span<const UserId> users) {
  const MutexLock hiding(hiding_mutex_);
  RECKV_RETURN_IF_ERROR(OnEachCache([&](KvCache& cache) { return DropUsers(cache, users); }));
  dropped_.insert(dropped_.end(), users.begin(), users.end());
  return {};
}

Status CacheSet::Withhold(std::vector<UserId> users) {
  const MutexLock hiding(hiding_mutex_);
  const auto withhold = [&](KvCache& cache) { return WithholdRemoteBlocks(cache, users); };
  RECKV_RETURN_IF_ERROR(OnEachCache(withhold));
  withheld_ = std::move(users);
  return {};
}

Status CacheSet::AllowRemoteWrites(Time until) {
  const MutexLock hiding(hiding_mutex_);
  writable_until_ = until;
  return OnEachCache([&](KvCache& cache) { return reckv::AllowRemoteWrites(cache, until); });
}

Status CacheSet::AwaitRemoteWrites() {
  const MutexLock hiding(hiding_mutex_);
  return OnEachCache([](KvCache& cache) { return reckv::AwaitRemoteWrites(cache); });
}

Status CacheSet::Scrub() {
  const MutexLock changing(change_mutex_);
  std::vector<UserId> users;
  {
    const MutexLock hiding(hiding_mutex_);
    users = dropped_;
  }
  if (users.empty()) return {};
  Options local = options_;
  local.remote_url.clear();
  const auto scrub = [&](KvCache& cache) { return ScrubDroppedBlocks(cache, users); };
  RECKV_RETURN_IF_ERROR(Caches().empty() ? ForgetStoredUsers(local, users) : OnEachCache(scrub));
  RECKV_RETURN_IF_ERROR(unreached_);
  const MutexLock hiding(hiding_mutex_);
  dropped_ = std::vector(dropped_.begin() + std::ssize(users), dropped_.end());
  return {};
}

Status CacheSet::Flush() {
  const MutexLock changing(change_mutex_);
  return OnEachCache([](KvCache& cache) { return cache.Flush(); });
}

bool CacheSet::StoreIsDown() const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(
      entries_, [](const Entry& entry) { return entry.cache.Stats().remote_servers_down > 0; });
}

}  // namespace reckv::serving
