// The real programs and a real model over the remote tier.
#include <csignal>

#include "tests/programs/process.h"
#include "tests/remote/remote_test.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using testing::Not;

class RemoteProgramsTest : public RemoteTest {
 protected:
  static std::string Command(const char* program, const std::string& flags) {
    return Quoted(program) + " " + flags + " --device cpu --model-dir " +
           Quoted(RECKV_TEST_DATA_DIR "/models/items-only");
  }
  Outcome Run(const char* program, const std::string& flags, const std::string& input = "") {
    Process process(folder, Command(program, flags));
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

const std::string kReplay = "--data prompt_tokens=160,output_tokens=1,samples=6 ";
const std::string kRemoteHit =
    "--scenarios remote_hit --history-len 128 --append-history-len 64 --num-candidates 4 ";

TEST_F(RemoteProgramsTest, ABenchmarkErasesItsOwnKeysAndNeverLooksAtTheServices) {
  const RedisServer server;
  const std::string store = " --remote-url redis://" + server.address();
  std::string request = R"({"user": 1, "items": [0)";
  for (int i = 1; i < 256; ++i) request += ",1";
  ASSERT_EQ(Run(RECKV_PROGRAM, "score" + store, request + "]}\n").status, 0);
  const RedisServer::Words keys = server.Keys();
  ASSERT_EQ(keys.size(), 8);

  for (const std::string& flags : {kReplay, kReplay + "--concurrency 3", kReplay + "--slo-ms 1000",
                                   kRemoteHit + "--timed-iters 2"}) {
    SCOPED_TRACE(flags);
    server.Call({"CONFIG", "RESETSTAT"});
    const Outcome run = Run(RECKV_BENCH_PROGRAM, flags + store);
    EXPECT_EQ(run.status, 0) << run.err;
    const std::string commands = server.Text({"INFO", "commandstats"});
    EXPECT_THAT(commands, HasSubstr("cmdstat_set:"));
    EXPECT_THAT(commands, Not(HasSubstr("cmdstat_scan:")));
    EXPECT_THAT(server.Keys(), testing::UnorderedElementsAreArray(keys));
  }
}

TEST_F(RemoteProgramsTest, ASignalOrAnErrorLeavesNothingOfABenchmarkInACluster) {
  RedisServers cluster;
  const std::string store = " --remote-url redis://" + cluster[0].address();
  const std::string endless = "--data prompt_tokens=160,output_tokens=1,samples=100000 ";
  for (const std::string& flags : {endless + "--concurrency 3", endless + "--slo-ms 1000",
                                   kRemoteHit + "--timed-iters 1000000"}) {
    Process process(folder, Command(RECKV_BENCH_PROGRAM, flags + " --cpu-cache-gb 0.01" + store));
    Eventually("a block is written", [&] { return cluster.CountKeys() > 0; });
    EXPECT_EQ(process.Kill(SIGINT).status, -SIGINT);
    EXPECT_EQ(cluster.CountKeys(), 0) << flags;
  }
  // The write budget keeps the history off the SSD.
  const Outcome failed =
      Run(RECKV_BENCH_PROGRAM,
          kRemoteHit + "--scenarios remote_hit,ssd_hit --ssd-write-gb-per-day 1e-9" + store);
  EXPECT_THAT(failed.err, HasSubstr("another tier served it"));
  EXPECT_EQ(cluster.CountKeys(), 0);
}

TEST_F(RemoteProgramsTest, AReplayThatCannotEraseItsBlocksFails) {
  const RedisServer server(RedisServer::Mode::kStandalone, "rename-command UNLINK \"\"\n");
  const Outcome run =
      Run(RECKV_BENCH_PROGRAM,
          kReplay + "--remote-ttl-s 9999999 --remote-url redis://" + server.address());
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.err, HasSubstr("30 of the benchmark's blocks may remain"));
  EXPECT_THAT(std::stoi(server.Text({"TTL", server.Keys().at(0)})),
              testing::AllOf(testing::Gt(0), testing::Le(24 * 60 * 60)));
}

TEST_F(RemoteProgramsTest, ABenchmarkWritesOnlyToAStoreThatItsCommandLineNames) {
  const RedisServer server;
  folder.Write("service.yml", "remote_url: redis://" + server.address());
  const auto writes = [&](const std::string& flags) {
    const Outcome run = Process(folder, "RECSYS_FLEXKV_CONFIG_PATH=service.yml " +
                                            Command(RECKV_BENCH_PROGRAM, kReplay + flags))
                            .Finish();
    EXPECT_EQ(run.status, 0) << run.err;
    return server.Text({"INFO", "commandstats"}).find("cmdstat_set:") != std::string::npos;
  };
  EXPECT_FALSE(writes(""));
  const std::string scenario = Command(RECKV_BENCH_PROGRAM, "--scenarios remote_hit");
  EXPECT_THAT(Process(folder, "RECSYS_FLEXKV_CONFIG_PATH=service.yml " + scenario).Finish().err,
              HasSubstr("name one with --remote-url"));
  EXPECT_TRUE(writes("--config service.yml"));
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
