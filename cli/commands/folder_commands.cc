// `reckv inspect` and `reckv clear`.
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/files.h"
#include "cli/flags.h"
#include "inspect_release.h"
#include "reckv/ssd_folder.h"
#include "subcommands.h"

namespace reckv::tools {
namespace {

// Parses a command whose first argument is a folder. The folder stays empty after --help.
Result<std::string> ParseFolder(cli::Command& command, const char* help, cli::Arguments arguments) {
  std::string folder;
  command.flags.insert(command.flags.begin(), {"DIR", "PATH", help, cli::StoreText(folder)});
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

Status InspectTree(const std::string& folder, bool verify) {
  RECKV_ASSIGN_OR_RETURN(std::vector<SsdFolderContents> parts, ListSsdFolders(folder));
  // Beside its subfolders, a server keeps only an empty index, as a lock.
  if (parts.size() > 1 && parts[0].bytes == 0 && parts[0].geometry.empty())
    parts.erase(parts.begin());
  if (parts.empty()) return InspectOne(folder, verify, "");
  Status outcome;
  for (const SsdFolderContents& part : parts) {
    const bool alone = parts.size() == 1 && part.path == folder;
    const Status status =
        InspectOne(part.path, verify, alone ? "" : Line("folder", part.path.native()));
    if (outcome.ok()) outcome = status;
  }
  return outcome;
}

}  // namespace

Status Inspect(cli::Arguments arguments) {
  bool verify = false;
  std::string new_model;
  Options options;
  cli::Command command = {
      "reckv inspect",
      "Describes an SSD cache folder and its shape-* subfolders. Given two model folders, it says\n"
      "which of the first one's cached blocks the second would keep. Changes nothing.\n",
      {{"NEW", "PATH", "The new model's folder", cli::StoreText(new_model)},
       {"--verify", "", "Also read every block; exit with 1 if anything is damaged",
        cli::StoreSwitch(verify)},
       {"--cpu-math", "MATH", "That of both models: auto, int16, or fp32, as for a GPU",
        [&](const std::string& text) { return options.Set("cpu_math", text); }}}};
  const Result<std::string> folder =
      ParseFolder(command, "One folder of ssd_cache_dir, or the old model's", arguments);
  if (!folder.ok() || folder->empty()) return folder.status();
  if (new_model.empty()) {
    if (!command.given.contains("--cpu-math")) return InspectTree(*folder, verify);
    return InvalidArgument(
        "--cpu-math is for two model folders, and one is named; name the new one");
  }
  if (verify)
    return InvalidArgument("--verify is for one SSD cache folder, and two are named; name one");
  return InspectRelease(*folder, new_model, options);
}

Status Clear(cli::Arguments arguments) {
  cli::Command command = {
      "reckv clear",
      "Removes RecKV's files, and no others, from a folder that is not in use, and from its\n"
      "shape-* subfolders.\n"};
  const Result<std::string> folder = ParseFolder(command, "One folder of ssd_cache_dir", arguments);
  if (!folder.ok() || folder->empty()) return folder.status();
  RECKV_ASSIGN_OR_RETURN(const uint64_t bytes, ClearSsdFolder(*folder));
  return cli::WriteOutput(cli::kStandardStream, absl::StrCat("removed ", bytes, " bytes\n"));
}

}  // namespace reckv::tools
