// The rows behind Options::Set, Options::Validate, DescribeOptions and config files.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "reckv/options.h"

namespace reckv {

inline constexpr size_t kMaxOptionTextBytes = 16384;

using OptionValue = decltype(OptionInfo::value);

// One field of Options, and the values that it takes.
struct OptionField {
  std::function<OptionValue(const Options&)> get;
  // Stores the value that the text spells. If the field takes no such value, it returns false.
  std::function<bool(std::string_view text, Options&)> set;
  std::string wanted;  // The values that the field takes, as a refusal words them.
};

struct OptionRow {
  std::string_view name;
  OptionField field;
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
