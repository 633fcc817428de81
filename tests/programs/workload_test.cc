// flexkv_bench with --data, --trace and --html.
#include <gmock/gmock.h>

#include <csignal>
#include <fstream>

#include "tests/programs/workload_fixture.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST_F(WorkloadTest, AmpleTiersReuseExactlyWhatTheWorkloadAllows) {
  // Of 150 shared tokens four pages are whole. 100 make three, which is under the floor.
  const std::string data =
      "--data 'prompt_tokens=70,output_tokens=2,samples=20,prefix_buckets[0].prefix_tokens=150,"
      "prefix_buckets[0].prefix_count=2,prefix_buckets[1].prefix_tokens=100' ";
  const Json workload = Workload(data);
  EXPECT_EQ(workload["requests"], 20);
  EXPECT_EQ(workload["history_tokens"], 10 * 220 + 10 * 170);
  EXPECT_EQ(workload["reusable_tokens"], 8 * 128);
  EXPECT_EQ(workload["reused_tokens"], 8 * 128);
  EXPECT_EQ(workload["stats"]["misses_short_lcp"], 9);
  EXPECT_EQ(workload["max_abs_error"], 0);
  EXPECT_LE(workload["p50_ms"], workload["p99_ms"]);

  const Json no_floor = Workload(data + "--prefix-cache-min-tokens 0 --gpu-cache-gb 0.00012");
  EXPECT_EQ(no_floor["reusable_tokens"], 8 * 128 + 9 * 96);
  EXPECT_EQ(no_floor["reused_tokens"], 8 * 128 + 9 * 96);
  EXPECT_GT(no_floor["tokens"]["cpu"], 0);
}

// It retrieves, and has actions, a window and time biases that look at the next event.
TEST_F(WorkloadTest, AModelThatUsesTimeGetsALogsTimes) {
  const auto run = [&](const std::string& flags) {
    return Process(folder_, Quoted(RECKV_BENCH_PROGRAM) + " --device cpu --json - --model-dir " +
                                Quoted(RECKV_TEST_DATA_DIR "/models/format-2") +
                                " --page-size 4 --prefix-cache-min-tokens 0 --restore load "
                                "--share-prefixes true " +
                                flags)
        .Finish();
  };
  // Two users have the same events, and share blocks only if those have the same times too.
  const auto reused = [&](int delay, const std::string& flags) -> Json {
    std::ofstream log(folder_.path() / "log.csv");
    log << "user,item,time\n";
    for (int i = 0; i < 16; ++i)
      log << i % 2 << ',' << i / 2 << ',' << 1'700'000'000 + 4000 * (i / 2) + i % 2 * delay << '\n';
    log.close();
    const Outcome outcome = run("--trace " + Quoted(folder_.path() / "log.csv") + flags);
    if (outcome.status != 0) return outcome.err;
    const Json workload = Json::parse(outcome.out)["workload"];
    EXPECT_EQ(workload["reused_tokens"], workload["reusable_tokens"]);
    EXPECT_EQ(workload["max_abs_error"], 0);
    return workload["reused_tokens"];
  };
  EXPECT_GT(reused(1, ""), 0);
  EXPECT_GT(reused(0, ""), reused(1, ""));
  EXPECT_THAT(reused(0, " --columns time=none").dump(), HasSubstr("the model uses time"));

  const Outcome sweep = run("--history-len 20 --append-history-len 3 --num-candidates 2");
  EXPECT_EQ(sweep.status, 0) << sweep.err;
}

TEST_F(WorkloadTest, TheSloSearchFindsARateOnlyIfTheLimitCanBeMet) {
  const std::string flags = kReturning + "--warmup-requests 100 ";
  const Json met =
      Workload(flags + "--slo-ms 60000 --html " + Quoted(folder_.path() / "page.html"))["slo"];
  for (const char* way : {"cache", "no_cache"}) {
    EXPECT_DOUBLE_EQ(met[way]["requests_per_s"],
                     met[way]["capacity_per_s"].get<double>() * 31 / 32);
    EXPECT_EQ(met[way]["trials"].size(), 5);
  }
  // Every trial starts from the same cache.
  EXPECT_NEAR(met["cache"]["trials"][0]["hit_rate"], met["cache"]["trials"][4]["hit_rate"], 0.1);
  EXPECT_GT(met["cache"]["trials"][0]["hit_rate"], 0.5);
  EXPECT_EQ(met["max_abs_error"], 0);
  EXPECT_THAT(ReadWholeFile(folder_.path() / "page.html"), HasSubstr("Latency against load"));
  EXPECT_THAT(Output(flags + "--slo-ms 0.001"), HasSubstr("no rate that was tried"));
}

