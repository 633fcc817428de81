// Each kind of row has a Parse, which stores text and says whether it could; a Value; an InRange;
// and a Wanted, which words the remedy.
#include "reckv/options.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/config/folders.h"
#include "base/config/nearest_name.h"
#include "base/config/option_table.h"
#include "base/config/remote_url.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

using Row = OptionRow;
using OptionValue = decltype(OptionInfo::value);

std::string LowerCaseWord(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace({text.data(), text.size()}));
}

std::optional<double> ParseNumber(std::string_view text) {
  double number = 0;
  if (!absl::SimpleAtod({text.data(), text.size()}, &number)) return std::nullopt;
  return number == 0 ? 0 : number;  // Never -0.
}

bool Parse(const Row::Switch& kind, std::string_view text, Options& options) {
  const std::optional<bool> on = ParseSwitch(text);
  if (on) options.*kind.field = *on;
  return on.has_value();
}
OptionValue Value(const Row::Switch& kind, const Options& options) { return options.*kind.field; }
bool InRange(const Row::Switch& /*kind*/, const Options& /*options*/) { return true; }
std::string Wanted(const Row::Switch& /*kind*/) { return "true or false"; }

// Takes 32.0 and 2e3 too, since the programs that write config files do.
bool Parse(const Row::Whole& kind, std::string_view text, Options& options) {
  const std::optional<double> number = ParseNumber(text);
  if (!number || *number != std::trunc(*number) || *number < kind.min || *number > kind.max) {
    return false;
  }
  options.*kind.field = static_cast<int>(*number);
  return true;
}
OptionValue Value(const Row::Whole& kind, const Options& options) {
  return int64_t{options.*kind.field};
}
bool InRange(const Row::Whole& kind, const Options& options) {
  return options.*kind.field >= kind.min && options.*kind.field <= kind.max;
}
std::string Wanted(const Row::Whole& kind) {
  return absl::StrFormat("a whole number from %d to %d", kind.min, kind.max);
}

bool Parse(const Row::Amount& kind, std::string_view text, Options& options) {
  const std::optional<double> number = ParseNumber(text);
  if (number) options.*kind.field = *number;
  return number.has_value();
}
OptionValue Value(const Row::Amount& kind, const Options& options) { return options.*kind.field; }
bool InRange(const Row::Amount& kind, const Options& options) {
  return options.*kind.field >= 0 && options.*kind.field <= kind.max;  // False for NaN.
}
std::string Wanted(const Row::Amount& kind) {
  if (kind.unit.empty()) return "a share from 0 to 1, such as 0.01";
  return absl::StrFormat("a plain number of %s from 0 to %.0f, such as 2 or 0.5",
                         std::string(kind.unit), kind.max);
}

bool Parse(const Row::Text& kind, std::string_view text, Options& options) {
  options.*kind.field = text;
  return true;
}
OptionValue Value(const Row::Text& kind, const Options& options) { return options.*kind.field; }
bool InRange(const Row::Text& kind, const Options& options) {
  const std::string& text = options.*kind.field;
  return text.size() <= Row::kMaxTextBytes &&
         std::none_of(text.begin(), text.end(), absl::ascii_iscntrl);
}
std::string Wanted(const Row::Text& /*kind*/) {
  return absl::StrFormat("one line of at most %d bytes, without control characters",
                         Row::kMaxTextBytes);
}

bool Parse(const Row::Url& kind, std::string_view text, Options& options) {
  return Parse(Row::Text{kind.field}, text, options);
}
Status CheckUrl(std::string_view text) {
  return text.empty() ? Status() : RemoteUrl::Parse(text).status();
}
bool InRange(const Row::Url& kind, const Options& options) {
  return InRange(Row::Text{kind.field}, options) && CheckUrl(options.*kind.field).ok();
}
OptionValue Value(const Row::Url& kind, const Options& options) {
  return InRange(kind, options) ? HideCredentials(options.*kind.field) : "***";
}
std::string Wanted(const Row::Url& kind) { return Wanted(Row::Text{kind.field}); }

bool Parse(const Row::Choice& kind, std::string_view text, Options& options) {
  const auto word = std::find(kind.words.begin(), kind.words.end(), LowerCaseWord(text));
  if (word != kind.words.end()) kind.set(options, word - kind.words.begin());
  return word != kind.words.end();
}
bool InRange(const Row::Choice& kind, const Options& options) {
  return kind.get(options) < kind.words.size();
}
OptionValue Value(const Row::Choice& kind, const Options& options) {
  const size_t index = kind.get(options);
  return InRange(kind, options) ? std::string(kind.words[index]) : std::to_string(index);
}
std::string Wanted(const Row::Choice& kind) { return ListNames(kind.words); }

