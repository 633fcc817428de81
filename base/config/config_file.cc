#include "base/config/config_file.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_join.h"
#include "base/config/flexkv_keys.h"
#include "base/config/folders.h"
#include "base/config/nearest_name.h"
#include "base/config/option_table.h"
#include "base/config/yaml_tree.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"

namespace reckv {
namespace {

using Kind = YamlNode::Kind;

constexpr size_t kMaxConfigBytes = 128 * kKiB;
constexpr size_t kMaxListItems = 256;

// Every reader knows these, so that the server's file also suits the other programs.
constexpr auto kServerKeys = std::to_array<std::string_view>({"model_dir",
                                                              "model_repository",
                                                              "model_name",
                                                              "wait_for_model",
                                                              "no_cache",
                                                              "forget_file",
                                                              "slow_ms",
                                                              "drain_s",
                                                              "host",
                                                              "http_port",
                                                              "grpc_port",
                                                              "max_body_mb",
                                                              "call_memory_mb",
                                                              "max_connections",
                                                              "client_timeout_ms",
                                                              "tls_cert",
                                                              "tls_key",
                                                              "default_task",
                                                              "default_repetition_penalty",
                                                              "default_presence_penalty",
                                                              "default_temperature",
                                                              "default_top_k",
                                                              "default_top_p",
                                                              "default_min_p"});

std::string Show(const YamlNode& node) {
  if (node.kind == Kind::kScalar) return Quote(node.text);
  if (node.kind == Kind::kNull) return "empty";
  return node.kind == Kind::kList ? "a list" : "a mapping";
}

Status UnknownKey(const std::string& key) {
  if (key == "CacheConfig" || key == "ModelConfig" || key == "cache_config") {
    return InvalidArgument(
        "%s is FlexKV's older form, which counts blocks; give cpu_cache_gb, ssd_cache_gb and "
        "ssd_cache_dir at the top level",
        key);
  }
  std::vector<std::string_view> known = FlexKvKeys();
  known.insert(known.end(), kServerKeys.begin(), kServerKeys.end());
  for (const OptionRow& row : OptionTable()) known.push_back(row.name);
  return UnknownName("key", key, known);
}

Status CheckFeatureIsOff(const std::string& key, const YamlNode& value) {
  if (value.kind == Kind::kNull) return {};
  const std::optional<bool> on = ParseSwitch(value.text);
  if (!on) return InvalidArgument("%s is %s; give false, or remove it", key, Show(value));
  if (*on) return InvalidArgument("%s is true, but RecKV lacks that feature; set it to false", key);
  return {};
}

// FlexKV takes a list of folders, or one text with ';' and any spaces between them.
Result<std::string> JoinFolders(const YamlNode& value) {
  std::string text = value.text;
  for (const auto& folder : value.children) {
    if (value.kind == Kind::kMap || folder->kind != Kind::kScalar) {
      return InvalidArgument("ssd_cache_dir is nested; give a folder, or a plain list of folders");
    }
    // Set refuses what is too long; stop before aliases make it any longer.
    if (text.size() > kMaxOptionTextBytes) return text;
    text += folder->text + ';';
  }
  return absl::StrJoin(SplitFolders(text), ";");
}

Result<Setting> ReadSetting(const OptionRow& row, const YamlNode& value) {
  Setting setting{std::string(row.name), value.text};
  if (row.name == "ssd_cache_dir") {
    RECKV_ASSIGN_OR_RETURN(setting.text, JoinFolders(value));
  } else if (value.kind == Kind::kList || value.kind == Kind::kMap) {
    return InvalidArgument("%s is %s; give a single value", setting.name, Show(value));
  }
  RECKV_RETURN_IF_ERROR(Options().Set(setting.name, setting.text));
  return setting;
}

Result<ServerSetting> ReadServerSetting(const YamlNode& key, const YamlNode& value) {
  ServerSetting setting = {key.text, {}, key.line};
  if (value.kind == Kind::kScalar) setting.values = {value.text};
  for (const auto& item : value.children) {
    if (value.kind == Kind::kMap || item->kind != Kind::kScalar)
      return InvalidArgument("%s is nested; give a plain value", key.text);
    setting.values.push_back(item->text);
    if (setting.values.size() > kMaxListItems)
      return InvalidArgument("%s has over %d items; give fewer", key.text, kMaxListItems);
  }
  if (setting.values.empty())
    return InvalidArgument("%s is empty; give a value, or leave the key out", key.text);
  return setting;
}

struct Config {
  ConfigFile file;
  std::vector<std::string> keys_without_effect;
  std::map<std::string, int> line_of_key;

  Status Add(const YamlNode& key, const YamlNode& value) {
    if (key.kind != Kind::kScalar) return InvalidArgument("a key is %s; give a name", Show(key));
    if (const auto [first, added] = line_of_key.emplace(key.text, key.line); !added) {
      return InvalidArgument("%s was already set on line %d; keep one of the two", Quote(key.text),
                             first->second);
    }
    if (const OptionRow* row = FindOption(key.text)) {
      RECKV_ASSIGN_OR_RETURN(Setting setting, ReadSetting(*row, value));
      file.options.push_back(std::move(setting));
      return {};
    }
    if (std::ranges::count(kServerKeys, key.text) > 0) {
      RECKV_ASSIGN_OR_RETURN(file.server.emplace_back(), ReadServerSetting(key, value));
      return {};
    }
    if (IsMissingFlexKvFeature(key.text)) return CheckFeatureIsOff(key.text, value);
    if (!IsFlexKvKeyWithoutEffect(key.text)) return UnknownKey(key.text);
    const std::string_view ours = OptionLike(key.text);
    keys_without_effect.push_back(Quote(key.text) +
                                  (ours.empty() ? "" : " (see " + std::string(ours) + ")"));
    return {};
  }
};

Result<Config> ParseConfig(const std::string& text) {
  RECKV_ASSIGN_OR_RETURN(const auto root, ParseYaml(text));
  if (root->kind == Kind::kScalar || root->kind == Kind::kList) {
    // Unquoted, because a file of `key=value` lines is one scalar that may hold a password.
    return InvalidArgument(
        "line %d: found %s, not keys with values; write lines like \"cpu_cache_gb: 16\"",
        root->line, root->kind == Kind::kList ? "a list" : "plain text");
  }
  Config config;
  for (size_t i = 0; i + 1 < root->children.size(); i += 2) {
    const YamlNode& key = *root->children[i];
    RECKV_RETURN_IF_ERROR(
        config.Add(key, *root->children[i + 1]).At(absl::StrCat("line ", key.line)));
  }
  return config;
}

}  // namespace

Result<ConfigFile> ReadServerConfigFile(const std::filesystem::path& path) {
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  Result<Config> config = ParseConfig(text);
  if (!config.ok()) return config.status().At(path.string());
  if (!config->keys_without_effect.empty()) {
    // Names only: redis_password is among these keys.
    LogWarning("%s: these FlexKV keys have no effect in RecKV: %s", path.string(),
               absl::StrJoin(config->keys_without_effect, ", "));
  }
  return std::move(config->file);
}

Result<std::vector<Setting>> ReadConfigFile(const std::filesystem::path& path) {
  RECKV_ASSIGN_OR_RETURN(ConfigFile file, ReadServerConfigFile(path));
  if (!file.server.empty()) {
    const auto name = [](std::string* text, const ServerSetting& key) { *text += key.name; };
    LogWarning("%s: these keys have an effect only in reckv serve: %s", path.string(),
               absl::StrJoin(file.server, ", ", name));
  }
  return std::move(file.options);
}

}  // namespace reckv
