#include "cli/option_flags.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "base/config/config_file.h"
#include "base/status.h"

namespace reckv::cli {
namespace {

constexpr const char* kConfigVariable = "RECSYS_FLEXKV_CONFIG_PATH";
constexpr const char* kGroup = "Cache options";

std::string HelpFor(const OptionInfo& option) {
  std::ostringstream initial;
  std::visit([&](const auto& value) { initial << std::boolalpha << value; }, option.value);
  return std::string(option.help) + (initial.str().empty() ? "" : " [" + initial.str() + "]");
}

Status SetFlag(const Command& command, const ServerSetting& setting) {
  const auto flag = std::ranges::find(command.flags, FlagOf(setting.name), &Flag::names);
  if (flag == command.flags.end() || command.given.contains(flag->names)) return {};
  if (setting.values.size() > 1 && !flag->repeats)
    return InvalidArgument("%s is a list; give a single value", setting.name);
  for (const std::string& value : setting.values)
    RECKV_RETURN_IF_ERROR(flag->set(value).At(setting.name));
  return {};
}

Result<std::vector<Setting>> ReadForServer(const std::string& path, const Command& command) {
  RECKV_ASSIGN_OR_RETURN(ConfigFile file, ReadServerConfigFile(path));
  for (const ServerSetting& setting : file.server) {
    RECKV_RETURN_IF_ERROR(
        SetFlag(command, setting).At(Formatted("%s: line %d", path, setting.line)));
  }
  return std::move(file.options);
}

}  // namespace

void OptionFlags::AddTo(Command& command) {
  const auto set_path = [this](const std::string& path) {
    config_path_ = path;
    return Status();
  };
  command.flags.push_back({"--flexkv-config-path,--config", "FILE",
                           std::string("YAML or JSON; flags beat it [$") + kConfigVariable + "]",
                           set_path, kGroup});
  // In the order of OptionInfo::value's types.
  constexpr std::array kValueNames = {"BOOL", "N", "X", "TEXT"};
  for (const OptionInfo& option : DescribeOptions({})) {
    const std::string flag = FlagOf(std::string(option.name));
    if (std::ranges::count(command.flags, flag, &Flag::names) > 0) continue;
    const auto set = [this, name = option.name](const std::string& text) {
      return Set(name, text);
    };
    command.flags.push_back(
        {flag, kValueNames.at(option.value.index()), HelpFor(option), set, kGroup});
  }
}

Status OptionFlags::Set(std::string_view name, const std::string& text) {
  settings_.push_back({std::string(name), text});
  return Options().Set(name, text);
}

Result<ChosenOptions> OptionFlags::Resolve(const Command* server) const {
  const char* const variable = std::getenv(kConfigVariable);
  const std::string path = config_path_.value_or(variable == nullptr ? "" : variable);
  std::vector<Setting> settings;
  if (!path.empty()) {
    Result<std::vector<Setting>> file =
        server == nullptr ? ReadConfigFile(path) : ReadForServer(path, *server);
    if (!file.ok()) return config_path_ ? file.status() : file.status().At(kConfigVariable);
    settings = *std::move(file);
  }
  ChosenOptions chosen = {.config_path = path};
  for (const Setting& setting : settings) {
    if (!config_path_) chosen.inherited.insert(setting.name);
  }
  for (const Setting& setting : settings_) chosen.inherited.erase(setting.name);
  settings.insert(settings.end(), settings_.begin(), settings_.end());
  for (const auto& [name, text] : settings) {
    RECKV_RETURN_IF_ERROR(chosen.options.Set(name, text));
    chosen.given.insert(name);
  }
  return chosen;
}

}  // namespace reckv::cli
