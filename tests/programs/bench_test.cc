#include <gmock/gmock.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "tests/programs/process.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using testing::HasSubstr;

// Two context tokens, two tokens an event, and 1 KiB of K and V a token.
const std::string kModel =
    " --device cpu --model-dir " + Quoted(RECKV_TEST_DATA_DIR "/models/context");

class BenchTest : public testing::Test {
 protected:
  // Later flags replace these.
  std::string Command(const std::string& flags) const {
    return Quoted(RECKV_BENCH_PROGRAM) + kModel +
           " --history-len 70 --append-history-len 40 --num-candidates 4 --timed-iters 2 " +
           restore_ + flags;
  }
  Outcome Run(const std::string& flags) { return Process(folder_, Command(flags)).Finish(); }
  Json Report(const std::string& flags) {
    const Outcome outcome = Run("--json - " + flags);
    if (outcome.status != 0) throw std::runtime_error(outcome.err);
    return Json::parse(outcome.out);
  }

  TempFolder folder_;
  // Left unset, the number of rows depends on which of them happen to lose to no_cache.
  std::string restore_ = "--restore load ";
};

TEST_F(BenchTest, EachScenarioIsServedByItsTierAtEveryPoint) {
  const Json report = Report("--history-len 70,95 --batch-size 1,3 --ablation baseline");
  EXPECT_EQ(report["device"], "cpu");
  EXPECT_NE(report["io_engine"], "none");
  EXPECT_TRUE(report["direct_io"].is_boolean());
  ASSERT_EQ(report["results"].size(), 16);
  for (const Json& row : report["results"]) {
    SCOPED_TRACE(row.dump());
    const std::string source = row["scenario"].get<std::string>().substr(0, 3);
    const int batch = row["batch_size"];
    const int history = 2 + 2 * row["history_len"].get<int>();
    const int cached = source == "no_" ? 0 : history / 32 * 32 * batch;
    for (const char* tier : {"gpu", "cpu", "ssd", "remote"}) {
      EXPECT_EQ(row["tokens"][tier], tier == source ? cached : 0);
    }
    EXPECT_EQ(row["tokens"]["computed"], (history + 80) * batch - cached);
    EXPECT_EQ(row["bytes_loaded"], source == "gpu" ? 0 : cached * 1024);
    EXPECT_EQ(row["max_abs_error"], 0);
    EXPECT_EQ(row["restore"], "load");
    EXPECT_EQ(row["samples_ms"].size(), 2);
    EXPECT_GT(row["min_ms"], 0);
    EXPECT_LE(row["p99_ms"], row["max_ms"]);
    EXPECT_GT(row["speedup"], 0);
  }
  EXPECT_FALSE(fs::exists(report["options"]["ssd_cache_dir"].get<std::string>()));
}

// The limit makes the load take over a second, and no_cache takes about a millisecond.
TEST_F(BenchTest, RowThatLosesToNoCacheGetsAnAutoRowBesideIt) {
  restore_ = "";
  const Json rows = Report(
      "--scenarios no_cache,ssd_hit --ssd-read-mb-per-s 0.12 --timed-iters 1 --warmup-iters 0")
      ["results"];
  ASSERT_EQ(rows.size(), 3);
  EXPECT_EQ(rows[1]["restore"], "load");
  EXPECT_EQ(rows[1]["tokens"]["ssd"], 128);
  EXPECT_EQ(rows[2]["restore"], "auto");
  EXPECT_EQ(rows[2]["tokens"]["ssd"], 0);
  EXPECT_EQ(rows[2]["max_abs_error"], 0);
}

TEST_F(BenchTest, CodecMovesFewerBytesAndItsErrorIsReported) {
  const Json rows = Report("--scenarios gpu_hit,ssd_hit --offload-codec int8")["results"];
  EXPECT_GT(rows[1]["max_abs_error"], 0);
  EXPECT_LT(rows[1]["max_abs_error"], 0.05);
  EXPECT_EQ(rows[1]["bytes_loaded"], 128 * 8 * (32 + 4));
}

