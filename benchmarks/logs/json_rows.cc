#include "benchmarks/logs/json_rows.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {

Status JsonRows::Split(std::string_view line) {
  constexpr JsonRules kRules = {.remedy = "write one JSON object on each line, with double quotes",
                                .max_depth = kMaxDepth};
  RECKV_ASSIGN_OR_RETURN(const JsonDocument json, JsonDocument::Parse(line, kRules));
  if (!json.root().is_object())
    return InvalidArgument("%s is not a JSON object; write one on each line", Quote(line));
  for (std::string& cell : cells_) cell.clear();
  AddValue(json.root(), /*lists=*/0);
  return {};
}

bool JsonRows::AddValue(JsonValue value, int lists) {
  if (!value.is_list() && !value.is_object()) {
    const std::optional<bool> on = value.boolean();
    std::string text = on ? (*on ? "1" : "0") : value.Text();
    if (lists > 0 && value.string())
      text = '"' + absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}) + '"';
    AddToCell(text, lists);
    return true;
  }
  const size_t path_bytes = path_.size();
  bool added = false;
  for (const JsonValue inner : value) {
    if (value.is_object()) path_.append(path_.empty() ? "" : ".").append(inner.key());
    added |= AddValue(inner, lists + (value.is_list() ? 1 : 0));
    path_.resize(path_bytes);
  }
  if (value.is_list() && lists == 0 && !added) AddToCell("[]", lists);
  return added;
}

void JsonRows::AddToCell(const std::string& text, int lists) {
  auto column = columns_.find(path_);
  if (column == columns_.end()) {
    if (frozen_ || header_.size() == kMaxColumns) return;
    column = columns_.emplace(path_, header_.size()).first;
    header_.push_back(path_);
    cells_.emplace_back();
  }
  std::string& cell = cells_[column->second];
  if (lists == 0) {
    cell = text;
  } else {
    if (!cell.empty()) cell.back() = ',';
    absl::StrAppend(&cell, cell.empty() ? "[" : "", lists > 1 ? "(" + text + ")" : text, "]");
  }
}

}  // namespace reckv::bench
