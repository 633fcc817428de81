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

constexpr size_t kMaxRowBytes = 64 * kMiB;  // A row may be a user's whole history.
constexpr size_t kMaxLogEvents = 1'000'000'000;
constexpr size_t kLinesToDetect = 1000;
constexpr size_t kBytesToDetect = 2 * kMiB;

Status AtLine(size_t line, const Status& status) {
  return status.ok() ? status : status.At(absl::StrCat("line ", line));
}

// Takes lines, and holds the first ones back until they have shown the layout.
class LogBuilder {
 public:
  LogBuilder(const LogOptions& options, const EventChecks& checks)
      : options_(options), checks_(checks) {}

  Status AddLine(std::string_view line) {
    if (line.find('\0') != std::string_view::npos)
      return RefuseLine(InvalidArgument("it is not text; unpack the file, or export it as CSV"));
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
    if (!open_row_.empty()) RECKV_RETURN_IF_ERROR(UnclosedQuote());
    if (!events_ || events_->size() == 0) {
      if (skipped_rows_ > 0) return first_skipped_.At("no row can be read");
      return InvalidArgument("it holds no events; give a row for each");
    }
    Log log = std::move(*events_).Finish();
    if (repeated_headers_ > 0) LogInfo("%d rows only repeat the header", repeated_headers_);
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

  // The lines that it has swallowed are rows of their own, if it is to be skipped.
  Status UnclosedQuote() {
    const std::string swallowed = std::exchange(open_row_, {});
    size_t line = row_line_;
    RECKV_RETURN_IF_ERROR(
        BadRow(line, InvalidArgument("a quote opens and never closes; close or double it")));
    for (size_t end = swallowed.find('\n'); end != std::string::npos;) {
      const size_t start = std::exchange(end, swallowed.find('\n', end + 1)) + 1;
      RECKV_RETURN_IF_ERROR(Take(std::string_view(swallowed).substr(start, end - start), ++line,
                                 /*may_go_on=*/false));
    }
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
    splitter_ = RowSplitter(layout_.separator);
    events_.emplace(layout_, checks_, options_.time_format);
    const size_t header = layout_.header.empty() ? SIZE_MAX : layout_.first_row - 1;
    for (size_t i = 0; i < head.size(); ++i) {
      if (i >= layout_.first_row) {
        RECKV_RETURN_IF_ERROR(Take(head[i], first_line + i));
      } else if (i != header && !IsBlank(head[i])) {
        LogInfo("line %d is a title or a comment, and no event: %s", first_line + i,
                Quote(head[i]));
      }
    }
    return {};
  }

  // A quoted cell may go on over several lines.
  Status Take(std::string_view line, size_t number, bool may_go_on = true) {
    if (open_row_.size() > kMaxRowBytes) RECKV_RETURN_IF_ERROR(UnclosedQuote());
    if (!open_row_.empty() && splitter_.AreTabbedRows(open_row_, line)) {
      const std::string row = std::exchange(open_row_, {});
      splitter_.SplitUnquoted(row);
      if (const Status added = AddRow(row); !added.ok())
        RECKV_RETURN_IF_ERROR(BadRow(row_line_, added));
    }
    if (open_row_.empty()) {
      row_line_ = number;
      if (IsBlank(line)) return {};
    } else {
      open_row_.append("\n").append(line);
      if (std::ranges::count(line, '"') % 2 == 0) return {};
      line = open_row_;
    }
    const RowSplitter::End end =
        layout_.is_json() ? RowSplitter::End::kWhole : splitter_.Split(line);
    if (end == RowSplitter::End::kInsideQuotes && may_go_on) {
      if (open_row_.empty()) open_row_ = line;
      return {};
    }
    if (end != RowSplitter::End::kWhole && !open_row_.empty() && options_.skip_bad_rows)
      return UnclosedQuote();
    const Status status =
        end == RowSplitter::End::kWhole
            ? AddRow(line)
            : InvalidArgument("text follows a closing quote in %s; double the quotes inside a cell",
                              Quote(line));
    open_row_.clear();
    if (events_ && events_->size() > kMaxLogEvents) {
      return AtLine(row_line_,
                    InvalidArgument("the log is over the limit of %d events; give a part of it",
                                    kMaxLogEvents));
    }
    return status.ok() ? status : BadRow(row_line_, status);
  }

  Status AddRow(std::string_view text) {
    const std::vector<std::string_view>* cells = &splitter_.cells();
    if (layout_.is_json()) {
      RECKV_RETURN_IF_ERROR(json_.Split(text));
      json_cells_.assign(json_.cells().begin(), json_.cells().end());
      cells = &json_cells_;
    }
    if (cells->empty() || !events_) return {};
    if (!std::ranges::equal(*cells, layout_.header)) return events_->AddRow(*cells, text);
    ++repeated_headers_;
    return {};
  }

  const LogOptions& options_;
  const EventChecks& checks_;
  std::vector<std::string> head_;
  size_t head_bytes_ = 0;
  LogLayout layout_;
  std::optional<EventCollector> events_;  // Set once the layout is known.

  RowSplitter splitter_{","};
  JsonRows json_;
  std::vector<std::string_view> json_cells_;
  std::string open_row_;  // The lines so far of a row whose quote is open.
  size_t lines_ = 0;
  size_t row_line_ = 0;
  size_t repeated_headers_ = 0;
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
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);  // Files were joined here.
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
