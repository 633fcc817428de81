#include "cli/flags.h"

#include <CLI/CLI.hpp>
#include <cstdint>
#include <span>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "base/config/nearest_name.h"
#include "base/config/option_table.h"
#include "base/parse.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/files.h"

namespace reckv::cli {
namespace {

// In CLI11's order, which is backwards. It would give `--name=` the next argument as its value.
std::vector<std::string> PrepareArguments(Arguments arguments) {
  std::vector<std::string> prepared;
  for (const std::string& argument : arguments) {
    if (argument.starts_with("--") && argument.find('=') == argument.size() - 1) {
      prepared.insert(prepared.end(), {argument.substr(0, argument.size() - 1), ""});
    } else {
      prepared.push_back(argument);
    }
  }
  return {prepared.rbegin(), prepared.rend()};
}

CLI::Option* Declare(CLI::App& app, const Flag& flag) {
  CLI::Option* option = flag.value_name.empty()
                            ? app.add_flag(flag.names)
                            : app.add_option(flag.names)->type_name(flag.value_name);
  return option->description(flag.help)->group(flag.group)->take_last();
}

Status RefuseExtra(const CLI::App& app, const std::string& extra) {
  if (!extra.starts_with('-')) {
    return InvalidArgument("unexpected argument %s; separate a list with commas, and see %s --help",
                           Quote(extra), app.get_name());
  }
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return UnknownName("flag", extra.substr(0, extra.find('=')),
                     std::vector<std::string_view>(names.begin(), names.end()));
}

Status LacksValue(const CLI::Option& option) {
  return InvalidArgument("%s has no value; give one after it", option.get_name());
}

Result<bool> Answer(const std::string& text) {
  RECKV_RETURN_IF_ERROR(WriteOutput(kStandardStream, text));
  return false;
}

}  // namespace

Result<bool> ParseFlags(Command& command, Arguments arguments) {
  constexpr size_t kHelpColumn = 38;
  CLI::App app(command.summary, command.name);
  app.option_defaults()->group("Flags");
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "", "Print the version");
  app.get_formatter()->column_width(kHelpColumn);
  app.allow_extras();
  std::vector<const CLI::Option*> options;
  options.reserve(command.flags.size());
  for (const Flag& flag : command.flags) options.push_back(Declare(app, flag));

  try {
    app.parse(PrepareArguments(arguments));
  } catch (const CLI::CallForHelp&) {
    return Answer(app.help());
  } catch (const CLI::CallForVersion&) {
    return Answer(VersionLine());
  } catch (const CLI::ParseError& error) {
    const CLI::Option* last = app.get_option_no_throw(arguments.back());
    if (last != nullptr && last->get_expected_min() > 0) return LacksValue(*last);
    return InvalidArgument("%s; see %s --help", error.what(), command.name);
  }

  // A flag without its value has swallowed the next flag, whose own value is then left over.
  for (const CLI::Option* option : options) {
    for (const std::string& text : option->results()) {
      if (option->nonpositional() && text.starts_with("--")) return LacksValue(*option);
    }
  }
  for (const std::string& extra : app.remaining()) {
    if (extra != "--") return RefuseExtra(app, extra);
  }
  for (size_t i = 0; i < options.size(); ++i) {
    if (options[i]->empty()) continue;
    const Flag& flag = command.flags[i];
    command.given.insert(flag.names);
    const std::span<const std::string> values = options[i]->results();
    for (const std::string& value : flag.repeats ? values : values.last(1))
      RECKV_RETURN_IF_ERROR(flag.set(value).At(options[i]->get_name()));
  }
  return true;
}

std::string VersionLine() { return "reckv " RECKV_VERSION "\n"; }

std::string FlagOf(std::string name) {
  std::ranges::replace(name, '_', '-');
  return "--" + name;
}

Setter StoreText(std::string& target) {
  return [&target](const std::string& text) {
    target = text;
    return text.empty() ? InvalidArgument("the value is empty; give one, or leave it out")
                        : Status();
  };
}

Setter StoreSwitch(bool& target) {
  return [&target](const std::string& text) {
    const std::optional<bool> on = ParseSwitch(text);
    target = on.value_or(false);
    if (on) return Status();
    return InvalidArgument("the value is %s; give true, false or no value", Quote(text));
  };
}

template <typename Number>
Setter StoreNumber(Number& target, Number min, Number max) {
  return [&target, min, max](const std::string& text) {
    const std::optional<Number> number = ParseAll<Number>(text);
    target = number.value_or(target);
    if (number && target >= min && target <= max) return Status();
    return InvalidArgument("the value is %s; give a %snumber from %s to %s", Quote(text),
                           std::is_integral_v<Number> ? "whole " : "", absl::StrCat(min),
                           absl::StrCat(max));
  };
}
template Setter StoreNumber(int&, int, int);
template Setter StoreNumber(uint64_t&, uint64_t, uint64_t);
template Setter StoreNumber(double&, double, double);

Result<std::vector<std::string>> SplitList(const std::string& text) {
  std::vector<std::string> words = CLI::detail::split(text + ',', ',');
  for (std::string& word : words) {
    if (CLI::detail::trim(word).empty())
      return InvalidArgument("the list %s has an empty item; put one comma between items",
                             Quote(text));
  }
  return words;
}

}  // namespace reckv::cli
