// Google Benchmark's main, inside the frame that cleans up after a signal.
#include <benchmark/benchmark.h>

#include "base/quote.h"
#include "base/status.h"
#include "cli/program.h"

namespace reckv::micro {
namespace {

// `unknown` are the arguments that Google Benchmark has left.
Status Run(cli::Arguments unknown) {
  if (!unknown.empty())
    return InvalidArgument("unknown argument %s; see --help", Quote(unknown[0]));
  cli::StartLog();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return {};
}

}  // namespace
}  // namespace reckv::micro

int main(int argc, char** argv) {
  static char program[] = "reckv_microbench";
  argv[0] = program;  // The report names the program without its path.
  benchmark::Initialize(&argc, argv);
  return reckv::cli::Main(program, argc, argv, reckv::micro::Run);
}
