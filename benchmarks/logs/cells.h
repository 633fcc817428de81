// The text of an interaction log: rows into cells, and cells into ids, numbers and lists.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace reckv::bench {

// Splits rows as CSV does, and trims the cells. A separator of " " stands for any run of spaces.
class RowSplitter {
 public:
  enum class End : uint8_t { kWhole, kInsideQuotes, kTextAfterQuotes };

  explicit RowSplitter(std::string_view separator) : separator_(separator) {}

  // The cells, less any empty ones at the end, stay valid until `row` changes or the next call.
  // Between tabs, quotes that do not enclose a cell are part of its text.
  End Split(std::string_view row);
  // The same, with every quote taken as text.
  void SplitUnquoted(std::string_view row) { SplitCells(row, /*quotes=*/false); }
  // Whether two lines have as many tabs, and are thus rows even if the first has an open quote.
  bool AreTabbedRows(std::string_view first, std::string_view second) const;
  const std::vector<std::string_view>& cells() const { return cells_; }

 private:
  End SplitCells(std::string_view row, bool quotes);
  std::string_view SkipSpace(std::string_view text) const;

  std::string_view separator_;
  std::vector<std::string_view> cells_;
  std::string unquoted_;
};

// A finite number, with a decimal point or comma.
std::optional<double> ParseDecimal(std::string_view cell);

// An integer of 64 bits, signed or not and perhaps spelt as a float, is itself. Other text is
// hashed.
int64_t ParseId(std::string_view cell);

// Whether the cell is empty, or one of the ways in which dumps spell a value that is not there.
bool IsMissing(std::string_view cell);

// "[1, 2]", "(1, 2)" or "{1,2}".
bool IsBracketed(std::string_view cell);

// Gives the elements of a list, as Python, NumPy, JSON or SQL print one: without brackets, quotes,
// or a wrapper such as np.int64(). With no `separator` in the cell, spaces separate them.
void SplitListCell(std::string_view cell, char separator, std::vector<std::string_view>& elements);

}  // namespace reckv::bench