OptionValue ValueOf(const Row& row, const Options& options) {
  return std::visit([&](const auto& kind) { return Value(kind, options); }, row.kind);
}

bool IsInRange(const Row& row, const Options& options) {
  return std::visit([&](const auto& kind) { return InRange(kind, options); }, row.kind);
}

std::string Show(const OptionValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return Quote(*text);
  if (const auto* amount = std::get_if<double>(&value)) return absl::StrFormat("%.15g", *amount);
  if (const auto* whole = std::get_if<int64_t>(&value)) return std::to_string(*whole);
  return value == OptionValue(true) ? "true" : "false";
}

Status Refuse(const Row& row, const Options& options, std::string seen) {
  if (const auto* url = std::get_if<Row::Url>(&row.kind)) {
    RECKV_RETURN_IF_ERROR(CheckUrl(options.*url->field));
    seen = "not shown";
  }
  return InvalidArgument("%s is %s; give %s", std::string(row.name), seen,
                         std::visit([](const auto& kind) { return Wanted(kind); }, row.kind));
}

Status CheckRange(const Row& row, const Options& options) {
  return IsInRange(row, options) ? Status() : Refuse(row, options, Show(ValueOf(row, options)));
}

}  // namespace

std::optional<bool> ParseSwitch(std::string_view text) {
  const std::string word = LowerCaseWord(text);
  if (word == "on" || word == "off") return word == "on";
  if (bool on = false; absl::SimpleAtob(word, &on)) return on;
  return std::nullopt;
}

Status Options::Set(std::string_view name, std::string_view text) {
  const Row* row = FindOption(name);
  if (row == nullptr) {
    std::vector<std::string_view> names;
    for (const Row& known : OptionTable()) names.push_back(known.name);
    return InvalidArgument("unknown option %s; %s", Quote(name), SuggestName(name, names));
  }
  Options changed = *this;
  const auto parse = [&](const auto& kind) { return Parse(kind, text, changed); };
  if (!std::visit(parse, row->kind) || !IsInRange(*row, changed))
    return Refuse(*row, changed, Quote(text));
  if (name == "ssd_cache_dir") {
    RECKV_ASSIGN_OR_RETURN(changed.ssd_cache_dir, ExpandFolders(text));
  }
  *this = std::move(changed);
  return {};
}

Status ValidateModelOptions(const Options& options) {
  for (const std::string_view name :
       {"device", "threads", "cuda_graphs", "cuda_passes", "cpu_math", "audit_share",
        "model_version", "max_history_len", "history_stride"}) {
    RECKV_RETURN_IF_ERROR(CheckRange(*FindOption(name), options));
  }
  if (options.max_history_len > 0 && options.history_stride > options.max_history_len) {
    return InvalidArgument("history_stride is %d; give at most max_history_len, which is %d",
                           options.history_stride, options.max_history_len);
  }
  return {};
}

Status ValidateEngineOptions(const Options& options) {
  for (const std::string_view name :
       {"page_size", "max_batch_tokens", "max_queued_requests", "max_queue_ms"}) {
    RECKV_RETURN_IF_ERROR(CheckRange(*FindOption(name), options));
  }
  return {};
}

Status Options::Validate() const {
  for (const Row& row : OptionTable()) RECKV_RETURN_IF_ERROR(CheckRange(row, *this));
  RECKV_RETURN_IF_ERROR(ValidateModelOptions(*this));
  RECKV_RETURN_IF_ERROR(ExpandFolders(ssd_cache_dir).status());
  if (ssd_cache_gb > 0 && ssd_cache_dir.find_first_not_of("; ") == std::string::npos) {
    return InvalidArgument(
        "ssd_cache_gb is %g, but ssd_cache_dir names no folder; name one, or set the size to 0",
        ssd_cache_gb);
  }
  return {};
}

std::vector<OptionInfo> DescribeOptions(const Options& options) {
  std::vector<OptionInfo> described;
  for (const Row& row : OptionTable()) {
    described.push_back({row.name, row.help, ValueOf(row, options)});
  }
  return described;
}

}  // namespace reckv
