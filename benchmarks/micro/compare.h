// For suites that take samples of two things in turn, and report their ratio.
#pragma once

#include <chrono>
#include <cmath>
#include <string>
#include <vector>

#include "benchmarks/common/summary.h"
#include "benchmarks/micro/setup.h"

namespace reckv::micro {

template <typename Work>
double Milliseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

// A cost that has turned quadratic should show in the figures, and not hold up the run.
inline constexpr double kBudgetMs = 10'000;

// Calls `round` so many times, but starts none after the budget. Register the suite with Once.
template <typename Round>
void RunRounds(benchmark::State& state, int rounds, Round round, double budget_ms = kBudgetMs) {
  for (auto _ : state) {
    int done = 0;
    for (double ms = 0; done < rounds && ms < budget_ms; ++done) ms += Milliseconds(round);
    state.counters["rounds"] = done;
  }
}

// How often two things take turns, and which figure of their samples is compared.
struct Turns {
  int rounds;
  double bench::Summary::*statistic = &bench::Summary::p50_ms;
  double budget_ms = kBudgetMs;
};
inline constexpr double kNoBudget = INFINITY;

// Each of the two functions takes one sample, and gives its milliseconds. The baseline goes first.
template <typename Measured, typename Baseline>
void Compare(benchmark::State& state, const Turns& turns, Measured measured, Baseline baseline) {
  std::vector<double> measured_ms;
  std::vector<double> baseline_ms;
  const auto round = [&] {
    baseline_ms.push_back(baseline());
    measured_ms.push_back(measured());
  };
  RunRounds(state, turns.rounds, round, turns.budget_ms);
  const double ms = state.counters["ms"] = bench::Summarize(measured_ms).*turns.statistic;
  state.counters["baseline_ms"] = bench::Summarize(baseline_ms).*turns.statistic;
  state.counters["ratio"] = ms / state.counters["baseline_ms"];
}

// `round` gives the figure and its baseline.
template <typename Round>
void ReportRatios(benchmark::State& state, int rounds, const char* unit, Round round) {
  std::vector<double> figures;
  std::vector<double> baselines;
  std::vector<double> ratios;
  for (auto _ : state) {
    for (int i = 0; i < rounds; ++i) {
      const auto [figure, baseline] = round();
      figures.push_back(figure);
      baselines.push_back(baseline);
      ratios.push_back(figure / baseline);
    }
  }
  state.counters[unit] = bench::Median(figures);
  state.counters[std::string("baseline_") + unit] = bench::Median(baselines);
  state.counters["ratio"] = bench::Median(ratios);
}

inline void Once(benchmark::internal::Benchmark* suite) {
  suite->Iterations(1)->UseRealTime()->Unit(benchmark::kSecond);
}

}  // namespace reckv::micro
