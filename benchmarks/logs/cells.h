// Reads the cells of an interaction log as ids, numbers and lists.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/parse.h"

namespace reckv::bench {

// Whether the line has no value in any cell, whatever its separator.
bool IsBlank(std::string_view line);

// A finite number, with a decimal point or comma.
std::optional<double> ParseDecimal(std::string_view cell);

// Gives "7" for "7.0" or "7,00", which is how pandas and spreadsheets may write a whole number.
std::string_view WithoutPointZero(std::string_view cell);

// A 64-bit integer, signed or not and perhaps spelt as a float, is itself. Other text is hashed.
int64_t ParseId(std::string_view cell);

// Whether the cell is empty, or one of the ways in which dumps spell a value that is not there.
bool IsMissing(std::string_view cell);

// "[1, 2]", "(1, 2)" or "{1,2}".
bool IsBracketed(std::string_view cell);

// Gives the elements of a list, as Python, NumPy, JSON or SQL print one: without brackets, quotes,
// or a wrapper such as np.int64(). With no `separator` in the cell, spaces separate them.
void SplitListCell(std::string_view cell, char separator, std::vector<std::string_view>& elements);

}  // namespace reckv::bench
