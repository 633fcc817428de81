// `reckv inspect` and `reckv clear`.
#include <string>
#include <utility>

#include "cli/files.h"
#include "cli/flags.h"
#include "cli/wording.h"
#include "reckv/ssd_folder.h"
#include "subcommands.h"

namespace reckv::tools {
namespace {

// Parses a command that takes one folder. The folder stays empty after --help.
Result<std::string> ParseFolder(cli::Command command, cli::Arguments arguments) {
  std::string folder;
  command.flags.push_back({"DIR", "PATH", "One folder of ssd_cache_dir", cli::StoreText(folder)});
  const Result<bool> go_on = cli::ParseFlags(command, arguments);
  if (!go_on.ok()) return go_on.status();
  if (!*go_on) return std::string();
  if (folder.empty()) return cli::BadInput("DIR is missing; name an SSD cache folder");
  return folder;
}

std::string Line(std::string name, const std::string& value) {
  constexpr size_t kValueColumn = 17;
  name.resize(kValueColumn, ' ');
  return name + value + '\n';
}

std::string Describe(const SsdFolderReport& report, bool verified) {
  std::string text = Line("format_version", std::to_string(report.format_version)) +
                     Line("geometry", report.geometry);
  for (const auto& [name, value] : {std::pair{"slot_bytes", report.slot_bytes},
                                    {"slots", report.slots},
                                    {"blocks", report.blocks},
                                    {"users", report.users},
                                    {"stale_slots", report.stale_slots},
                                    {"damaged_records", report.damaged_records}}) {
    text += Line(name, std::to_string(value));
  }
  return verified ? text + Line("corrupt_blocks", std::to_string(report.corrupt_blocks)) : text;
}

Status InspectOne(const std::string& folder, bool verify, const std::string& heading) {
  const Result<SsdFolderReport> report = InspectSsdFolder(folder, verify);
  if (!report.ok()) return report.status();
  Status written = cli::WriteOutput(cli::kStandardStream, heading + Describe(*report, verify));
  if (!written.ok() || !verify || report->corrupt_blocks + report->damaged_records == 0) {
    return written;
  }
  return cli::Failure(cli::Quote(folder) + " has " + std::to_string(report->corrupt_blocks) +
                      " corrupt blocks and " + std::to_string(report->damaged_records) +
                      " damaged records; a cache recomputes what they held, but check the disk");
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
  const Result<std::vector<SsdFolderContents>> listed = ListSsdFolders(*folder);
  if (!listed.ok()) return listed.status();
  std::vector<SsdFolderContents> parts = *listed;
  // Beside its subfolders, a server keeps only an empty index, as a lock.
  if (parts.size() > 1 && parts[0].bytes == 0 && parts[0].geometry.empty())
    parts.erase(parts.begin());
  if (parts.empty()) return InspectOne(*folder, verify, "");
  Status outcome;
  for (const SsdFolderContents& part : parts) {
    const bool alone = parts.size() == 1 && part.path == *folder;
    const Status status = InspectOne(part.path, verify, alone ? "" : Line("folder", part.path));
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
  const Result<uint64_t> bytes = ClearSsdFolder(*folder);
  if (!bytes.ok()) return bytes.status();
  return cli::WriteOutput(cli::kStandardStream, "removed " + std::to_string(*bytes) + " bytes\n");
}

}  // namespace reckv::tools
