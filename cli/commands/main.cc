#include <unistd.h>

#include <array>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/config/nearest_name.h"
#include "base/status.h"
#include "cli/files.h"
#include "cli/flags.h"
#include "cli/program.h"
#include "subcommands.h"

namespace reckv::tools {
namespace {

// Becomes the `program` that lies beside this one.
Status Become(const char* program, cli::Arguments arguments) {
  std::error_code ignored;
  std::vector<std::string> words = {
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename(program)};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  execv(pointers[0], pointers.data());
  return Unavailable(
      "cannot run %s: %s; keep it beside reckv, or build with scripts/build.sh, which installs "
      "what it needs",
      words[0], ErrnoText(errno));
}

Status Serve(cli::Arguments arguments) { return Become("reckv-serve", arguments); }
Status Forget(cli::Arguments arguments) { return Become("reckv-forget", arguments); }

struct Subcommand {
  std::string_view name;
  std::string_view summary;
  Status (*run)(cli::Arguments);
};

constexpr std::array kSubcommands = {
    Subcommand{"score", "Score requests from JSON Lines with a model and a cache", Score},
    Subcommand{"serve", "Serve models over HTTP and gRPC, in the Open Inference Protocol", Serve},
    Subcommand{"forget", "Erase users on every replica of a running fleet", Forget},
    Subcommand{"inspect", "Describe an SSD cache folder, or say what a new model keeps of it",
               Inspect},
    Subcommand{"clear", "Remove RecKV's files from an SSD cache folder", Clear},
};

std::string Help() {
  std::string help = "Usage: reckv SUBCOMMAND [FLAGS]\n\n";
  for (const Subcommand& subcommand : kSubcommands)
    absl::StrAppendFormat(&help, "  %-10s%s\n", subcommand.name, subcommand.summary);
  return help + "\n`reckv SUBCOMMAND --help` lists its flags.\n";
}

Status Dispatch(cli::Arguments arguments) {
  if (arguments.empty()) return InvalidArgument("no subcommand; reckv --help lists them");
  const std::string& word = arguments.front();
  if (word == "--help" || word == "-h") return cli::WriteOutput(cli::kStandardStream, Help());
  if (word == "--version") return cli::WriteOutput(cli::kStandardStream, cli::VersionLine());
  RECKV_ASSIGN_OR_RETURN(const Subcommand* command, FindByName("subcommand", word, kSubcommands));
  return command->run(arguments.subspan(1));
}

}  // namespace
}  // namespace reckv::tools

int main(int argc, char** argv) {
  return reckv::cli::Main("reckv", argc, argv, reckv::tools::Dispatch);
}
