#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"
#include "reckv/status.h"

namespace reckv::bench {

inline constexpr size_t kMaxRowBytes = 64 * kMiB;  // A row may be a user's whole history.

using RowCells = std::span<const std::string_view>;

// Turns the lines of a table into rows of trimmed cells, less any empty ones at a row's end. A
// quoted cell may go on over several lines. A separator of " " stands for any run of spaces.
class RowSplitter {
 public:
  // Receives each row that is not blank, or its fault, with the number of its first line.
  using Sink = std::function<Status(size_t line, std::string_view text, const Result<RowCells>&)>;

  RowSplitter(std::string_view separator, Sink sink)
      : separator_(separator), sink_(std::move(sink)) {}

  Status AddLine(size_t number, std::string_view line);
  // Reports a row whose quote is still open, and takes the lines after its first as rows.
  Status AbandonOpenRow();

 private:
  enum class End : uint8_t { kWhole, kInsideQuotes, kTextAfterQuotes };

  Status StartRow(size_t number, std::string_view line, bool may_go_on);
  // Fills cells_. Without `quotes`, a quote is text like any other.
  End Split(std::string_view row, bool quotes);
  std::string_view SkipSpace(std::string_view text) const;

  const std::string_view separator_;
  const Sink sink_;
  size_t row_line_ = 0;
  std::string open_row_;  // The lines so far of a row whose quote is open.
  std::string unquoted_;  // The text of the cells that had quotes.
  std::vector<std::string_view> cells_;
};

}  // namespace reckv::bench
