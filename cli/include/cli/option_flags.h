// The table of options as flags, over a config file, over the defaults.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags.h"
#include "reckv/options.h"
#include "reckv/status.h"

namespace reckv::cli {

struct ChosenOptions {
  Options options;  // Each field is in range; Validate checks them against each other.
  std::set<std::string, std::less<>> given;  // The names that a flag or the file has set.
  std::string config_path;                   // Empty if no file was read.
  // Those of `given` that only the environment's file has set, which may be a service's.
  std::set<std::string, std::less<>> inherited;
};

class OptionFlags {
 public:
  // Adds the config file's flag, and one for each option that `command` has no flag for yet. They
  // refer to this object.
  void AddTo(Command& command);

  // Sets an option as its flag would.
  Status Set(std::string_view name, const std::string& text);

  // Call after ParseFlags. Reads the file that the flag names, or else RECSYS_FLEXKV_CONFIG_PATH.
  // The server passes its command, and the file then also sets those of its flags not yet given.
  Result<ChosenOptions> Resolve(const Command* server = nullptr) const;

 private:
  std::optional<std::string> config_path_;
  std::vector<Setting> settings_;
};

}  // namespace reckv::cli