TEST_F(WorkloadTest, AHistoryThatSlidesIsReusedOnlyBetweenSlides) {
  const Json workload = Workload(
      "--data population=1,samples=5,prompt_tokens=256,new_events=32,output_tokens=1 "
      "--max-history-len 288 --history-stride 64");
  // Its lengths are 256, 288, 256, 288 and 256.
  EXPECT_EQ(workload["reusable_tokens"], 2 * 256);
  EXPECT_EQ(workload["reused_tokens"], 2 * 256);
  EXPECT_EQ(workload["max_abs_error"], 0);
}

TEST_F(WorkloadTest, AReleaseFallsAtItsTimeAndNoEarlierBlockHits) {
  // One user has 128 events at the start, and comes back every 66 minutes.
  std::string log = "user,item,time\n";
  for (int i = 0; i < 134; ++i) {
    log += "1," + std::to_string(i % 40) + "," +
           std::to_string(1'700'000'123 + 3960 * std::max(i - 127, 0)) + "\n";
  }
  folder_.Write("log.csv", log);
  struct Case {
    std::string hours;
    int releases;
    int hits;
  };
  for (const auto& [hours, releases, hits] :
       {Case{"24", 0, 5}, {"3.3", 2, 3}, {"2.2", 3, 2}, {"1.1", 6, 0}, {"0.001", 6600, 0}}) {
    for (const char* mode : {"", "--rate 1e6", "--simulate --costs tflops=0.01"}) {
      SCOPED_TRACE(hours + " " + mode);
      const Json workload =
          Workload("--trace log.csv --request-events 128 --release-hours " + hours + " " + mode);
      EXPECT_EQ(workload["releases"], releases);
      EXPECT_EQ(workload["reusable_tokens_without_releases"], 5 * 128);
      EXPECT_EQ(workload["reusable_tokens"], hits * 128);
      EXPECT_EQ(workload["reused_tokens"], hits * 128);
    }
  }
}

TEST_F(WorkloadTest, ARatePlacesTheReleasesOfTrafficThatHasNoTimes) {
  // A release comes every 36 requests, so the first and the 37th miss.
  const std::string flags =
      "--data population=1,samples=60,prompt_tokens=128,new_events=0,output_tokens=1 "
      "--release-hours 0.01 ";
  const std::string simulate = "--simulate --costs tflops=0.01 ";
  EXPECT_EQ(Workload(flags + simulate + "--rate 1")["reused_tokens"], 58 * 128);
  EXPECT_EQ(Workload(flags + simulate + "--rate 100 --scale-users 100")["reused_tokens"], 58 * 128);
  EXPECT_THAT(Output(flags + simulate + "--rate 1 --html -"),
              HasSubstr("With new weights every 36 seconds, no cache can reuse more than 96.7% of "
                        "this traffic. Without releases, it could reuse 98.3%."));
  EXPECT_THAT(Output(flags + simulate + "--rate 2"), HasSubstr("before the first release"));

  // Each request meets new weights, in every trial.
  const Json slo =
      Workload(flags + "--rate 0.01 --slo-ms 60000 --max-requests 12 --warmup-requests 2")["slo"];
  for (const Json& trial : slo["cache"]["trials"]) {
    EXPECT_EQ(trial["requests"], 10);
    EXPECT_EQ(trial["hit_rate"], 0);
  }
  EXPECT_EQ(slo["max_abs_error"], 0);
}

uint64_t Announced(const Json& prefetches) {
  uint64_t count = 0;
  for (const char* outcome : {"used", "late", "wasted", "dropped"})
    count += prefetches[outcome].get<uint64_t>();
  return count;
}

// How much a prefetch gets done depends on the machine, but new users have nothing to reuse.
TEST_F(WorkloadTest, WhatPrefetchesComputeIsNotReuse) {
  const std::string flags =
      "--data prompt_tokens=128,output_tokens=1,samples=7 --warmup-requests 1 "
      "--prefetch-lead-ms 100 ";
  uint64_t found = 0;
  for (const char* mode :
       {"--concurrency 3", "--rate 100", "--rate 100 --concurrency 2 --release-hours 0.00001"}) {
    SCOPED_TRACE(mode);
    const Json workload = Workload(flags + mode);
    const Json& prefetches = workload["prefetches"];
    EXPECT_EQ(Announced(prefetches), 6);
    EXPECT_LE(workload["tokens"]["gpu"], prefetches["computed_tokens"]);
    found += workload["tokens"]["gpu"].get<uint64_t>();
    EXPECT_EQ(workload["reused_tokens"], 0);
    EXPECT_EQ(workload["hit_rate"], 0);
    EXPECT_EQ(workload["stats"]["requests"], 7);
    EXPECT_EQ(workload["checked_requests"], 6);
    EXPECT_EQ(workload["max_abs_error"], 0);
    EXPECT_GE(workload["seconds"], 0.1);
  }
  EXPECT_GT(found, 0);
  const std::string page = Output(flags + "--rate 100 --html -");
  for (const char* part : {"The cache reused 0.0%", "not counting the work done ahead",
                           "Work done ahead", "were computed by prefetches", " dropped"}) {
    EXPECT_THAT(page, HasSubstr(part));
  }
  EXPECT_FALSE(Workload(flags + "--prefetch-lead-ms 0").contains("prefetches"));
}

TEST_F(WorkloadTest, PrefetchesLeaveTheReuseThatReleasesAllow) {
  const Json workload = Workload(
      "--data population=1,samples=12,prompt_tokens=128,new_events=0,output_tokens=1 --rate 100 "
      "--release-hours 0.00001 --prefetch-lead-ms 20");
  EXPECT_EQ(workload["releases"], 3);
  EXPECT_EQ(workload["reusable_tokens"], 8 * 128);
  // A release's first request may race its prefetch, and both then compute.
  EXPECT_THAT(workload["reused_tokens"].get<int>(),
              testing::AllOf(testing::Ge(4 * 128), testing::Le(8 * 128)));
  EXPECT_EQ(Announced(workload["prefetches"]), 12);
}

TEST_F(WorkloadTest, TheSloSearchAnnouncesEveryRequestThatHasACache) {
  const Json slo = Workload(
      "--data prompt_tokens=128,output_tokens=1,samples=8 --slo-ms 60000 --prefetch-lead-ms 20 "
      "--rate 1 --release-hours 0.001 --csv r.csv --html page.html")["slo"];
  for (const Json& trial : slo["cache"]["trials"]) {
    EXPECT_EQ(Announced(trial["prefetches"]), 8);
    EXPECT_EQ(trial["hit_rate"], 0);
  }
  EXPECT_FALSE(slo["no_cache"]["trials"][0].contains("prefetches"));
  EXPECT_EQ(slo["max_abs_error"], 0);
  const std::vector<std::string> csv = Lines(ReadWholeFile(folder_.path() / "r.csv"));
  EXPECT_THAT(csv.front(), HasSubstr("prefetches_late"));
  EXPECT_EQ(std::ranges::count(csv.back(), ','), std::ranges::count(csv.front(), ','));
  EXPECT_THAT(ReadWholeFile(folder_.path() / "page.html"), HasSubstr("That is not reuse"));
}

TEST_F(WorkloadTest, TablesFitAHundredColumnsAndThePageOpensWithTheirConclusion) {
  const std::pair<std::string, std::string> kRuns[] = {
      {kReturning + "--simulate --target-hit-rate 0.5 --scale-users 50000000 --costs tflops=1",
       "If the weights never change"},
      {kReturning, "The cache reused"},
      {"--history-len 160 --append-history-len 8 --restore load,auto --timed-iters 1",
       "With 160 events cached"}};
  for (const auto& [flags, start] : kRuns) {
    const std::string table = Output(flags + " --html page.html");
    EXPECT_THAT(table, HasSubstr("\n" + start));
    for (const std::string& line : Lines(table)) {
      if (line.find(" /") != std::string::npos) continue;  // A path may be any length.
      EXPECT_LE(line.size(), 100) << line;
    }
    EXPECT_THAT(ReadWholeFile(folder_.path() / "page.html"), HasSubstr("<body>\n<h1>" + start));
  }
}

TEST_F(WorkloadTest, ReplaysALogAndADryRunOnlyReadsIt) {
  const std::string log = "--trace " + Quoted(kShapes + "spreadsheet.csv") +
                          " --page-size 2 --prefix-cache-min-tokens 0 ";
  const Json dry = Workload(log + "--dry-run");
  EXPECT_EQ(dry["events"], 60);
  EXPECT_EQ(dry["users"], 4);
  EXPECT_FALSE(dry.contains("tokens"));
  EXPECT_THAT(Output(log + "--dry-run"),
              HasSubstr("digest    " + dry["digest"].get<std::string>()));

  const Json real = Workload(log);
  EXPECT_EQ(real["digest"], dry["digest"]);
  EXPECT_EQ(real["stats"]["requests"], dry["requests"]);
  EXPECT_GT(real["tokens"]["gpu"], 0);
  EXPECT_EQ(real["reused_tokens"], real["reusable_tokens"]);
  EXPECT_EQ(Workload(log + "--max-requests 3")["stats"]["requests"], 3);
}

TEST_F(WorkloadTest, ASecondRunOnOneFolderStartsAsColdAsTheFirst) {
  const std::string flags =
      "--data prompt_tokens=128,samples=4 --ssd-cache-gb 0.001 --ssd-cache-dir ssd";
  for (int run = 0; run < 2; ++run) {
    const Json workload = Workload(flags);
    EXPECT_EQ(workload["tokens"]["computed"], 512);
    EXPECT_EQ(workload["stats"]["blocks"]["ssd"], 16);
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path() / "ssd"));
}

