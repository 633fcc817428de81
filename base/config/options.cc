#include "reckv/options.h"

#include "base/config/folders.h"
#include "base/config/nearest_name.h"
#include "base/config/option_table.h"
#include "base/config/remote_url.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

// The URL may hold a password, which is never shown.
bool IsUrl(const OptionRow& row) { return row.name == "remote_url"; }

// Sets the row's field from `text`, which a refusal shows as `shown`.
Status Store(const OptionRow& row, std::string_view text, const std::string& shown,
             Options& options) {
  if (IsUrl(row) && !text.empty()) RECKV_RETURN_IF_ERROR(RemoteUrl::Parse(text).status());
  if (row.field.set(text, options)) return {};
  return InvalidArgument("%s is %s; give %s", row.name, IsUrl(row) ? "not shown" : shown,
                         row.field.wanted);
}

// A field is in range if Set would take the text of its value.
Status CheckRange(const OptionRow& row, const Options& options) {
  const OptionValue value = row.field.get(options);
  Options scratch;
  if (const auto* text = std::get_if<std::string>(&value))
    return Store(row, *text, Quote(*text), scratch);
  if (const auto* whole = std::get_if<int64_t>(&value))
    return Store(row, std::to_string(*whole), std::to_string(*whole), scratch);
  if (const auto* amount = std::get_if<double>(&value))  // 17 digits spell any double exactly.
    return Store(row, absl::StrFormat("%.17g", *amount), absl::StrFormat("%.15g", *amount),
                 scratch);
  return {};
}

}  // namespace

Status Options::Set(std::string_view name, std::string_view text) {
  RECKV_ASSIGN_OR_RETURN(const OptionRow* const row, FindByName("option", name, OptionTable()));
  Options changed = *this;
  RECKV_RETURN_IF_ERROR(Store(*row, text, Quote(text), changed));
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
  for (const OptionRow& row : OptionTable()) RECKV_RETURN_IF_ERROR(CheckRange(row, *this));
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
  for (const OptionRow& row : OptionTable()) {
    OptionValue value = row.field.get(options);
    if (IsUrl(row))
      value = CheckRange(row, options).ok() ? HideCredentials(options.remote_url) : "***";
    described.push_back({row.name, row.help, std::move(value)});
  }
  return described;
}

}  // namespace reckv
