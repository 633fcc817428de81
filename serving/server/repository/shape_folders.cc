#include "serving/server/repository/shape_folders.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "base/log.h"
#include "base/status.h"
#include "reckv/ssd_folder.h"
#include "storage/ssd/folder_tree.h"

namespace reckv::serving {

Result<std::vector<ShapeFolder>> ArrangeShapeFolders(const std::filesystem::path& root,
                                                     uint64_t budget_bytes,
                                                     std::span<const Shape> shapes,
                                                     absl::FunctionRef<Status()> may_remove) {
  std::map<std::filesystem::path, FolderLock> locks;
  const auto lock = [&](const std::filesystem::path& folder) -> Status {
    if (locks.contains(folder)) return {};
    RECKV_RETURN_IF_ERROR(CreatePrivateFolder(folder));
    RECKV_ASSIGN_OR_RETURN(locks[folder], FolderLock::Take(folder));
    return {};
  };
  RECKV_RETURN_IF_ERROR(lock(root));
  RECKV_ASSIGN_OR_RETURN(std::vector<SsdFolderContents> found, ListSsdFolders(root));
  for (const SsdFolderContents& held : found) RECKV_RETURN_IF_ERROR(lock(held.path));

  RECKV_RETURN_IF_ERROR(
      CheckRoom(root, budget_bytes,
                std::transform_reduce(found.begin(), found.end(), uint64_t{0}, std::plus(),
                                      std::mem_fn(&SsdFolderContents::bytes))));

  // If two folders have one shape, the larger is kept.
  std::ranges::stable_sort(found, std::greater(), &SsdFolderContents::bytes);
  std::vector<ShapeFolder> folders(shapes.size());
  for (const SsdFolderContents& held : found) {
    const size_t nth = std::ranges::find(shapes, held.geometry, &Shape::geometry) - shapes.begin();
    if (nth < shapes.size() && folders[nth].path.empty()) {
      folders[nth] = {held.path, held.bytes};
      continue;
    }
    if (held.bytes > 0) RECKV_RETURN_IF_ERROR(may_remove());
    RECKV_RETURN_IF_ERROR(RemoveCacheFiles(locks.at(held.path)).status());
    if (held.path != root) locks.erase(held.path);
    if (held.bytes > 0)
      LogInfo("emptied %s, whose blocks [%s] no served model can use", FolderName(held.path),
              held.geometry);
  }

  for (size_t nth = 0; nth < shapes.size(); ++nth) {
    std::filesystem::path& path = folders[nth].path;
    const bool has_subfolder = !path.empty() && path != root;
    const std::filesystem::path wanted = shapes.size() == 1 ? root
                                         : has_subfolder    ? path
                                                            : root / shapes[nth].name;
    if (!path.empty() && path != wanted) {
      RECKV_RETURN_IF_ERROR(lock(wanted));
      RECKV_RETURN_IF_ERROR(MoveCacheFiles(locks.at(path), locks.at(wanted)));
    }
    path = wanted;
  }
  return folders;
}

}  // namespace reckv::serving
