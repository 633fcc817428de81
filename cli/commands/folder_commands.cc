// `reckv inspect` and `reckv clear`.
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/files.h"
#include "cli/flags.h"
#include "reckv/ssd_folder.h"
#include "subcommands.h"

namespace reckv::tools {
namespace {

// Parses a command that takes one folder. The folder stays empty after --help.
Result<std::string> ParseFolder(cli::Command command, cli::Arguments arguments) {
  std::string folder;
  command.flags.push_back({"DIR", "PATH", "One folder of ssd_cache_dir", cli::StoreText(folder)});
  RECKV_ASSIGN_OR_RETURN(const bool go_on, cli::ParseFlags(command, arguments));
  if (go_on && folder.empty()) return InvalidArgument("DIR is missing; name an SSD cache folder");
  return folder;
}

std::string Line(const char* name, const absl::AlphaNum& value) {
  return absl::StrFormat("%-17s%s\n", name, value.Piece());
}

std::string Describe(const SsdFolderReport& report, bool verified) {
  std::string text =
      Line("format_version", report.format_version) + Line("geometry", report.geometry);
  for (const auto& [name, value] : {std::pair{"slot_bytes", report.slot_bytes},
                                    {"slots", report.slots},
                                    {"blocks", report.blocks},
                                    {"users", report.users},
                                    {"stale_slots", report.stale_slots},
                                    {"damaged_records", report.damaged_records}}) {
    text += Line(name, value);
  }
  return verified ? text + Line("corrupt_blocks", report.corrupt_blocks) : text;
}

Status InspectOne(const std::string& folder, bool verify, const std::string& heading) {
  RECKV_ASSIGN_OR_RETURN(const SsdFolderReport report, InspectSsdFolder(folder, verify));
  RECKV_RETURN_IF_ERROR(cli::WriteOutput(cli::kStandardStream, heading + Describe(report, verify)));
  if (!verify || report.corrupt_blocks + report.damaged_records == 0) return {};
  return Unavailable(
      "%s has %d corrupt blocks and %d damaged records; a cache recomputes what they held, but "
      "check the disk",
      Quote(folder), report.corrupt_blocks, report.damaged_records);
}

}  // namespace

Status Inspect(cli::Arguments arguments) {
  bool verify = false;
  const Result<std::string> folder =
      ParseFolder({"reckv inspect",
                   "Describes an SSD cache folder and its shape-* subfolders. Changes nothing.\n",
                   {{"--verify", "", "Also read every block; exit with 1 if anything is damaged",
                     cli::StoreSwitch(verify)}}},
                  arguments);
  if (!folder.ok() || folder->empty()) return folder.status();
  RECKV_ASSIGN_OR_RETURN(std::vector<SsdFolderContents> parts, ListSsdFolders(*folder));
  // Beside its subfolders, a server keeps only an empty index, as a lock.
  if (parts.size() > 1 && parts[0].bytes == 0 && parts[0].geometry.empty())
    parts.erase(parts.begin());
  if (parts.empty()) return InspectOne(*folder, verify, "");
  Status outcome;
  for (const SsdFolderContents& part : parts) {
    const bool alone = parts.size() == 1 && part.path == *folder;
    const Status status =
        InspectOne(part.path, verify, alone ? "" : Line("folder", part.path.native()));
    if (outcome.ok()) outcome = status;
  }
  return outcome;
}

Status Clear(cli::Arguments arguments) {
  const Result<std::string> folder = ParseFolder(
      {"reckv clear",
       "Removes RecKV's files, and no others, from a folder that is not in use, and from its\n"
       "shape-* subfolders.\n"},
      arguments);
  if (!folder.ok() || folder->empty()) return folder.status();
  RECKV_ASSIGN_OR_RETURN(const uint64_t bytes, ClearSsdFolder(*folder));
  return cli::WriteOutput(cli::kStandardStream, absl::StrCat("removed ", bytes, " bytes\n"));
}

}  // namespace reckv::tools
