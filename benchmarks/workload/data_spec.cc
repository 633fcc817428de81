// Every form is first flattened to the key=value form's keys, such as
// prefix_buckets[0].prefix_count.
#include "benchmarks/workload/data_spec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <functional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/config/nearest_name.h"
#include "base/config/yaml_tree.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"

namespace reckv::bench {
namespace {

using Kind = YamlNode::Kind;

constexpr size_t kMaxFileBytes = 256 * kKiB;
constexpr size_t kMaxBuckets = 1024;
constexpr double kMaxTokens = 1 << 24;
constexpr double kMaxSamples = 50e6;
constexpr const char* kExample = "prompt_tokens=256,samples=64";

struct SpecEntry {
  std::optional<size_t> bucket;
  std::string key;  // Empty in the entry that only opens a bucket.
  std::string text;
  int line = 0;  // 0 in the key=value form.
};
using SpecEntries = std::vector<SpecEntry>;

Status AtLine(const Status& status, int line) {
  return line == 0 ? status : status.At(absl::StrCat("line ", line));
}

Status FlattenPairs(const std::string& text, SpecEntries& entries) {
  for (const absl::string_view pair :
       absl::StrSplit(text, absl::ByAnyChar(",\n"), absl::SkipWhitespace())) {
    const size_t equals = pair.find('=');
    if (equals == absl::string_view::npos) {
      return InvalidArgument("%s is not key=value; write YAML, JSON or pairs such as %s",
                             Quote(std::string(pair)), kExample);
    }
    absl::string_view key = absl::StripAsciiWhitespace(pair.substr(0, equals));
    SpecEntry& entry =
        entries.emplace_back(SpecEntry{.text = std::string(pair.substr(equals + 1))});
    if (absl::ConsumePrefix(&key, "prefix_buckets[")) {
      const size_t end = key.find("].");
      if (end == absl::string_view::npos || end + 2 == key.size() ||
          !absl::SimpleAtoi(key.substr(0, end), &entry.bucket.emplace())) {
        return InvalidArgument("%s names no bucket's key; write prefix_buckets[0].prefix_tokens=64",
                               Quote(std::string(pair)));
      }
      key.remove_prefix(end + 2);
    }
    entry.key = std::string(key);
  }
  return {};
}

Status FlattenMap(const YamlNode& map, std::optional<size_t> bucket, SpecEntries& entries) {
  if (map.kind != Kind::kMap) {
    return AtLine(InvalidArgument("keys and values belong here; write, say, %s: 256",
                                  bucket ? "prefix_tokens" : "prompt_tokens"),
                  map.line);
  }
  for (size_t i = 0; i < map.children.size(); i += 2) {
    const YamlNode& key = *map.children[i];
    const YamlNode& value = *map.children[i + 1];
    if (value.kind == Kind::kNull && key.text != "prompt_tokens") continue;
    if (bucket || key.text != "prefix_buckets") {
      entries.push_back({bucket, key.text, value.text, key.line});
      continue;
    }
    if (value.kind != Kind::kList || value.children.size() > kMaxBuckets) {
      return AtLine(
          InvalidArgument("prefix_buckets is not a list of at most %d buckets; begin each "
                          "with \"- \"",
                          kMaxBuckets),
          key.line);
    }
    for (size_t index = 0; index < value.children.size(); ++index) {
      entries.push_back({.bucket = index});
      RECKV_RETURN_IF_ERROR(FlattenMap(*value.children[index], index, entries));
      // Aliases can repeat a long map for every bucket.
      if (entries.size() > 8 * kMaxBuckets) return {};
    }
  }
  return {};
}

// The value of `key`, if `node` has it. A scenario file has the settings of a load beside it.
std::shared_ptr<const YamlNode> Inside(const std::shared_ptr<const YamlNode>& node,
                                       std::string_view key) {
  std::shared_ptr<const YamlNode> inside;
  std::vector<std::string> others;
  for (size_t i = 0; node->kind == Kind::kMap && i < node->children.size(); i += 2) {
    if (node->children[i]->text == key) {
      inside = node->children[i + 1];
    } else {
      others.push_back(Quote(node->children[i]->text));
    }
  }
  if (inside && !others.empty()) {
    LogWarning(
        "--data: only the scenario's data is read, and not its %s; set the load with --rate, "
        "--concurrency and --max-requests",
        absl::StrJoin(others, ", "));
  }
  return inside ? inside : node;
}

Status Flatten(const std::string& text, SpecEntries& entries) {
  if (text.find('=') < text.find_first_of(":#")) return FlattenPairs(text, entries);
  RECKV_ASSIGN_OR_RETURN(std::shared_ptr<const YamlNode> root, ParseYaml(text));
  for (const char* wrapper : {"spec", "data"}) root = Inside(root, wrapper);
  if (root->kind == Kind::kList && root->children.size() > 1) {
    return AtLine(InvalidArgument("data lists %d sources; keep one", root->children.size()),
                  root->line);
  }
  if (root->kind == Kind::kList && root->children.size() == 1) root = root->children[0];
  // Older scenario files hold the description as a string of JSON.
  if (root->kind == Kind::kScalar && root->text.starts_with('{')) {
    RECKV_ASSIGN_OR_RETURN(root, ParseYaml(root->text));
  }
  if (root->kind == Kind::kNull) return {};
  return root->kind == Kind::kScalar ? FlattenPairs(root->text, entries)
                                     : FlattenMap(*root, std::nullopt, entries);
}

struct SpecKey {
  std::string name;
  double min;
  double max;
  bool whole;
  std::function<void(double)> store;
};

SpecKey NumberKey(std::string name, auto& target, double min, double max, bool whole = true) {
  return {std::move(name), min, max, whole, [&target](double value) { target = value; }};
}

std::vector<SpecKey> KeysOf(PrefixBucket& bucket) {
  return {NumberKey("prefix_tokens", bucket.tokens, 0, kMaxTokens),
          NumberKey("prefix_count", bucket.count, 1, kMaxSamples),
          NumberKey("bucket_weight", bucket.weight, 0, 1e12, false)};
}

auto SpreadsOf(DataSpec& spec) {
  return std::array{
      std::pair<std::string, Spread*>{"prompt_tokens", &spec.prompt_tokens},
      std::pair<std::string, Spread*>{"output_tokens", &spec.output_tokens},
      std::pair<std::string, Spread*>{"new_events", &spec.new_events},
      std::pair<std::string, Spread*>{"first_prompt_tokens", &spec.first_prompt_tokens},
      std::pair<std::string, Spread*>{"first_output_tokens", &spec.first_output_tokens}};
}

std::vector<SpecKey> KeysOf(DataSpec& spec, PrefixBucket& shorthand) {
  std::vector<SpecKey> keys = KeysOf(shorthand);
  keys.back() = NumberKey("samples", spec.samples, 1, kMaxSamples);
  keys.push_back(NumberKey("turns", spec.turns, 1, kMaxSamples));
  keys.push_back(NumberKey("population", spec.population, 1, kMaxSamples));
  keys.push_back(NumberKey("zipf", spec.zipf, 0, 10, false));
  keys.push_back(NumberKey("one_time_share", spec.one_time_share, 0, 1, false));
  for (const auto& [name, spread] : SpreadsOf(spec)) {
    keys.push_back(NumberKey(name, spread->mean, 0, kMaxTokens));
    keys.push_back(NumberKey(name + "_stdev", spread->stdev, 0, kMaxTokens, false));
    keys.push_back(NumberKey(name + "_min", spread->min, 0, kMaxTokens));
    keys.push_back(NumberKey(name + "_max", spread->max, 0, kMaxTokens));
  }
  // Here only to be suggested: a list never arrives as an entry.
  keys.push_back({"prefix_buckets", 1, 0, true, nullptr});
  return keys;
}

Status Store(const SpecEntry& entry, const std::vector<SpecKey>& keys) {
  RECKV_ASSIGN_OR_RETURN(const SpecKey* key, FindByName("key", entry.key, keys));
  if (!key->store) {
    return InvalidArgument("prefix_buckets has no index; write prefix_buckets[0].prefix_tokens=64");
  }
  // guidellm's own examples end lines of YAML with commas.
  const absl::string_view text = absl::StripSuffix(absl::StripAsciiWhitespace(entry.text), ",");
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !(value >= key->min && value <= key->max) ||
      (key->whole && value != std::trunc(value))) {
    return InvalidArgument("%s is %s; give a %snumber from %.0f to %.0f", key->name,
                           Quote(entry.text), key->whole ? "whole " : "", key->min, key->max);
  }
  key->store(value);
  return {};
}

Status CheckSpec(DataSpec& spec) {
  if (spec.turns > 1 && spec.population > 0)
    return InvalidArgument("turns and population both make users return; keep one");
  if (spec.turns * spec.samples > kMaxSamples)
    return InvalidArgument("samples times turns is over the limit of %.0f requests; lower one",
                           kMaxSamples);
  if (!spec.prompt_tokens.mean) {
    return InvalidArgument("prompt_tokens is missing; give it, as in %s", kExample);
  }
  for (const auto& [name, spread] : SpreadsOf(spec)) {
    if (!spread->mean && (spread->stdev || spread->min || spread->max)) {
      return InvalidArgument("%s is missing, but its spread is given; add it", name);
    }
    const double min = spread->min.value_or(spread->mean.value_or(0));
    const double max = spread->max.value_or(spread->mean.value_or(0));
    if (min > max) {
      return InvalidArgument("%s would run from %.0f down to %.0f; correct %s_min or %s_max", name,
                             min, max, name, name);
    }
  }
  if (std::ranges::max(spec.buckets, {}, &PrefixBucket::weight).weight == 0) {
    return InvalidArgument("every bucket_weight is 0; raise at least one");
  }
  return {};
}

// guidellm's keys for the text itself, for pauses, and for a chat's tools.
bool IsWithoutEffect(const std::string& key) {
  return key == "source" || key == "kind" || key == "branches" || key.starts_with("delay") ||
         key.starts_with("tool") || key == "server_tool_call_turns";
}

Result<DataSpec> ParseSpec(const std::string& text) {
  SpecEntries entries;
  RECKV_RETURN_IF_ERROR(Flatten(text, entries));
  DataSpec spec;
  PrefixBucket shorthand;
  const std::vector<SpecKey> keys = KeysOf(spec, shorthand);
  std::set<std::pair<std::optional<size_t>, std::string>> seen;
  const auto has = [&](const char* key) { return seen.contains({std::nullopt, key}); };
  std::ranges::stable_sort(entries, {}, &SpecEntry::bucket);
  for (const SpecEntry& entry : entries) {
    if (entry.bucket > spec.buckets.size() || entry.bucket >= kMaxBuckets) {
      return InvalidArgument("prefix_buckets[%d] is missing; number at most %d buckets from 0",
                             spec.buckets.size(), kMaxBuckets);
    }
    if (entry.bucket == spec.buckets.size()) spec.buckets.emplace_back();
    if (entry.bucket && entry.key.empty() && entry.line == 0) continue;
    if (!seen.emplace(entry.bucket, entry.key).second) {
      return AtLine(InvalidArgument("%s appears twice; keep one", Quote(entry.key)), entry.line);
    }
    if (!entry.bucket && IsWithoutEffect(entry.key)) {
      if (entry.text != "synthetic_text")
        LogWarning("--data: guidellm's %s has no effect here", Quote(entry.key));
      continue;
    }
    const Status stored = Store(entry, entry.bucket ? KeysOf(spec.buckets.back()) : keys);
    RECKV_RETURN_IF_ERROR(AtLine(stored, entry.line));
  }
  if (spec.buckets.empty()) {
    spec.buckets = {shorthand};
  } else if (has("prefix_tokens") || has("prefix_count")) {
    return InvalidArgument(
        "prefix_tokens or prefix_count stands beside prefix_buckets; move it into a bucket");
  }
  for (const char* key : {"zipf", "one_time_share", "new_events"}) {
    if (has(key) && !has("population")) {
      return InvalidArgument("%s is about returning users; add population, their number", key);
    }
  }
  RECKV_RETURN_IF_ERROR(CheckSpec(spec));
  return spec;
}

}  // namespace

Result<DataSpec> ReadDataSpec(const std::string& argument) {
  std::error_code ignored;
  if (argument.find_first_of("=:{") != std::string::npos &&
      !std::filesystem::exists(argument, ignored)) {
    return ParseSpec(argument);
  }
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(argument, kMaxFileBytes));
  Result<DataSpec> spec = ParseSpec(text);
  if (!spec.ok()) return spec.status().At(argument);
  return spec;
}

}  // namespace reckv::bench
