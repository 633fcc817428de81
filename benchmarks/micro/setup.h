// What every suite of reckv_microbench needs.
#pragma once

#include <benchmark/benchmark.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "cli/cleanup.h"
#include "reckv/status.h"

namespace reckv::micro {

// A suite that cannot be set up has nothing to measure: these end the program with status 1.
inline void OrExit(const Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "reckv_microbench: %s\n", status.message().c_str());
  std::fflush(stdout);
  cli::Cleanup::RunAllForExit();
  std::_Exit(1);
}

template <typename T>
T OrExit(Result<T> result) {
  OrExit(result.status());
  return *std::move(result);
}

// `flops` is the arithmetic of one iteration, a multiply-add counting as two.
inline void ReportFlops(benchmark::State& state, double flops) {
  state.counters["FLOP"] = {flops * state.iterations(), benchmark::Counter::kIsRate};
}

}  // namespace reckv::micro