TEST_F(BenchTest, WritesTableCsvAndJson) {
  const Outcome outcome = Run(
      "--disable-cudagraph --scenarios gpu_hit,cpu_hit --only-onboard --csv r.csv --json r.json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("Device   cpu"));
  EXPECT_THAT(outcome.out, HasSubstr("\ncpu_hit "));
  const std::vector<std::string> csv = Lines(ReadWholeFile(folder_.path() / "r.csv"));
  ASSERT_EQ(csv.size(), 3);
  EXPECT_THAT(csv[0], HasSubstr("tokens_gpu,tokens_cpu,tokens_ssd,tokens_remote,tokens_computed"));
  EXPECT_THAT(csv[2], testing::StartsWith("cpu_hit,70,1,load,0,4,"));
  EXPECT_THAT(csv[2], HasSubstr(",0,128,0,0,14,"));
  const Json report = Json::parse(ReadWholeFile(folder_.path() / "r.json"));
  EXPECT_EQ(report["options"]["cuda_graphs"], false);
  EXPECT_EQ(report["io_engine"], "none");
}

TEST_F(BenchTest, SaysWhyNothingWasCached) {
  const std::pair<std::string, std::string> kCases[] = {
      {"--history-len 0", "2 tokens are under the reuse floor"},
      {"--history-len 0 --only-onboard --model-dir " +
           Quoted(RECKV_TEST_DATA_DIR "/models/items-only"),
       "the history is empty"},
      {"--history-len 5 --prefix-cache-min-tokens 0", "fill no whole page"},
      {"--prefix-cache-min-tokens 130", "whole pages hold 128 tokens"}};
  for (const auto& [flags, reason] : kCases) {
    const Outcome outcome = Run("--json - " + flags);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("nothing was cached"));
    const Json row = Json::parse(outcome.out)["results"][3];
    EXPECT_THAT(row["note"].get<std::string>(), HasSubstr(reason));
    EXPECT_EQ(row["tokens"]["ssd"], 0);
  }
}

TEST_F(BenchTest, WorksWithLargeTiersNoHostTierAndOddPages) {
  for (const char* flags : {"--gpu-cache-gb 0.01 --cpu-cache-gb 0.5 --ssd-cache-gb 0.01",
                            "--scenarios gpu_hit,ssd_hit --cpu-cache-gb 0 --io-engine threads",
                            "--page-size 1 --batch-size 2 --ssd-cache-dir 'a;b'"}) {
    EXPECT_GE(Report(flags)["results"].back()["tokens"]["ssd"], 128) << flags;
  }
  EXPECT_TRUE(fs::is_empty(folder_.path() / "a"));
}

TEST_F(BenchTest, EachRestoreModeGetsARow) {
  // On so slow a disk auto may recompute, which must not fail its row or upset the next sample.
  const Json rows = Report("--restore load,auto --ssd-read-mb-per-s 2")["results"];
  ASSERT_EQ(rows.size(), 7);
  EXPECT_EQ(rows[5]["restore"], "load");
  EXPECT_EQ(rows[5]["tokens"]["ssd"], 128);
  EXPECT_EQ(rows[6]["restore"], "auto");
}

TEST_F(BenchTest, PassesOverATemporaryFolderThatIsMemory) {
  if (!fs::is_directory("/dev/shm")) GTEST_SKIP() << "this machine has no /dev/shm";
  const Outcome outcome = Process(folder_, "TMPDIR=/dev/shm " + Command("")).Finish();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  if (outcome.err.find("found no disk") != std::string::npos) GTEST_SKIP() << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("/flexkv_bench-"));
  EXPECT_THAT(outcome.out, testing::Not(HasSubstr("/dev/shm/flexkv_bench-")));
}

