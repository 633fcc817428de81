#include "benchmarks/logs/layout.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/ascii.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"
#include "benchmarks/logs/row_splitter.h"

namespace reckv::bench {
namespace {

// Among equals the first wins: a file with semicolons may also have a comma in every row.
constexpr std::array<std::string_view, 6> kSeparators = {"\t", "::", ";", "|", ",", " "};
constexpr size_t kMaxTitleLines = 200;
constexpr size_t kNoHeader = SIZE_MAX;

// A row whose quotes go on over several lines stands at its first, and the others are left empty.
std::vector<TextRow> SplitAll(std::span<const std::string> lines, std::string_view separator) {
  std::vector<TextRow> rows(lines.size());
  RowSplitter splitter(separator,
                       [&](size_t line, std::string_view, const Result<RowCells>& cells) {
                         if (cells.ok()) rows[line].assign(cells->begin(), cells->end());
                         return Status();
                       });
  for (size_t i = 0; i < lines.size(); ++i) std::ignore = splitter.AddLine(i, lines[i]);
  return rows;
}

bool IsValue(const std::string& cell) { return ParseDecimal(cell) || IsDate(cell); }
bool HasValue(const TextRow& row) { return std::ranges::any_of(row, IsValue); }

bool NamesRole(const TextRow& row, Role role, const ColumnChoices& choices) {
  return (IsColumnName(choices[role]) ? FindColumn(row, choices[role]) : ColumnNamedAs(row, role))
      .has_value();
}

// The first row that names two roles. A row of data ends the search, lest it be taken for a title.
size_t FindHeader(const std::vector<TextRow>& rows, const ColumnChoices& choices) {
  for (size_t i = 0; i < std::min(rows.size(), kMaxTitleLines); ++i) {
    // Data may hold such words as "movie" and "click" too, but then beside a time or an id.
    const size_t roles = HasValue(rows[i]) ? kItemColumn + 1 : choices.size();
    int named = 0;
    for (size_t role = 0; role < roles; ++role)
      named += NamesRole(rows[i], static_cast<Role>(role), choices);
    if (named >= 2) return i;
    if (rows[i].size() >= 2 && IsValue(rows[i][0]) &&
        HasValue({rows[i].begin() + 1, rows[i].end()}))
      break;
  }
  return kNoHeader;
}

// pandas calls columns 0, 1, 2 and so on. That is no event if the next row has a time.
bool HasNumberedHeader(std::span<const TextRow> rows) {
  if (rows.size() < 2 || rows[0].size() < 3) return false;
  const size_t first = rows[0][0].empty() ? 1 : 0;  // The index has no name.
  for (size_t i = first; i < rows[0].size(); ++i) {
    if (rows[0][i] != std::to_string(i - first)) return false;
  }
  return first == 1 || std::ranges::any_of(rows[1], [](const std::string& cell) {
           return IsDate(cell) || IsPlausibleTime(ParseTicks(cell).value_or(0));
         });
}

// The most common number of cells, if two or more, and how many rows have it.
std::pair<size_t, size_t> CommonWidth(const std::vector<TextRow>& rows) {
  std::map<size_t, size_t> counts = {{0, 0}};
  for (const TextRow& row : rows) counts[row.size()] += row.size() >= 2;
  return *std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; });
}

// If every row is longer than the header, the header leaves columns unnamed. R leaves out the name
// of the first, which numbers the rows.
void WidenHeader(const std::vector<TextRow>& rows, LogLayout& layout) {
  size_t least = rows.empty() ? 0 : SIZE_MAX;
  for (const TextRow& row : rows) least = std::min(least, row.size());
  if (least == layout.width + 1 && ColumnValues::Of({}, rows, 0, '\0').row_numbers) {
    layout.header.insert(layout.header.begin(), "");
  } else if (least > layout.width) {
    LogWarning("the header lacks names, so its %d are taken for the first columns; add the others",
               layout.width);
  }
  layout.filled = std::max(layout.filled, least);
  layout.width = std::max(layout.width, least);
  layout.header.resize(layout.width);
}

