// It compares the very parts, digests and verdicts that the keys are made of.
#include "hstu/model_diff.h"

#include <algorithm>
#include <utility>

#include "base/bad_alloc.h"
#include "base/config/option_table.h"
#include "base/status.h"
#include "hstu/run/arithmetic.h"
#include "hstu/weights/files/model_files.h"
#include "hstu/weights/row_digests.h"
#include "hstu/weights/trunk.h"

namespace reckv {
namespace {

std::vector<std::string> DiffTrunks(std::span<const TrunkPart> before,
                                    std::span<const TrunkPart> after) {
  std::vector<std::string> names;
  for (const TrunkPart& part : after) {
    if (std::ranges::count(before, part) == 0) names.push_back(part.name);
  }
  for (const TrunkPart& part : before) {
    if (std::ranges::count(after, part.name, &TrunkPart::name) == 0) names.push_back(part.name);
  }
  return names;
}

// These are the settings of HistoryCap.
std::vector<std::string> DiffHistoryRules(const ModelConfig& before, const ModelConfig& after) {
  const auto drops = [](const ModelConfig& config) {
    return config.unknown_items == UnknownItems::kDrop;
  };
  std::vector<std::string> keys;
  if (before.truncate_history && after.truncate_history &&
      before.max_events() != after.max_events())
    keys.emplace_back("max_seq_len");
  if (before.truncate_history != after.truncate_history) keys.emplace_back("truncate_history");
  if (drops(before) != drops(after)) keys.emplace_back("unknown_items");
  if (before.sort_by_time != after.sort_by_time) keys.emplace_back("sort_by_time");
  return keys;
}

Result<Arena> DigestsOf(const Weights& weights, size_t table) {
  const Tensor& rows = weights.embeddings[table];
  Result<Arena> digests = Arena::Map(rows.rows * sizeof(uint64_t));
  if (!digests.ok()) return digests.status().At("the digests of a table's rows");
  RECKV_RETURN_IF_ERROR(DigestTable(weights, rows, digests->array<uint64_t>()));
  return digests;
}

Result<TableDiff> DiffTables(const Weights& before, const Weights& after, size_t table) {
  RECKV_ASSIGN_OR_RETURN(const Arena old_digests, DigestsOf(before, table));
  RECKV_ASSIGN_OR_RETURN(const Arena new_digests, DigestsOf(after, table));
  const IdTable& old_ids = before.id_tables[table];
  const IdTable& new_ids = after.id_tables[table];
  TableDiff diff = {new_ids.name()};
  for (int64_t row = 0; row < new_ids.rows(); ++row) {
    const int64_t id = new_ids.IdOfRow(row);
    // Most rows stay where they were, and those need no lookup.
    const int64_t old_row = row < old_ids.rows() && old_ids.IdOfRow(row) == id ? row
                            : old_ids.Accepts(id)                              ? old_ids.RowOfId(id)
                                                                               : IdTable::kUnlisted;
    if (old_row == IdTable::kUnlisted) {
      ++diff.added;
    } else if (old_digests.array<uint64_t>()[old_row] == new_digests.array<uint64_t>()[row]) {
      ++diff.kept;
      diff.moved += old_row != row ? 1 : 0;
    } else if (++diff.changed <= int64_t{TableDiff::kMaxExamples}) {
      diff.changed_examples.push_back(id);
    }
  }
  diff.removed = old_ids.rows() - diff.kept - diff.changed;
  return diff;
}

}  // namespace

Result<ModelDiff> DiffWeights(const Weights& before, const Weights& after, const Options& options) {
  ModelDiff diff = {DiffTrunks(TrunkOf(before), TrunkOf(after)),
                    DiffHistoryRules(before.config, after.config)};
  // With a table more or fewer, the tokens after it all move.
  if (before.config.context_tables.size() != after.config.context_tables.size())
    diff.trunk.emplace_back("context_tables");
  if (before.config.action_table.has_value() != after.config.action_table.has_value())
    diff.trunk.emplace_back("action_table");
  if (diff.trunk.empty()) {
    RECKV_ASSIGN_OR_RETURN(const Arithmetic old_math, ChooseArithmetic(before, options, true));
    RECKV_ASSIGN_OR_RETURN(const Arithmetic new_math, ChooseArithmetic(after, options, true));
    if (old_math.version != new_math.version) diff.trunk.emplace_back("arithmetic");
  }
  if (before.embeddings.size() != after.embeddings.size()) return diff;
  for (size_t table = 0; table < after.embeddings.size(); ++table) {
    RECKV_ASSIGN_OR_RETURN(diff.tables.emplace_back(), DiffTables(before, after, table));
  }
  return diff;
}

Result<ModelDiff> DiffModels(const std::filesystem::path& old_folder,
                             const std::filesystem::path& new_folder, const Options& options) {
  return CatchingBadAlloc([&]() -> Result<ModelDiff> {
    RECKV_RETURN_IF_ERROR(ValidateModelOptions(options));
    RECKV_ASSIGN_OR_RETURN(const Weights before, LoadWeights(old_folder));
    RECKV_ASSIGN_OR_RETURN(const Weights after, LoadWeights(new_folder));
    return DiffWeights(before, after, options);
  });
}

}  // namespace reckv
