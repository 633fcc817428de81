#include "inspect_release.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "cli/files.h"
#include "reckv/model_diff.h"

namespace reckv::tools {
namespace {

const char* Verdict(const ModelDiff& diff) {
  if (!diff.trunk.empty()) return "no blocks";
  const bool loses_rows = std::ranges::any_of(
      diff.tables, [](const TableDiff& table) { return table.changed + table.removed > 0; });
  if (loses_rows || !diff.history.empty())
    return "each history's blocks before its first changed token";
  return "all blocks";
}

std::string DescribeTable(const TableDiff& table) {
  std::string text =
      Formatted("embeddings.%s.weight: %d rows kept (%d moved), %d changed, %d added, %d removed",
                table.name, table.kept, table.moved, table.changed, table.added, table.removed);
  if (table.changed == 0) return text;
  return Formatted("%s; changed ids: %s%s", text, absl::StrJoin(table.changed_examples, ", "),
                   table.changed > std::ssize(table.changed_examples) ? ", ..." : "");
}

}  // namespace

Status InspectRelease(const std::string& old_folder, const std::string& new_folder,
                      const Options& options) {
  RECKV_ASSIGN_OR_RETURN(const ModelDiff diff, DiffModels(old_folder, new_folder, options));
  std::string text;
  const auto add = [&](const char* name, const std::string& value) {
    text += Formatted("%-9s%s\n", name, value);
  };
  add("keeps", Verdict(diff));
  if (diff.trunk.empty()) add("trunk", "unchanged");
  for (const std::string& name : diff.trunk) add("trunk", name + " differs");
  for (const std::string& key : diff.history) add("history", key + " differs");
  for (const TableDiff& table : diff.tables) add("table", DescribeTable(table));
  return cli::WriteOutput(cli::kStandardStream, text);
}

}  // namespace reckv::tools
