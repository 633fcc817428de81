#include "benchmarks/report/words.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace reckv::bench {
namespace {

struct Unit {
  const char* name;
  double size;
};

// In the largest of `units`, which rise, that leaves at least `least`.
std::string InUnits(double value, double least, std::initializer_list<Unit> units) {
  const Unit* chosen = units.begin();
  for (const Unit& unit : units) {
    if (value >= least * unit.size) chosen = &unit;
  }
  return Figure(value / chosen->size) + " " + chosen->name;
}

}  // namespace

std::string Count(uint64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string Count(uint64_t count, const char* noun) {
  return Count(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string Figure(double value) {
  if (value >= 100 && value < 1e18) return Count(std::llround(value));
  return absl::StrFormat("%.3g", value);
}

std::string Percent(double share) { return absl::StrFormat("%.1f%%", 100 * share); }

std::string Milliseconds(double ms) {
  return absl::StrFormat("%.*f", ms < 10 ? 3 : ms < 1000 ? 1 : 0, ms);
}

std::string Latency(double ms) { return Figure(ms) + " ms"; }

std::string Bytes(double gib) {
  if (gib == 0) return "0";
  return InUnits(
      gib, /*least=*/1,
      {{"KiB", 0x1p-20}, {"MiB", 0x1p-10}, {"GiB", 1}, {"TiB", 0x1p10}, {"PiB", 0x1p20}});
}

std::string TimeSpan(double seconds) {
  constexpr double kDay = 86400;
  return InUnits(
      seconds, /*least=*/2,
      {{"seconds", 1}, {"minutes", 60}, {"hours", 3600}, {"days", kDay}, {"years", 365.25 * kDay}});
}

std::string ListOf(const std::vector<std::string>& parts) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    text += (i == 0 ? "" : i + 1 < parts.size() ? ", " : " and ") + parts[i];
  }
  return text;
}

std::string Wrap(const std::string& text, int indent) {
  std::string lines;
  size_t line_start = 0;
  for (const absl::string_view word : absl::StrSplit(text, ' ')) {
    const size_t column = lines.size() - line_start;
    if (column > static_cast<size_t>(indent) && column + 1 + word.size() > kTextColumns) {
      lines += '\n';
      line_start = lines.size();
      lines.append(indent, ' ');
    } else if (!lines.empty()) {
      lines += ' ';
    }
    lines.append(word.data(), word.size());
  }
  return lines + '\n';
}

}  // namespace reckv::bench
