// The rows behind Options::Set, Options::Validate, DescribeOptions and config files.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "reckv/options.h"

namespace reckv {

struct OptionRow {
  static constexpr size_t kMaxTextBytes = 16384;

  struct Switch {
    bool Options::*field;
  };
  struct Whole {
    int Options::*field;
    int min;
    int max;
  };
  // From 0 to `max`.
  struct Amount {
    double Options::*field;
    std::string_view unit;
    double max;
  };
  struct Text {
    std::string Options::*field;
  };
  // Empty, or a RemoteUrl, whose password is never shown.
  struct Url {
    std::string Options::*field;
  };
  // An enum, whose enumerator i is spelt words[i].
  struct Choice {
    size_t (*get)(const Options&);
    void (*set)(Options&, size_t);
    std::vector<std::string_view> words;
  };

  std::string_view name;
  std::variant<Switch, Whole, Amount, Text, Url, Choice> kind;
  std::string_view help;
};

std::span<const OptionRow> OptionTable();

// Null if there is no such option.
const OptionRow* FindOption(std::string_view name);

// Options::Validate, for only the options that a model uses.
Status ValidateModelOptions(const Options& options);
// Likewise for an engine.
Status ValidateEngineOptions(const Options& options);

// Every spelling of true and false that YAML and flags use.
std::optional<bool> ParseSwitch(std::string_view text);

}  // namespace reckv