// Gives the rows below the header.
Result<std::vector<TextRow>> DetectTable(std::span<const std::string> lines,
                                         const ColumnChoices& choices, LogLayout& layout) {
  std::vector<TextRow> rows;
  size_t header = kNoHeader;
  size_t most_agreeing = 0;
  for (const std::string_view separator : kSeparators) {
    std::vector<TextRow> split = SplitAll(lines, separator);
    const auto [width, agreeing] = CommonWidth(split);
    // Words of a title can look like a header, but the rows below then have another shape.
    header = FindHeader(split, choices);
    if (separator == " " && agreeing <= most_agreeing) header = kNoHeader;
    if (header == kNoHeader && agreeing <= most_agreeing) continue;
    most_agreeing = agreeing;
    layout = {.separator = separator, .width = width};
    rows = std::move(split);
    if (header != kNoHeader) break;
  }
  if (rows.empty()) {
    return InvalidArgument(
        "found no columns in %s; separate them with commas, tabs, ;, |, :: or spaces",
        Quote(lines.front()));
  }
  // A header of unknown names is a row of words above a row with numbers.
  const auto top = std::ranges::find_if(
      rows, [&](const TextRow& row) { return row.size() >= layout.width || HasValue(row); });
  if (header == kNoHeader && top + 1 < rows.end() && !HasValue(*top) && HasValue(top[1]))
    header = top - rows.begin();
  if (header != kNoHeader) {
    layout.header = rows[header];
    layout.titles = header;
    layout.first_row = header + 1;
    for (const std::string& name : layout.header)
      layout.first_row += std::ranges::count(name, '\n');
    layout.width = layout.header.size();
  } else {
    const auto is_comment = [](const std::string& line) {
      return line.empty() || line.starts_with("# ") || line.starts_with("% ");
    };
    layout.first_row = std::ranges::find_if_not(lines, is_comment) - lines.begin();
    if (HasNumberedHeader(std::span(rows).subspan(layout.first_row))) ++layout.first_row;
    layout.titles = layout.first_row;
  }
  const size_t usual = std::ranges::find(rows, layout.width, &TextRow::size) - rows.begin();
  layout.filled = layout.width;
  layout.width += layout.EmptyLastCells(lines[header == kNoHeader ? usual : header]);
  rows.erase(rows.begin(), rows.begin() + static_cast<ptrdiff_t>(layout.first_row));
  std::erase_if(rows, [&](const TextRow& row) { return row.empty() || row == layout.header; });
  if (header != kNoHeader) WidenHeader(rows, layout);
  return rows;
}

// A line that cannot be read is reported when its turn comes, unless none can.
Result<std::vector<TextRow>> DetectJson(std::span<const std::string> lines, JsonRows& json,
                                        LogLayout& layout) {
  std::vector<TextRow> rows;
  Status failure;
  for (const std::string& line : lines) {
    if (IsBlank(line)) continue;
    const Status split = json.Split(line);
    if (split.ok()) rows.push_back(json.cells());
    if (failure.ok()) failure = split;
  }
  json.Freeze();
  layout = {.header = json.header(), .width = json.header().size()};
  if (rows.empty()) return failure;
  if (layout.width == 0)
    return InvalidArgument("its objects have no keys; give each a user and an item");
  return rows;
}

}  // namespace

size_t LogLayout::EmptyLastCells(std::string_view line) const {
  if (is_json() || separator == " ") return 0;
  line.remove_prefix(line.find_last_not_of(std::string(separator) + " \"") + 1);
  return std::ranges::count(line, separator[0]) / separator.size();
}

Result<LogLayout> DetectLayout(std::span<const std::string> lines, const ColumnChoices& choices,
                               JsonRows& json) {
  std::string start;
  for (const char letter :
       std::string_view(*std::ranges::find_if_not(lines, IsBlank)).substr(0, 64)) {
    if (!absl::ascii_isspace(letter)) start += letter;
  }
  if (start == "[" || start.starts_with("[{") || start.starts_with("[["))
    return InvalidArgument("it is one JSON list; make it JSON Lines, as with: jq -c '.[]' FILE");
  // An id in braces, as Windows writes them, starts no object.
  const bool is_json = start == "{" || start.starts_with("{\"") || start.starts_with("{'") ||
                       start.starts_with("{u'");
  LogLayout layout;
  RECKV_ASSIGN_OR_RETURN(
      const std::vector<TextRow> rows,
      is_json ? DetectJson(lines, json, layout) : DetectTable(lines, choices, layout));
  if (layout.width > JsonRows::kMaxColumns && !layout.header.empty()) {
    return InvalidArgument("it has %d columns, over the limit of %d; keep only those that you need",
                           layout.width, JsonRows::kMaxColumns);
  }
  RECKV_ASSIGN_OR_RETURN(
      layout.columns,
      ChooseColumns(layout.header, rows, std::min(layout.width, JsonRows::kMaxColumns), choices));
  return layout;
}

}  // namespace reckv::bench
