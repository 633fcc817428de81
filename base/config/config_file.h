// A config file as the server reads it, with the keys that are its flags and no options.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "reckv/options.h"

namespace reckv {

struct ServerSetting {
  std::string name;
  std::vector<std::string> values;  // The items of a list, or else the one value.
  int line = 0;
};

struct ConfigFile {
  std::vector<Setting> options;
  std::vector<ServerSetting> server;
};

Result<ConfigFile> ReadServerConfigFile(const std::filesystem::path& path);

}  // namespace reckv
