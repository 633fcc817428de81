#include "benchmarks/logs/reader.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/logs/cells.h"
#include "cli/line_reader.h"

namespace reckv::bench {
namespace {

constexpr size_t kMaxLogEvents = 1'000'000'000;
constexpr size_t kLinesToDetect = 1000;
constexpr size_t kBytesToDetect = 2 * kMiB;

Status AtLine(size_t line, const Status& error) { return error.At(absl::StrCat("line ", line)); }

// Takes lines, and holds the first ones back until they have shown the layout.
class LogBuilder {
 public:
  LogBuilder(const LogOptions& options, const EventChecks& checks)
      : options_(options), checks_(checks) {}

  Status AddLine(std::string_view line) {
    if (line.find('\0') != std::string_view::npos)
      return RefuseLine(
          InvalidArgument("it is not text, or is UTF-16 without a byte-order mark; unpack the "
                          "file, or export it as CSV in UTF-8"));
    ++lines_;
    if (events_) return Take(line, lines_);
    head_bytes_ += head_.emplace_back(line).size();
    return head_.size() < kLinesToDetect && head_bytes_ < kBytesToDetect ? Status() : Detect();
  }

  // Counts a line that has no text to give.
  Status RefuseLine(const Status& cause) {
    if (!options_.skip_bad_rows) return AtLine(lines_ + 1, cause);
    RECKV_RETURN_IF_ERROR(BadRow(lines_ + 1, cause));
    return AddLine("");
  }

  Result<Log> Finish() && {
    if (!events_) RECKV_RETURN_IF_ERROR(Detect());
    if (splitter_) RECKV_RETURN_IF_ERROR(splitter_->AbandonOpenRow());
    if (!events_ || events_->size() == 0) {
      if (skipped_rows_ > 0) return first_skipped_.At("no row can be read");
      return InvalidArgument("it holds no events; give a row for each");
    }
    Log log = std::move(*events_).Finish();
    if (skipped_rows_ > 0) {
      LogWarning("skipped %d %s that cannot be read; the first is %s", skipped_rows_,
                 skipped_rows_ == 1 ? "row" : "rows", first_skipped_.message());
    }
    log.skipped_rows = skipped_rows_;
    return log;
  }

 private:
  Status BadRow(size_t line, const Status& cause) {
    if (!options_.skip_bad_rows)
      return InvalidArgument("line %d: %s, or give --skip-bad-rows", line, cause.message());
    if (skipped_rows_++ == 0) first_skipped_ = AtLine(line, cause);
    return {};
  }

  Status Detect() {
    const std::vector<std::string> head = std::exchange(head_, {});
    head_bytes_ = 0;
    const auto top = std::ranges::find_if_not(head, IsBlank);
    if (top == head.end()) return {};
    const size_t first_line = lines_ - head.size() + 1;
    const Result<LogLayout> layout = DetectLayout(head, options_.columns, json_);
    if (!layout.ok()) return AtLine(first_line + (top - head.begin()), layout.status());
    layout_ = *layout;
    if (!layout_.is_json())
      splitter_.emplace(layout_.separator, std::bind_front(&LogBuilder::AddRow, this));
    events_.emplace(layout_, checks_, options_.time_format);
    for (size_t i = 0; i < head.size(); ++i) {
      if (i >= layout_.first_row) {
        RECKV_RETURN_IF_ERROR(Take(head[i], first_line + i));
      } else if (i < layout_.titles && !IsBlank(head[i])) {
        LogInfo("line %d is a title or a comment, and no event: %s", first_line + i,
                Quote(head[i]));
      }
    }
    return {};
  }

  Status Take(std::string_view line, size_t number) {
    if (splitter_) return splitter_->AddLine(number, line);
    if (IsBlank(line)) return {};
    if (const Status split = json_.Split(line); !split.ok()) return BadRow(number, split);
    json_cells_.assign(json_.cells().begin(), json_.cells().end());
    return AddRow(number, line, RowCells(json_cells_));
  }

  Status AddRow(size_t line, std::string_view text, const Result<RowCells>& cells) {
    if (!cells.ok()) return BadRow(line, cells.status());
    if (cells->empty() || !events_) return {};
    // Files that were joined repeat the header.
    const auto [cell, name] = std::ranges::mismatch(*cells, layout_.header);
    if (cell == cells->end() && (name == layout_.header.end() || name->empty())) return {};
    if (const Status added = events_->AddRow(*cells, text); !added.ok()) return BadRow(line, added);
    if (events_->size() <= kMaxLogEvents) return {};
    return InvalidArgument("line %d: the log is over the limit of %d events; give a part of it",
                           line, kMaxLogEvents);
  }

  const LogOptions& options_;
  const EventChecks& checks_;
  std::vector<std::string> head_;
  size_t head_bytes_ = 0;
  LogLayout layout_;
  std::optional<EventCollector> events_;  // Set once the layout is known.

  std::optional<RowSplitter> splitter_;  // Set if the layout is a table, and not JSON.
  JsonRows json_;
  std::vector<std::string_view> json_cells_;
  size_t lines_ = 0;
  uint64_t skipped_rows_ = 0;
  Status first_skipped_;
};

Result<Log> ReadAll(cli::LineReader& input, LogBuilder& builder) {
  while (true) {
    RECKV_ASSIGN_OR_RETURN(const std::optional<cli::LineReader::Line> line, input.Next());
    if (!line) return std::move(builder).Finish();
    if (line->too_long) {
      RECKV_RETURN_IF_ERROR(builder.RefuseLine(InvalidArgument(
          "it is over the limit of %d MiB; end each row with LF or CRLF", kMaxRowBytes / kMiB)));
      continue;
    }
    std::string_view text = line->text;
    while (text.ends_with('\r')) text.remove_suffix(1);
    // A lone CR ends a line too.
    for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
      end = text.find('\r');
      RECKV_RETURN_IF_ERROR(builder.AddLine(text.substr(0, end)));
    }
  }
}

}  // namespace

Result<Log> ReadLog(const std::string& path, const LogOptions& options, const EventChecks& checks) {
  RECKV_ASSIGN_OR_RETURN(cli::LineReader input, cli::LineReader::Open(path, kMaxRowBytes));
  LogBuilder builder(options, checks);
  Result<Log> log = ReadAll(input, builder);
  if (!log.ok()) return log.status().At(path);
  return log;
}

}  // namespace reckv::bench
