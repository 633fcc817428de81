// A moment of blind fuzzing in every build, which also keeps the fuzzers themselves working.
#include "tests/fuzz/fuzzers.h"

#include <gtest/gtest.h>

#include <random>

#include "reckv/log.h"

namespace reckv {
namespace {

TEST(FuzzersTest, SeedsAreAcceptedAndChangedOnesAreSurvived) {
  SetLogSink([](LogLevel, std::string_view) {});
  std::mt19937 random(1);
  for (const Fuzzer& fuzzer : Fuzzers()) {
    SCOPED_TRACE(fuzzer.name);
    EXPECT_TRUE(fuzzer.run(fuzzer.seed()));
    int refused = 0;
    for (int round = 0; round < 100; ++round) {
      std::string input = fuzzer.seed();
      input[random() % input.size()] = static_cast<char>(random());
      if (round % 4 == 0) input.resize(random() % input.size());
      refused += fuzzer.run(input) ? 0 : 1;
    }
    EXPECT_GT(refused, 0);
  }
  SetLogSink(nullptr);
}

}  // namespace
}  // namespace reckv
