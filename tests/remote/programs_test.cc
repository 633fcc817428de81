// The real programs and a real model over the remote tier.
#include "tests/programs/process.h"
#include "tests/remote/remote_test.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using testing::Not;

class RemoteProgramsTest : public RemoteTest {
 protected:
  Outcome Run(const char* program, const std::string& flags, const std::string& input = "") {
    Process process(folder, Quoted(program) + " " + flags + " --device cpu --model-dir " +
                                Quoted(RECKV_TEST_DATA_DIR "/models/items-only"));
    if (!input.empty()) process.Send(input);
    Outcome outcome = process.Finish();
    EXPECT_THAT(outcome.out + outcome.err, Not(HasSubstr("s3cret")));
    return outcome;
  }
};

TEST_F(RemoteProgramsTest, OneProcessWritesAndAnotherHitsWithTheSameLogits) {
  RedisServer server;
  server.RequirePassword("s3cret");
  std::string request = R"({"user": 7, "candidates": [1, 2, 3], "items": [0)";
  for (int i = 1; i < 256; ++i) request += "," + std::to_string(i % 17);
  request += "]}\n";
  const std::string score =
      "score --restore load --gpu-cache-gb 0.01 --cpu-cache-gb 0.01 --remote-url redis://:s3cret";
  const auto logits = [](const Outcome& run) { return run.out.substr(0, run.out.find("]]")); };

  const Outcome first = Run(RECKV_PROGRAM, score + "@" + server.address(), request);
  const Outcome second = Run(RECKV_PROGRAM, score + "@" + server.address(), request);
  EXPECT_THAT(first.out, HasSubstr(R"("remote":0,"computed":256)")) << first.err;
  EXPECT_THAT(second.out, HasSubstr(R"("remote":256,"computed":0)")) << second.err;
  EXPECT_EQ(logits(second), logits(first));
  EXPECT_TRUE(Refused(Run(RECKV_PROGRAM, score + "-not@" + server.address()), "the password"));

  server.Kill();
  const Outcome third = Run(RECKV_PROGRAM, score + "@" + server.address(), request);
  EXPECT_EQ(third.status, 0);
  EXPECT_EQ(third.out, first.out);
}

TEST_F(RemoteProgramsTest, RemoteHitMeasuresItsTierAndLeavesNothingThere) {
  RedisServer server;
  server.RequirePassword("s3cret");
  const std::string bench =
      "--scenarios gpu_hit,remote_hit --history-len 128 --append-history-len 64 --num-candidates 4 "
      "--timed-iters 2 --json -";
  const Outcome run =
      Run(RECKV_BENCH_PROGRAM, bench + " --remote-url redis://:s3cret@" + server.address());
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out, testing::ContainsRegex(R"("remote": ?128)"));
  EXPECT_THAT(server.Keys(), testing::IsEmpty());
  EXPECT_TRUE(Refused(Run(RECKV_BENCH_PROGRAM, bench), "--remote-url"));
}

TEST_F(RemoteProgramsTest, ASimulatedRemoteTierHitsAsARealOneDoes) {
  const RedisServer server;
  const auto tokens = [&](const std::string& flags) {
    const Outcome run =
        Run(RECKV_BENCH_PROGRAM,
            "--data population=24,samples=100,prompt_tokens=160,output_tokens=1,new_events=9 "
            "--gpu-cache-gb 0.0006 --cpu-cache-gb 0 --load-timeout-ms 20000 --json - " +
                flags);
    EXPECT_EQ(run.status, 0) << run.err;
    const size_t start = run.out.find("\"tokens\"");
    return run.out.substr(start, run.out.find('}', start) - start);
  };
  const std::string simulated = tokens("--simulate --costs tflops=1 --remote-cache-gb 1");
  EXPECT_THAT(simulated, testing::ContainsRegex(R"("remote": [1-9])"));
  EXPECT_EQ(tokens("--remote-url redis://" + server.address()), simulated);
}

}  // namespace
}  // namespace reckv
