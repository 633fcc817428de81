// Google Benchmark's main, inside the frame that cleans up after a signal.
#include <benchmark/benchmark.h>

#include <string>
#include <vector>

#include "base/quote.h"
#include "base/status.h"
#include "cli/program.h"

namespace reckv::micro {
namespace {

constexpr const char* kProgram = "reckv_microbench";

Status Run(cli::Arguments arguments) {
  std::vector<std::string> words = {kProgram};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  argv.reserve(words.size());
  for (std::string& word : words) argv.push_back(word.data());
  int argc = static_cast<int>(argv.size());
  benchmark::Initialize(&argc, argv.data());
  if (argc > 1) return InvalidArgument("unknown argument %s; see --help", Quote(argv[1]));
  cli::StartLog();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return {};
}

}  // namespace
}  // namespace reckv::micro

int main(int argc, char** argv) {
  return reckv::cli::Main(reckv::micro::kProgram, argc, argv, reckv::micro::Run);
}
