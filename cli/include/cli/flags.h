// A command line. CLI11 parses it, and is slow to compile, so only flags.cc includes it.
#pragma once

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "cli/program.h"

namespace reckv::cli {

// Takes a flag's text. An error's message is put after the flag's name.
using Setter = std::function<Status(const std::string& text)>;

struct Flag {
  // "--name"; several separated by commas; or "NAME" for a positional argument.
  std::string names;
  // How the help calls the value. Empty for a switch, whose text is then "true" or what follows
  // '='.
  std::string value_name;
  std::string help;
  Setter set;
  std::string group = "Flags";
  bool repeats = false;  // Its setter gets each value that was given, and not only the last.
};

struct Command {
  std::string name;  // As typed: "reckv score".
  std::string summary;
  std::vector<Flag> flags;
  std::set<std::string> given;  // ParseFlags adds the names of each flag on the command line.
};

// Calls the setter of each flag that was given, with its last value. Gives false if it has answered
// --help or --version, and there is nothing more to do.
Result<bool> ParseFlags(Command& command, Arguments arguments);

// "reckv 1.2.3\n".
std::string VersionLine();

// "--page-size" for "page_size".
std::string FlagOf(std::string name);

// Setters that store into a variable, which must outlive them.
Setter StoreText(std::string& target);
Setter StoreSwitch(bool& target);
// Defined for int, uint64_t and double.
template <typename Number>
Setter StoreNumber(Number& target, Number min, Number max);

// Splits at commas and trims; refuses an empty list or item.
Result<std::vector<std::string>> SplitList(const std::string& text);

// A list without repeats. `store` makes the setter of one item from a variable.
template <typename Item, typename Store>
Setter StoreList(std::vector<Item>& target, Store store) {
  return [&target, store](const std::string& text) -> Status {
    RECKV_ASSIGN_OR_RETURN(const std::vector<std::string> words, SplitList(text));
    target.clear();
    for (const std::string& word : words) {
      Item item{};
      RECKV_RETURN_IF_ERROR(store(item)(word));
      if (std::find(target.begin(), target.end(), item) == target.end()) target.push_back(item);
    }
    return {};
  };
}

}  // namespace reckv::cli
