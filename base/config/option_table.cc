// To add an option, give it a field in reckv/options.h, a row here and a row in docs/options.md.
// If the model uses it, name it in ValidateModelOptions too.
#include "base/config/option_table.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/config/nearest_name.h"

namespace reckv {
namespace {

std::string LowerCaseWord(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace({text.data(), text.size()}));
}

std::optional<double> ParseNumber(std::string_view text) {
  double number = 0;
  if (!absl::SimpleAtod({text.data(), text.size()}, &number)) return std::nullopt;
  return number == 0 ? 0 : number;  // Never -0.
}

OptionField Switch(bool Options::*field) {
  const auto set = [=](std::string_view text, Options& options) {
    const std::optional<bool> on = ParseSwitch(text);
    if (on) options.*field = *on;
    return on.has_value();
  };
  return {std::mem_fn(field), set, "true or false"};
}

// A whole number may also be written as 32.0 or 2e3, since programs that write config files do so.
OptionField Whole(int Options::*field, int min, int max) {
  const auto set = [=](std::string_view text, Options& options) {
    const std::optional<double> number = ParseNumber(text);
    const bool allowed = number >= min && number <= max && *number == std::trunc(*number);
    if (allowed) options.*field = static_cast<int>(*number);
    return allowed;
  };
  return {std::mem_fn(field), set, absl::StrFormat("a whole number from %d to %d", min, max)};
}

// An amount without a `unit` is a share.
OptionField Amount(double Options::*field, std::string_view unit, double max) {
  const auto set = [=](std::string_view text, Options& options) {
    const std::optional<double> number = ParseNumber(text);
    const bool allowed = number >= 0 && number <= max;  // NaN fails both comparisons.
    if (allowed) options.*field = *number;
    return allowed;
  };
  if (unit.empty()) return {std::mem_fn(field), set, "a share from 0 to 1, such as 0.01"};
  return {std::mem_fn(field), set,
          absl::StrFormat("a plain number of %s from 0 to %.0f, such as 2 or 0.5", unit, max)};
}

OptionField Text(std::string Options::*field) {
  const auto set = [=](std::string_view text, Options& options) {
    const bool allowed =
        text.size() <= kMaxOptionTextBytes && std::ranges::none_of(text, absl::ascii_iscntrl);
    if (allowed) options.*field = text;
    return allowed;
  };
  return {std::mem_fn(field), set,
          absl::StrFormat("one line of at most %d bytes, without control characters",
                          kMaxOptionTextBytes)};
}

// `words` follow the order of the enumerators.
template <typename Enum>
OptionField OneOf(Enum Options::*field, const std::vector<std::string_view>& words) {
  const auto get = [=](const Options& options) {
    const auto index = static_cast<size_t>(options.*field);
    return index < words.size() ? std::string(words[index]) : std::to_string(index);
  };
  const auto set = [=](std::string_view text, Options& options) {
    const auto word = std::ranges::find(words, LowerCaseWord(text));
    if (word != words.end()) options.*field = static_cast<Enum>(word - words.begin());
    return word != words.end();
  };
  return {get, set, ListNames(words)};
}

// A pebibyte: beyond any machine, and below a size that was meant as bytes.
constexpr double kMaxGiB = 1 << 20;
constexpr int kDayMs = 24 * 60 * 60 * 1000;

}  // namespace

std::optional<bool> ParseSwitch(std::string_view text) {
  const std::string word = LowerCaseWord(text);
  if (word == "on" || word == "off") return word == "on";
  if (bool on = false; absl::SimpleAtob(word, &on)) return on;
  return std::nullopt;
}