TEST_F(WorkloadTest, UsersShareBlocksOnlyIfAskedToOrTheDataHasPrefixes) {
  // Two users have the same 161 events, and then each sends a request.
  std::string log = "user,item\n";
  for (int user = 0; user < 2; ++user) {
    for (int event = 0; event < 161; ++event)
      log += std::to_string(user) + "," + std::to_string(event % 40) + "\n";
  }
  folder_.Write("twins.csv", log);
  const std::string twins = "--trace twins.csv --request-events 160 ";
  const std::string prefixed =
      "--data prefix_tokens=160,prompt_tokens=8,output_tokens=1,samples=2 ";
  const std::pair<std::string, bool> kCases[] = {{twins, false},
                                                 {twins + "--share-prefixes true", true},
                                                 {prefixed, true},
                                                 {prefixed + "--share-prefixes false", false}};
  for (const auto& [flags, shared] : kCases) {
    for (const char* mode : {"", "--simulate --costs tflops=1 --cpu-cache-gb 0.01 "}) {
      SCOPED_TRACE(mode + flags);
      const Json report = Json::parse(Output("--json - " + (mode + flags)));
      EXPECT_EQ(report["options"]["share_prefixes"], shared);
      EXPECT_EQ(report["workload"]["reusable_tokens"], shared ? 160 : 0);
      EXPECT_EQ(report["workload"]["reused_tokens"], shared ? 160 : 0);
    }
  }
}