TEST_F(BenchTest, OtherUsersCanPushTheHistoryOut) {
  const Json report = Report("--history-len 70,200 --ssd-pressure-users 3");
  EXPECT_EQ(report["results"][3]["tokens"]["ssd"], 128);
  EXPECT_EQ(report["results"][7]["tokens"]["ssd"], 384);
}

TEST_F(BenchTest, FailsWhenTheTierDoesNotServe) {
  folder_.Write("r.json", "earlier");
  // The write budget keeps the history off the SSD.
  const Outcome outcome = Run("--scenarios ssd_hit --ssd-write-gb-per-day 1e-9 --json r.json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("ssd_hit: another tier served it"));
  EXPECT_EQ(outcome.out, "");
  EXPECT_EQ(ReadWholeFile(folder_.path() / "r.json"), "earlier");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 1);
}

// The tier has room for ten blocks, which one sample of the benchmark would fill.
TEST_F(BenchTest, LeavesTheSsdFolderOfARunningServiceAsItFoundIt) {
  folder_.Write("c.yml",
                "cpu_cache_gb: 0.01\ngpu_cache_gb: 0.01\nssd_cache_gb: 0.00035\n"
                "ssd_cache_dir: ssd\nenable_gds: false\n");
  const std::string environment = "RECSYS_FLEXKV_CONFIG_PATH=c.yml ";
  const Json request = {{"user", 2},
                        {"context", {11, 1}},
                        {"items", std::vector<int>(127, 1)},
                        {"actions", std::vector<int>(127, 1)}};
  const Process service(folder_, environment + Quoted(RECKV_PROGRAM) + " score" + kModel);
  for (const std::string& line : {request.dump(), std::string(R"({"op": "flush"})")}) {
    service.Send(line + '\n');
    service.ReceiveLine();
  }
  const fs::path ssd = folder_.path() / "ssd";
  const auto state = [&] {
    return std::tuple(ReadWholeFile(ssd / "reckv.index"), ReadWholeFile(ssd / "reckv.data"),
                      std::distance(fs::directory_iterator(ssd), {}));
  };
  const auto before = state();
  const std::string data = "--data prompt_tokens=200,output_tokens=1,samples=4 ";
  for (const std::string& flags :
       {std::string(), std::string("--scenarios cpu_hit"), data, data + "--slo-ms 1000"}) {
    const Outcome run = Process(folder_, environment + Command("--json - " + flags)).Finish();
    ASSERT_EQ(run.status, 0) << run.err;
    EXPECT_THAT(Json::parse(run.out)["options"]["ssd_cache_dir"].get<std::string>(),
                testing::StartsWith("ssd/flexkv_bench-"));
    EXPECT_TRUE(state() == before) << flags;
  }
}

TEST_F(BenchTest, NoCacheIsTimedForEverySpeedUpButJsonHasOnlyWhatWasAskedFor) {
  const Outcome run = Run("--scenarios cpu_hit --timed-iters 10 --json -");
  ASSERT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.err, testing::ContainsRegex("\nno_cache .* 1\\.00x .*\ncpu_hit .*\\.[0-9]{2}x "));
  const Json rows = Json::parse(run.out)["results"];
  ASSERT_EQ(rows.size(), 1);
  EXPECT_EQ(rows[0]["scenario"], "cpu_hit");
  EXPECT_EQ(rows[0]["samples_ms"].size(), 10);
  EXPECT_TRUE(rows[0]["speedup"].is_null());
}

// Tiers this large are opened one after the other.
TEST_F(BenchTest, ARowThatRunsAloneIsComparedWithNoCacheSamplesOfItsOwn) {
  const Json rows = Report("--scenarios no_cache,cpu_hit,ssd_hit --cpu-cache-gb 0.5")["results"];
  const auto baseline_ms = [](const Json& row) {
    return row["speedup"].get<double>() * row["p50_ms"].get<double>();
  };
  EXPECT_EQ(rows[0]["samples_ms"].size(), 2);
  EXPECT_NEAR(baseline_ms(rows[2]), baseline_ms(rows[0]), 1e-9);
  EXPECT_GT(std::abs(baseline_ms(rows[1]) - baseline_ms(rows[0])), 1e-9);
}

