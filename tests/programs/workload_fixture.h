// Runs flexkv_bench on a workload, with a small model.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <string>

#include "tests/programs/process.h"

namespace reckv {

using Json = nlohmann::json;

// With the test model a block is 16 KiB of K and V.
inline const std::string kReturning =
    " --data population=24,zipf=0.7,samples=150,prefix_tokens=64,prefix_count=2,output_tokens=1,"
    "prompt_tokens=120,prompt_tokens_min=20,prompt_tokens_max=220,new_events=9 ";
inline const std::string kShapes = RECKV_TEST_DATA_DIR "/log-shapes/";

class WorkloadTest : public testing::Test {
 protected:
  static std::string Command(const std::string& flags) {
    return Quoted(RECKV_BENCH_PROGRAM) + " --device cpu --threads 1 --model-dir " +
           Quoted(RECKV_TEST_DATA_DIR "/models/items-only") + " " + flags;
  }
  Outcome Run(const std::string& flags) { return Process(folder_, Command(flags)).Finish(); }
  std::string Output(const std::string& flags) {
    const Outcome outcome = Run(flags);
    if (outcome.status != 0) throw std::runtime_error(outcome.err);
    return outcome.out;
  }
  Json Workload(const std::string& flags) {
    return Json::parse(Output("--json - " + flags))["workload"];
  }
  // The table, with its lines joined.
  std::string Text(const std::string& flags) {
    std::string text = Output(flags);
    std::ranges::replace(text, '\n', ' ');
    return text;
  }
  // Writes log.csv. Users come in the order of a skewed draw, and each visit brings 40 events.
  void WriteVisits(int users, int visits, int seconds_apart) {
    std::string log = "user,item,time\n";
    std::mt19937 random(1);
    for (int visit = 0; visit < visits; ++visit) {
      const std::string user = std::to_string(std::min(random() % users, random() % users));
      for (int i = 0; i < 40; ++i) {
        log += user + "," + std::to_string(random() % 200) + "," +
               std::to_string(1'700'000'000 + seconds_apart * visit) + "\n";
      }
    }
    folder_.Write("log.csv", log);
  }

  TempFolder folder_;
};

}  // namespace reckv