std::span<const OptionRow> OptionTable() {
  static const auto* const table = new std::vector<OptionRow>{
      {"device", Text(&Options::device),
       "cpu, cuda, cuda:0,1, or auto: a usable GPU, else the CPU"},
      {"threads", Whole(&Options::threads, 0, 1024),
       "CPU compute threads; 0 takes the usable cores"},
      {"cpu_math", OneOf(&Options::cpu_math, {"auto", "fp32", "int16"}),
       "The CPU's products: fp32, int16, or auto: int16 for bf16 models where it is faster"},
      {"cuda_graphs", Switch(&Options::cuda_graphs), "Replay CUDA graphs; no effect on the CPU"},
      {"cuda_passes", Whole(&Options::cuda_passes, 0, 64),
       "Passes at once for which a GPU reserves memory and graphs when a model loads"},
      {"gpu_cache_gb", Amount(&Options::gpu_cache_gb, "GiB", kMaxGiB),
       "GiB of the gpu tier, on each device"},
      {"cpu_cache_gb", Amount(&Options::cpu_cache_gb, "GiB", kMaxGiB),
       "GiB of the host tier; 0 keeps only staging space"},
      {"ssd_cache_gb", Amount(&Options::ssd_cache_gb, "GiB", kMaxGiB),
       "GiB of the SSD tier; 0 turns it off"},
      {"ssd_cache_dir", Text(&Options::ssd_cache_dir), "Folders of the SSD tier, separated by ';'"},
      {"page_size", Whole(&Options::page_size, 1, 1 << 16), "Tokens in a block"},
      {"prefix_cache_min_tokens", Whole(&Options::prefix_cache_min_tokens, 0, 1 << 30),
       "Shorter histories and matches are recomputed; 0 turns the floor off"},
      {"model_version", Text(&Options::model_version),
       "Goes into every key, and spares hashing the model's large tables"},
      {"cache_namespace", Text(&Options::cache_namespace),
       "Goes into every key, to keep tenants' blocks apart"},
      {"share_prefixes", Switch(&Options::share_prefixes),
       "Users whose histories start alike share those blocks"},
      {"offload_codec",
       OneOf(&Options::offload_codec, {kOffloadCodecNames.begin(), kOffloadCodecNames.end()}),
       "What the lower tiers store: none or inputs (exact), or int8, int4, inputs_int8, "
       "inputs_int4"},
      {"max_history_len", Whole(&Options::max_history_len, 0, 1 << 30),
       "Most events of a history that the ranker keeps; 0 keeps all"},
      {"history_stride", Whole(&Options::history_stride, 0, 1 << 30),
       "The oldest events are dropped so many at a time; 0 is an eighth of the cap"},
      {"audit_share", Amount(&Options::audit_share, "", 1),
       "The share of hits that are also computed uncached and compared"},
      {"io_engine", OneOf(&Options::io_engine, {"auto", "io_uring", "threads"}),
       "How the SSD is driven: auto, io_uring or threads"},
      {"transfer_threads", Whole(&Options::transfer_threads, 0, 1024),
       "Threads that verify and copy blocks; 0 chooses from the cores and the tiers"},
      {"load_timeout_ms", Whole(&Options::load_timeout_ms, 0, kDayMs),
       "A load that is left unanswered for this long is recomputed"},
      {"restore", OneOf(&Options::restore, {"auto", "load"}),
       "load always loads a cached block; auto recomputes those where that is sooner"},
      {"eviction", OneOf(&Options::eviction, {"lru", "weighted"}),
       "lru, or weighted: reused and costly blocks stay longer"},
      {"ssd_read_mb_per_s", Amount(&Options::ssd_read_mb_per_s, "MiB", kMaxGiB),
       "Most MiB read from the SSD tier in a second; 0 is unlimited"},
      {"ssd_write_gb_per_day", Amount(&Options::ssd_write_gb_per_day, "GiB", kMaxGiB),
       "Most GiB written to the SSD tier in a day; 0 is unlimited"},
      {"ssd_admission", OneOf(&Options::ssd_admission, {"all", "returning"}),
       "Who spends a scarce write budget: all, or returning users first"},
      {"remote_url", Text(&Options::remote_url),
       "A shared tier on Redis or Valkey: redis://[:password@]host:port[,host:port]"},
      {"remote_ttl_s", Whole(&Options::remote_ttl_s, 0, 1 << 30),
       "Seconds until a block in the remote tier expires; 0 is never"},
      {"max_batch_tokens", Whole(&Options::max_batch_tokens, 0, 1 << 30),
       "Most tokens that an engine computes in one batch; 0 chooses by the device"},
      {"max_queued_requests", Whole(&Options::max_queued_requests, 1, 1 << 16),
       "An engine sheds requests beyond so many unanswered ones"},
      {"max_queue_ms", Whole(&Options::max_queue_ms, 0, kDayMs),
       "An engine sheds a request that would wait longer for its batch; 0 is no limit"},
      {"rollout_s", Amount(&Options::rollout_s, "seconds", kDayMs / 1000.0),
       "A server's old version answers for so long at most while a new one warms; 0 is not at all"},
  };
  return *table;
}

const OptionRow* FindOption(std::string_view name) {
  const auto row = std::ranges::find(OptionTable(), name, &OptionRow::name);
  return row == OptionTable().end() ? nullptr : &*row;
}

}  // namespace reckv