TEST_F(BenchTest, BadInputIsOneLine) {
  folder_.Write("off.yml", "ssd_cache_gb: 0\nuse_hugepage_cpu_buffer: true");
  const std::pair<std::string, std::string> kCases[] = {
      {"--timed-iters 0", R"(--timed-iters: the value is "0")"},
      {"--history-len -1", R"(--history-len: the value is "-1")"},
      {"--history-len 1,,2", "empty item"},
      {"--batch-size 1.5", R"(--batch-size: the value is "1.5")"},
      {"--ssd-pressure-batch-sleep-s nan", "nan"},
      {"--scenarios cpu_hti", "did you mean cpu_hit?"},
      {"--histroy-len 5", "did you mean --history-len?"},
      {"--ablation other", "give baseline"},
      {"--restore never", R"(restore is "never")"},
      {"--history-len 4000", "max_seq_len is 4096"},
      {"--model-dir nowhere", "nowhere"},
      {"--config off.yml", "ssd_cache_gb is set to 0"},
      {"--scenarios cpu_hit --ssd-cache-gb 1", "ssd_cache_dir"},
      {"--cpu-cache-gb 1000000", "GiB is available"},
      {"--history-len 2000 --batch-size 1000000", "GiB is available"},
      {"--ssd-cache-gb 1000000", "ssd_cache_gb"},
      {"--gpu-cache-gb 0.0001", "gpu_cache_gb is 0.0001"},
      {"--cpu-cache-gb 0", "cpu_cache_gb is 0"},
      {"--ssd-cache-gb 0.0001", "ssd_cache_gb is 0.0001"},
      {"--ssd-pressure-users 1 --cpu-cache-gb 0.01", "too few"},
      {"--json no/r.json", "--json: cannot write no/r.json"},
      {"--csv .", "--csv: cannot write ."},
      {"--json - --csv -", "both write to"}};
  for (const auto& [flags, message] : kCases) EXPECT_TRUE(Refused(Run(flags), message));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 1);
}

TEST_F(BenchTest, AFullDiskFailsTheRunButKeepsTheTable) {
  const Outcome outcome = Run("--scenarios no_cache --json /dev/full");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("--json: cannot write /dev/full"));
  EXPECT_THAT(outcome.out, HasSubstr("no_cache"));
}

TEST_F(BenchTest, RemovesTheFolderOfAKilledRunButNotOfALiveOne) {
  Process other(folder_, Command("--timed-iters 1000000 --ssd-cache-dir ."));
  other.AwaitLog("options: ");
  const fs::path data = fs::directory_iterator(folder_.path())->path() / "reckv.data";
  EXPECT_EQ(Run("--ssd-cache-dir .").status, 0);
  other.Kill(SIGKILL);
  EXPECT_TRUE(fs::exists(data));
  EXPECT_EQ(Run("--ssd-cache-dir .").status, 0);
  EXPECT_TRUE(fs::is_empty(folder_.path()));
}

TEST_F(BenchTest, SignalsStopItAndRemoveTheTemporaryFolder) {
  for (const int signal : {SIGINT, SIGTERM}) {
    Process process(folder_, Command("--timed-iters 1000000 --ssd-cache-dir ."));
    process.AwaitLog(signal == SIGINT ? "options: " : " of 1000001");  // That one is progress.
    EXPECT_FALSE(fs::is_empty(folder_.path()));
    EXPECT_EQ(process.Kill(signal).status, -signal);
    EXPECT_TRUE(fs::is_empty(folder_.path()));
  }
}

}  // namespace
}  // namespace reckv