TEST_F(WorkloadTest, ConcurrentVisitsOfOneUserAreRightAndLeakNoPage) {
  const Json workload = Workload(kReturning +
                                 "--concurrency 4 --check-requests 150 --gpu-cache-gb 0.001 "
                                 "--cpu-cache-gb 0.0015 --ssd-cache-gb 0.002");
  EXPECT_EQ(workload["stats"]["requests"], 150);
  EXPECT_EQ(workload["checked_requests"], 150);
  EXPECT_EQ(workload["max_abs_error"], 0);
  EXPECT_EQ(workload["stats"]["leased_blocks"], 0);
}

// All arrive at once, so the last one waits for nearly the whole run.
TEST_F(WorkloadTest, OpenLoopLatencyCountsTheQueue) {
  const std::string data = "--data prompt_tokens=256,samples=40 ";
  const Json burst = Workload(data + "--rate 1e9");
  EXPECT_GT(burst["queued_ms"], burst["mean_ms"].get<double>() / 2);
  EXPECT_EQ(Workload(data)["queued_ms"], 0);
  EXPECT_GE(Workload(data + "--rate 200")["seconds"], 39.0 / 200);
}

TEST_F(WorkloadTest, ASignalStopsAReplayAndRemovesItsFolder) {
  Process process(
      folder_,
      Command("--data prompt_tokens=256 --rate 0.01 --ssd-cache-gb 0.001 --ssd-cache-dir ."));
  process.AwaitLog("options: ");
  EXPECT_FALSE(std::filesystem::is_empty(folder_.path()));
  EXPECT_EQ(process.Kill(SIGINT).status, -SIGINT);
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
}

