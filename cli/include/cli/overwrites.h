// Keeps a program's outputs from replacing its inputs, a model, an SSD cache, or each other.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/option_flags.h"
#include "reckv/status.h"

namespace reckv::cli {

struct NamedPath {
  std::string name;  // How an error calls it, such as "--trace".
  std::string path;  // "-" is stdin for an input, and stdout for an output.
};

// The files of a model, which may be none, and those that the options come from or lead to.
std::vector<NamedPath> FilesBehind(const std::string& model_dir, const ChosenOptions& chosen);

// Compares the files themselves, so no link or spelling hides one. It also refuses an output that
// is named like a file of any other model or SSD cache. It changes nothing.
Status CheckOverwrites(std::span<const NamedPath> outputs, std::span<const NamedPath> inputs);

}  // namespace reckv::cli
