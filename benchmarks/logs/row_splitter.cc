#include "benchmarks/logs/row_splitter.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"

namespace reckv::bench {
namespace {

constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
constexpr size_t kNotFound = std::string_view::npos;

std::string_view TrimEnd(std::string_view text) {
  while (text.ends_with(' ') || text.ends_with('\t') || text.ends_with(kNoBreakSpace)) {
    text.remove_suffix(text.ends_with(kNoBreakSpace) ? 2 : 1);
  }
  return text;
}

// Whether two lines have as many tabs, and are thus rows even if the first has an open quote.
bool AreTabbedRows(std::string_view first, std::string_view second) {
  return first.find('\n') == kNotFound && first.find('\t') != kNotFound &&
         std::ranges::count(first, '\t') == std::ranges::count(second, '\t');
}

Status UnclosedQuote() {
  return InvalidArgument("a quote opens and never closes; close or double it");
}

}  // namespace

Status RowSplitter::AddLine(size_t number, std::string_view line) {
  if (open_row_.size() > kMaxRowBytes) RECKV_RETURN_IF_ERROR(AbandonOpenRow());
  if (separator_ == "\t" && AreTabbedRows(open_row_, line)) {
    const std::string text = std::exchange(open_row_, {});
    Split(text, /*quotes=*/false);
    RECKV_RETURN_IF_ERROR(sink_(row_line_, text, RowCells(cells_)));
  }
  if (open_row_.empty()) return StartRow(number, line, /*may_go_on=*/true);
  open_row_.append("\n").append(line);
  // Only a quote that is not doubled can close the open cell.
  if (absl::StrReplaceAll({line.data(), line.size()}, {{R"("")", ""}}).find('"') == kNotFound)
    return {};
  const End end = Split(open_row_, /*quotes=*/true);
  if (end != End::kWhole) return end == End::kInsideQuotes ? Status() : AbandonOpenRow();
  Status taken = sink_(row_line_, open_row_, RowCells(cells_));
  open_row_.clear();
  return taken;
}

Status RowSplitter::AbandonOpenRow() {
  if (open_row_.empty()) return {};
  const std::string text = std::exchange(open_row_, {});
  RECKV_RETURN_IF_ERROR(sink_(row_line_, text, UnclosedQuote()));
  for (size_t end = text.find('\n'); end != kNotFound;) {
    const size_t start = std::exchange(end, text.find('\n', end + 1)) + 1;
    RECKV_RETURN_IF_ERROR(StartRow(row_line_ + 1, std::string_view(text).substr(start, end - start),
                                   /*may_go_on=*/false));
  }
  return {};
}

Status RowSplitter::StartRow(size_t number, std::string_view line, bool may_go_on) {
  row_line_ = number;
  if (IsBlank(line)) return {};
  End end = Split(line, /*quotes=*/true);
  // Between tabs, quotes that do not enclose a cell are part of its text.
  if (end == End::kTextAfterQuotes && separator_ == "\t") end = Split(line, /*quotes=*/false);
  if (end == End::kWhole) return sink_(number, line, RowCells(cells_));
  if (end == End::kInsideQuotes) {
    if (!may_go_on) return sink_(number, line, UnclosedQuote());
    open_row_ = line;
    return {};
  }
  return sink_(
      number, line,
      InvalidArgument("text follows a closing quote in %s; double the quotes inside a cell",
                      Quote(line)));
}

// Neither mode of libcsv reads the titles that real logs hold. The strict one refuses `12" mix`,
// and the lenient one silently joins `"Weird Al" Yankovic` to the rows below, up to the next quoted
// cell. Its separator is also one byte, which rules out "::".
RowSplitter::End RowSplitter::Split(std::string_view row, bool quotes) {
  cells_.clear();
  unquoted_.clear();
  unquoted_.reserve(row.size());  // Cells point into it, so it must not move.
  const auto find_separator = [&] {
    return separator_.size() == 1 ? row.find(separator_[0]) : row.find(separator_);
  };
  for (size_t end = 0; end != kNotFound;) {
    row = SkipSpace(row);
    if (!quotes || !row.starts_with('"')) {
      end = find_separator();
      cells_.push_back(TrimEnd(row.substr(0, end)));
    } else {
      const size_t start = unquoted_.size();
      do {
        const size_t quote = row.find('"', 1);
        if (quote == kNotFound) return End::kInsideQuotes;
        const bool doubled = row.substr(quote + 1).starts_with('"');
        unquoted_ += row.substr(1, doubled ? quote : quote - 1);
        row.remove_prefix(quote + 1);
      } while (row.starts_with('"'));
      cells_.push_back(TrimEnd(SkipSpace(std::string_view(unquoted_).substr(start))));
      end = find_separator();
      if (!TrimEnd(row.substr(0, end)).empty()) return End::kTextAfterQuotes;
    }
    if (end != kNotFound) row.remove_prefix(end + separator_.size());
  }
  while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
  return End::kWhole;
}

std::string_view RowSplitter::SkipSpace(std::string_view text) const {
  while (text.starts_with(' ') || text.starts_with(kNoBreakSpace) ||
         (text.starts_with('\t') && separator_ != "\t")) {
    text.remove_prefix(text.starts_with(kNoBreakSpace) ? 2 : 1);
  }
  return text;
}

}  // namespace reckv::bench