TEST_F(WorkloadTest, EveryKindOfRunMakesAWholePageThatLoadsNothing) {
  folder_.Write("<b>&.csv", ReadWholeFile(kShapes + "movielens.csv"));
  for (const std::string flags : {"--trace '<b>&.csv'", "--trace '<b>&.csv' --simulate",
                                  "--history-len 0,160 --only-onboard --num-candidates 1 "
                                  "--timed-iters 1 --cache-namespace '<b>&'"}) {
    SCOPED_TRACE(flags);
    const std::string page = Output("--html - " + flags);
    for (const char* part :
         {"Latency against history length", "Where the time went", "Tokens by tier",
          "Hit rate against capacity", "usable cores", "--html - --", "&lt;b&gt;&amp;"}) {
      EXPECT_THAT(page, HasSubstr(part));
    }
    for (const char* part : {"<b>", "<script", "<link", "src=", "http", "nan", "=\"inf"}) {
      EXPECT_THAT(page, Not(HasSubstr(part)));
    }
    if (flags.starts_with("--history")) {
      EXPECT_THAT(page, HasSubstr("ssd_hit does not pay at history 0"));
    }
  }
}

TEST_F(WorkloadTest, PageKeepsAPasswordOutOfItsCommand) {
  EXPECT_THAT(Output(kReturning + "--dry-run --html - --remote-url redis://:hunter2@localhost:1"),
              Not(HasSubstr("hunter2")));
}

TEST_F(WorkloadTest, BadInputIsOneLine) {
  folder_.Write("bad.csv", "Title\nuser,item\n1,2\n1,300\n");
  const std::string data = "--data prompt_tokens=200,samples=4 ";
  const std::pair<std::string, std::string> kCases[] = {
      {"--simulate", "--simulate needs a workload"},
      {data + "--trace bad.csv", "keep one"},
      {"--data samples=0", R"(--data: samples is "0")"},
      {"--data prompt_tokens=5000", "max_seq_len is 4096"},
      {"--trace bad.csv", R"(bad.csv: line 4: the item is "300")"},
      {"--trace bad.csv --columns item=itme", "did you mean item?"},
      {"--trace bad.csv --columns colour=2", "--columns: cannot use"},
      {"--trace nowhere.csv", "cannot read nowhere.csv"},
      {data + "--cpu-cache-gb 1,2", "add --simulate"},
      {data + "--restore load,auto", "give one"},
      {data + "--warmup-requests 4", "has 4 requests"},
      {data + "--concurrency 0", "--concurrency"},
      {data + "--cpu-cache-gb 1000000", "cpu_cache_gb"},
      {data + "--simulate --gpu-cache-gb 0", "gpu_cache_gb"},
      {data + "--simulate --costs tflop=1", "did you mean tflops?"},
      {data + "--target-hit-rate 0.5", "add --simulate"},
      {data + "--simulate --target-hit-rate 80", "as 0.8 or 80%"},
      {data + "--simulate --scale-users 0", "--scale-users"},
      {"--release-hours 24", "--release-hours needs a workload"},
      {data + "--release-hours 24", "has no times; add --rate"},
      {data + "--release-hours -1", R"(--release-hours: the value is "-1")"},
      {data + "--release-hours 1e-300", "or 0 for never"},
      {"--prefetch-lead-ms 5", "--prefetch-lead-ms needs a workload"},
      {data + "--prefetch-lead-ms soon", R"(--prefetch-lead-ms: the value is "soon")"},
      {data + "--calls-per-visit 0", R"(--calls-per-visit: the value is "0")"},
      {data + "--replicas 2", "add --simulate"},
      {data + "--simulate --replicas 2 --remote-cache-gb 1", "would share the store"},
      {data + "--html no/r.html", "--html: cannot write"}};
  for (const auto& [flags, message] : kCases) EXPECT_TRUE(Refused(Run(flags), message)) << flags;
}

TEST_F(WorkloadTest, MovieLensLogFitsItsModel) {
  const std::string extra = RECKV_EXTRA_DATA_DIR;
  const std::string log = extra + "/data/ml-latest-small/ratings.csv";
  if (!std::filesystem::exists(log)) GTEST_SKIP() << "RECKV_EXTRA_DATA_DIR has no MovieLens log";
  const std::string flags =
      "--trace " + Quoted(log) + " --model-dir " + Quoted(extra + "/models/movielens");
  const Json dry = Workload(flags + " --dry-run");
  EXPECT_EQ(dry["events"], 100836);
  EXPECT_EQ(dry["users"], 610);
  const Json real = Workload(flags + " --max-requests 300");
  EXPECT_GT(real["reused_tokens"], 0);
  EXPECT_EQ(real["reused_tokens"], real["reusable_tokens"]);
  EXPECT_EQ(real["max_abs_error"], 0);
}

}  // namespace
}  // namespace reckv
