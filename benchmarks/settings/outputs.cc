#include "benchmarks/settings/outputs.h"

#include <filesystem>
#include <fstream>

#include "base/quote.h"
#include "base/status.h"
#include "cli/files.h"
#include "cli/overwrites.h"

namespace reckv::bench {
namespace {

// `stream` stands in for "-".
std::filesystem::file_type TypeOf(const std::string& path, const char* stream) {
  std::error_code ignored;
  return std::filesystem::status(path == cli::kStandardStream ? stream : path, ignored).type();
}

// JSON and CSV reports name the field direct_io near their start.
bool IsEmptyOrAReport(const std::string& path) {
  std::string start(4096, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  return start.empty() || start.starts_with("<!DOCTYPE html>") ||
         start.find("direct_io") != std::string::npos;
}

// Nothing tells which file feeds a pipe, as in `zcat log.gz | flexkv_bench --trace - --csv log.gz`.
Status CheckBesidePipe(const cli::NamedPath& input, const Output& output) {
  using std::filesystem::file_type;
  if (TypeOf(input.path, "/proc/self/fd/0") != file_type::fifo ||
      TypeOf(output.path, "") != file_type::regular || IsEmptyOrAReport(output.path)) {
    return {};
  }
  return InvalidArgument(
      "%s %s holds something other than a report, and may be what is piped to %s; remove it, or "
      "send the output to another file",
      output.flag, Quote(output.path), input.name);
}

}  // namespace

Status CheckOutputs(const Settings& settings) {
  std::vector<cli::NamedPath> inputs = cli::FilesBehind(settings.model_dir, settings.chosen);
  inputs.push_back({"--trace", settings.workload.trace});
  inputs.push_back({"--data", settings.workload.data});
  std::vector<cli::NamedPath> outputs;
  // The table and a report can follow each other down a pipe.
  if (!settings.ReportsToStdout() &&
      TypeOf(cli::kStandardStream, "/proc/self/fd/1") == std::filesystem::file_type::regular) {
    outputs.push_back({"stdout", cli::kStandardStream});
  }
  for (const Output& output : settings.outputs) outputs.push_back({output.flag, output.path});
  RECKV_RETURN_IF_ERROR(cli::CheckOverwrites(outputs, inputs));

  RECKV_RETURN_IF_ERROR(cli::CheckOutput(cli::kStandardStream));
  for (const Output& output : settings.outputs) {
    for (const cli::NamedPath& input : inputs) {
      RECKV_RETURN_IF_ERROR(CheckBesidePipe(input, output));
    }
    RECKV_RETURN_IF_ERROR(cli::CheckOutput(output.path).At(output.flag));
  }
  return {};
}

}  // namespace reckv::bench
