#include "serving/server/erasure/folder_marks.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"
#include "serving/server/erasure/forget_list.h"
#include "storage/ssd/folder_tree.h"

namespace reckv::serving {
namespace {

// A write that is torn leaves marks that match no list, so it needs no temporary file.
Status WriteMarkFile(const std::filesystem::path& path, const std::string& text) {
  RECKV_ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT));
  RECKV_RETURN_IF_ERROR(file.Write(0, std::as_bytes(std::span(text))));
  RECKV_RETURN_IF_ERROR(file.Reserve(text.size()));
  return file.Sync();
}

}  // namespace

AppliedEntries ReadFolderMarks(std::span<const std::string> folders,
                               std::span<const UserId> users) {
  AppliedEntries least = {users.size(), users.size()};
  for (const std::filesystem::path folder : folders) {
    const Result<std::string> text = ReadTextFile(folder / kForgetMarkFileName, kKiB);
    if (!text.ok()) {
      if (const auto held = CacheFoldersIn(folder); held.ok() && held->empty()) continue;
      return {0, 0};
    }
    const std::pair<std::string, std::string> lines = absl::StrSplit(*text, '\n');
    least.scrubbed = std::min(least.scrubbed, MarkedEntries(lines.first, users));
    if (lines.second != FolderMarks::kSettled)
      least.swept = std::min(least.swept, MarkedEntries(lines.second, users));
  }
  return least;
}

Status WriteFolderMarks(std::span<const std::string> folders, const FolderMarks& marks) {
  Status outcome;
  for (const std::filesystem::path folder : folders) {
    if (std::error_code error; !std::filesystem::exists(folder, error)) continue;
    Status written =
        WriteMarkFile(folder / kForgetMarkFileName, marks.scrubbed + '\n' + marks.swept + '\n');
    if (outcome.ok()) outcome = std::move(written);
  }
  return outcome;
}

}  // namespace reckv::serving
