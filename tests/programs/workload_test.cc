// flexkv_bench with --data, --trace, --simulate and --html.
#include <gmock/gmock.h>

#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "tests/programs/process.h"

namespace reckv {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;
using testing::Not;

// With the test model a block is 16 KiB of K and V.
const std::string kReturning =
    " --data population=24,zipf=0.7,samples=150,prefix_tokens=64,prefix_count=2,output_tokens=1,"
    "prompt_tokens=120,prompt_tokens_min=20,prompt_tokens_max=220,new_events=9 ";
const std::string kShapes = RECKV_TEST_DATA_DIR "/log-shapes/";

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

// From the command line down. dry_cache_test.cc has the cases that depend on a clock.
TEST_F(WorkloadTest, SimulationCountsTheTokensOfARealRun) {
  for (const std::string tiers :
       {"--gpu-cache-gb 0.0006 --cpu-cache-gb 0",
        "--gpu-cache-gb 0.0006 --cpu-cache-gb 0.0015 --warmup-requests 40",
        "--gpu-cache-gb 0.0006 --cpu-cache-gb 0.0015 --eviction weighted",
        "--gpu-cache-gb 0.0002 --cpu-cache-gb 0.001 --max-history-len 240",
        "--gpu-cache-gb 0.0006 --cpu-cache-gb 0.0015 --ssd-cache-gb 0.02",
        "--gpu-cache-gb 0.0006 --cpu-cache-gb 0 --ssd-cache-gb 0.02 --offload-codec int8"}) {
    SCOPED_TRACE(tiers);
    const Json real = Workload(kReturning + tiers);
    const Json simulated = Workload(kReturning + tiers + " --simulate");
    EXPECT_EQ(simulated["tokens"], real["tokens"]);
    EXPECT_EQ(simulated["simulation"]["points"][0]["ssd_bytes_written"],
              real["stats"]["ssd_bytes_written"]);
    EXPECT_GT(real["stats"]["evicted_blocks"]["gpu"], 0);
  }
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

TEST_F(WorkloadTest, SimulationCountsTheTokensOfARealRunThroughReleases) {
  WriteVisits(/*users=*/16, /*visits=*/150, /*seconds_apart=*/100);
  const std::string flags =
      "--trace log.csv --session-gap-s 1 --num-candidates 1 --release-hours 0.9 ";
  for (const std::string tiers : {"--gpu-cache-gb 0.001 --cpu-cache-gb 0.0015 --warmup-requests 40",
                                  "--gpu-cache-gb 0.001 --cpu-cache-gb 0 --eviction weighted",
                                  "--gpu-cache-gb 0.001 --cpu-cache-gb 0 --ssd-cache-gb 0.02"}) {
    SCOPED_TRACE(tiers);
    const Json real = Workload(flags + tiers);
    const Json simulated = Workload(flags + tiers + " --simulate --costs tflops=1");
    EXPECT_EQ(real["releases"], 4);
    EXPECT_EQ(real["max_abs_error"], 0);
    EXPECT_EQ(simulated["tokens"], real["tokens"]);
    EXPECT_GT(real["stats"]["evicted_blocks"]["gpu"], 0);
    if (real["stats"]["blocks"]["ssd"] == 0) continue;
    EXPECT_EQ(simulated["simulation"]["points"][0]["ssd_bytes_written"],
              real["stats"]["ssd_bytes_written"]);
    // The working set is of one release, and the others' blocks are still there.
    EXPECT_GT(real["stats"]["blocks"]["ssd"], 2 * real["working_set_gb"].get<double>() * (1 << 16));
  }
}

TEST_F(WorkloadTest, SimulationHitsAsARealRunDoesWithCallsPrefetchesAndReleases) {
  WriteVisits(/*users=*/8, /*visits=*/60, /*seconds_apart=*/4);
  const std::string flags =
      "--trace log.csv --session-gap-s 1 --num-candidates 1 --release-hours 0.03 "
      "--gpu-cache-gb 0.0006 --cpu-cache-gb 0.001 ";
  const std::string calls = flags + "--calls-per-visit 3 ";
  const std::string simulate = "--simulate --costs tflops=0.01,fixed_ms=0.1 ";
  const Json real = Workload(calls);
  const Json simulated = Workload(calls + simulate);
  EXPECT_EQ(real["stats"]["requests"], 180);
  EXPECT_EQ(simulated["tokens"], real["tokens"]);
  // Other users' calls come between those of a visit, and evict some of its blocks.
  EXPECT_LT(real["reused_tokens"], real["reusable_tokens"]);
  EXPECT_GT(real["hit_rate"], Workload(flags + simulate)["hit_rate"].get<double>() + 0.1);
  EXPECT_EQ(Workload(calls + "--dry-run --max-requests 100")["requests"], 100);

  const Json ahead = Workload(calls + simulate + "--prefetch-lead-ms 1000");
  EXPECT_EQ(ahead["hit_rate"], simulated["hit_rate"]);
  const Json& with = ahead["simulation"]["points"][0];
  const Json& without = simulated["simulation"]["points"][0];
  EXPECT_GT(with["computed_ahead_tokens"], 0);
  EXPECT_LT(with["projected"]["mean_ms"], without["projected"]["mean_ms"]);
  EXPECT_GT(with["projected_work_ms"], without["projected_work_ms"]);
  const Json rushed = Workload(calls + simulate + "--prefetch-lead-ms 0.2");
  EXPECT_LT(rushed["simulation"]["points"][0]["computed_ahead_tokens"],
            with["computed_ahead_tokens"]);
}

TEST_F(WorkloadTest, SimulatedPrefetchesComputeWhatRealOnesDoOnAnIdleDevice) {
  WriteVisits(/*users=*/3, /*visits=*/16, /*seconds_apart=*/4);
  const std::string flags =
      "--trace log.csv --session-gap-s 1 --num-candidates 1 --release-hours 0.01 "
      "--prefix-cache-min-tokens 0 --gpu-cache-gb 0.0006 --cpu-cache-gb 0.001 --prefetch-lead-ms ";
  // Only a run in which every prefetch ends in time is free of races.
  Json real;
  for (int lead_ms = 20; lead_ms < 2000; lead_ms *= 4) {
    real = Workload(flags + std::to_string(lead_ms));
    if (real["prefetches"]["used"] == 16) break;
  }
  ASSERT_EQ(real["prefetches"]["used"], 16);
  const Json simulated = Workload(flags + "1000 --simulate --costs tflops=1");
  EXPECT_GT(real["reused_tokens"], 0);
  EXPECT_EQ(simulated["reused_tokens"], real["reused_tokens"]);
  EXPECT_EQ(simulated["simulation"]["points"][0]["computed_ahead_tokens"],
            real["prefetches"]["computed_tokens"]);
}

TEST_F(WorkloadTest, ReplicasHitAsOneCacheOfTheirTotalSizeDoes) {
  const auto hit_rate = [&](const std::string& flags) -> double {
    return Workload(
        "--data population=200,zipf=0.3,samples=1000,prompt_tokens=32,new_events=0 --simulate "
        "--costs tflops=1 --prefix-cache-min-tokens 0 --cpu-cache-gb 0 " +
        flags)["hit_rate"];
  };
  const double fleet = hit_rate("--gpu-cache-gb 0.0004 --replicas 3");
  EXPECT_NEAR(fleet, hit_rate("--gpu-cache-gb 0.0012"), 0.02);
  EXPECT_GT(fleet, 2 * hit_rate("--gpu-cache-gb 0.0004"));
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

TEST_F(WorkloadTest, SweepGivesAPointForEachCombinationAndLabelsItsProjection) {
  const std::string flags = kReturning +
                            "--simulate --gpu-cache-gb 0.0006 --cpu-cache-gb 0 --ssd-cache-gb "
                            "0.001,1000 --eviction lru,weighted --rate 10 ";
  const Json workload = Workload(flags + "--csv r.csv");
  const Json& points = workload["simulation"]["points"];
  ASSERT_EQ(points.size(), 4);
  EXPECT_EQ(Lines(ReadWholeFile(folder_.path() / "r.csv")).size(), 5);
  EXPECT_LT(points[0]["hit_rate"], points[1]["hit_rate"]);
  EXPECT_EQ(points[1]["reused_tokens"], workload["reusable_tokens"]);
  EXPECT_EQ(points[3]["eviction"], "weighted");
  // 150 requests take 15 s.
  EXPECT_DOUBLE_EQ(points[1]["ssd_write_gb_per_day"],
                   points[1]["ssd_bytes_written"].get<double>() / (1 << 30) * 86400 / 15);
  EXPECT_FALSE(workload.contains("p50_ms"));
  EXPECT_THAT(Output(flags), HasSubstr("A projection, not a measurement"));

  const Json budget = Workload(flags + "--ssd-write-gb-per-day 0.001")["simulation"]["points"][1];
  EXPECT_LE(budget["ssd_bytes_written"], 0.001 * (1 << 30));
  EXPECT_GT(budget["ssd_bytes_written"], 0);
}

TEST_F(WorkloadTest, SimulatedPlannerRecomputesWhatASlowDiskWouldDelay) {
  const std::string flags = kReturning +
                            "--simulate --gpu-cache-gb 0.0006 --cpu-cache-gb 0 --ssd-cache-gb 1 "
                            "--costs tflops=0.01,ssd_gb_per_s=0.001 --restore ";
  const Json load = Workload(flags + "load")["simulation"];
  const Json automatic = Workload(flags + "auto")["simulation"];
  EXPECT_GT(load["points"][0]["projected"]["mean_ms"], load["projected_no_cache_mean_ms"]);
  EXPECT_LT(automatic["points"][0]["projected"]["mean_ms"], load["projected_no_cache_mean_ms"]);
  EXPECT_EQ(Workload(kReturning + "--simulate --costs measure")["simulation"]["costs"]["origin"],
            "measured");
}

TEST_F(WorkloadTest, EachPlanIsTheLeastThatReachesTheTarget) {
  const std::string flags = kReturning + "--simulate --costs tflops=0.01,fixed_ms=0 ";
  const Json workload = Workload(flags + "--target-hit-rate 60%");
  const Json& simulation = workload["simulation"];
  EXPECT_EQ(workload["hit_rate"], simulation["recommendation"]["hit_rate"]);
  ASSERT_EQ(simulation["plans"].size(), 3);  // A CPU gets none for the gpu tier.
  for (const Json& plan : simulation["plans"]) {
    SCOPED_TRACE(plan.dump());
    const auto hit_rate_at = [&](double share) -> double {
      std::string sizes = "--offload-codec " + plan["offload_codec"].get<std::string>();
      for (const std::string tier : {"gpu", "cpu", "ssd", "remote"}) {
        const double size =
            plan[tier + "_cache_gb"].get<double>() * (plan["tier"] == tier ? share : 1);
        sizes += " --" + tier + "-cache-gb " + Json(size).dump();
      }
      return Workload(flags + sizes)["hit_rate"];
    };
    EXPECT_EQ(hit_rate_at(1), plan["hit_rate"]);
    EXPECT_GE(plan["hit_rate"], 0.6);
    EXPECT_LT(hit_rate_at(0.9), 0.6);
  }
  const Json beyond = Workload(flags + "--target-hit-rate 1");
  EXPECT_EQ(beyond["simulation"]["recommendation"]["reaches_target"], false);
  EXPECT_GT(beyond["hit_rate"], 0.6);
  EXPECT_THAT(Output(flags + "--target-hit-rate 1"), HasSubstr("out of reach"));
}

TEST_F(WorkloadTest, ASampleThatIsScaledHitsAsTheWholeDoes) {
  const auto run = [&](int users, const std::string& flags) {
    return Workload(
        "--simulate --costs tflops=1 --rate 50 --gpu-cache-gb 0.001 --cpu-cache-gb 0.01 "
        "--ssd-cache-gb 0.1 "
        "--data zipf=0,prompt_tokens=160,new_events=0,population=" +
        std::to_string(users) + ",samples=" + std::to_string(users * 10) +
        flags)["simulation"]["points"][0];
  };
  const Json whole = run(3000, "");
  const Json scaled = run(150, " --scale-users 3000");
  EXPECT_NEAR(scaled["hit_rate"], whole["hit_rate"], 0.03);
  EXPECT_NEAR(
      scaled["ssd_write_gb_per_day"].get<double>() / whole["ssd_write_gb_per_day"].get<double>(), 1,
      0.06);
  EXPECT_GT(run(150, "")["hit_rate"], whole["hit_rate"].get<double>() + 0.3);
}

TEST_F(WorkloadTest, AdviceFollowsTheCosts) {
  const auto flags = [&](const std::string& users, const std::string& costs) {
    return kReturning + "--simulate --rate 5000 --scale-users " + users + " --costs " + costs;
  };
  const std::string slow_device = "tflops=0.01,fixed_ms=0,";
  const Json many = Workload(flags("1e8", slow_device + "ssd_gb_per_s=100"))["simulation"];
  const Json& advice = many["advice"][0];
  EXPECT_EQ(many["recommendation"]["tier"], "ssd");
  EXPECT_EQ(advice["machines_without_cache"],
            std::ceil(5 * many["projected_no_cache_mean_ms"].get<double>()));
  EXPECT_EQ(advice["machines"], std::ceil(5 * advice["point"]["projected_work_ms"].get<double>()));
  EXPECT_LT(advice["machines"], advice["machines_without_cache"]);
  EXPECT_GE(advice["each"]["flash_gb"].get<double>() * advice["machines"].get<double>(),
            advice["point"]["ssd_cache_gb"]);

  // A budget of writes is the fleet's too, so each replica gets its share.
  const std::string budget = Text(flags("1e8", slow_device + "ssd_gb_per_s=100") +
                                  " --release-hours 0 --ssd-write-gb-per-day 1000000");
  EXPECT_THAT(budget, testing::ContainsRegex("replica with --ssd-write-gb-per-day [0-9]{1,6} "));

  const std::string few = Text(flags("1000", slow_device + "ssd_gb_per_s=100"));
  EXPECT_THAT(few, HasSubstr("of memory for the cache; buy no SSD."));
  EXPECT_THAT(few, Not(HasSubstr("gpu")));
  // The disk is too slow, the users fit in no machine, and the history is a small part of the work.
  for (const std::string& hopeless : {flags("1e9", slow_device + "ssd_gb_per_s=0.0001"),
                                      flags("1e11", slow_device + "ssd_gb_per_s=100"),
                                      flags("1000", "tflops=0.01,fixed_ms=100")}) {
    EXPECT_THAT(Text(hopeless), HasSubstr("a cache will not pay: 5,000 requests a second take"));
  }
  EXPECT_EQ(
      Workload(flags(
          "1000",
          "tflops=0.01 --offload-codec int4"))["simulation"]["recommendation"]["offload_codec"],
      "int4");
}

TEST_F(WorkloadTest, AdviceCountsWholeMachines) {
  const std::string flags = kReturning + "--simulate --release-hours 0 --costs tflops=0.01,";
  const auto advise = [&](const std::string& more) {
    return Workload(flags + more)["simulation"]["advice"][0];
  };
  // A cache saves a fifth of this work, which on one machine is too little to buy anything for.
  EXPECT_EQ(advise("fixed_ms=5 --rate 20000")["pays"], true);
  EXPECT_EQ(advise("fixed_ms=5 --rate 1")["pays"], false);
  EXPECT_EQ(advise("fixed_ms=0 --rate 1")["pays"], true);

  // The hits are those of four replicas' tiers, so fewer machines would not have them.
  const Json four = advise("fixed_ms=0 --rate 1 --replicas 4");
  EXPECT_EQ(four["machines"], 4);
  EXPECT_EQ(four["machines_without_cache"], 4);

  // A size is rounded for typing, and that must not spill into one more machine.
  const Json full = Workload(flags + "fixed_ms=0 --rate 5000 --scale-users 1e11")["simulation"];
  EXPECT_LE(full["plans"][0]["cpu_cache_gb"],
            128 * full["advice"][0]["machines_without_cache"].get<double>());
}

TEST_F(WorkloadTest, TheAnswerSaysWhatItsCountsLeaveOut) {
  const std::string flags = kReturning + "--simulate --costs tflops=1e6,fixed_ms=10 ";
  const std::string given = Text(flags + "--rate 1000 --cpu-cache-gb 1");
  EXPECT_THAT(given, HasSubstr(" without, before headroom."));
  EXPECT_THAT(given, testing::ContainsRegex("70% +busy +takes +15 +machines"));
  EXPECT_THAT(Text(flags + "--rate 0.001"), HasSubstr("86.4 requests a day take 1 machine"));
  EXPECT_THAT(Output(flags + "--csv -"), HasSubstr("release_hours"));
  EXPECT_THAT(Run(flags + "--scale-users 1000").err, HasSubstr("only 24 of the workload's users"));
}

TEST_F(WorkloadTest, AdviceNamesItsReleasesAndCoversEachCadenceIfNoneIsGiven) {
  // Users return after about four days, for 50 days.
  WriteVisits(/*users=*/16, /*visits=*/200, /*seconds_apart=*/6 * 3600);
  const std::string flags =
      "--trace log.csv --num-candidates 1 --simulate --costs tflops=0.01,fixed_ms=0 --rate 5000 ";
  const Json simulation = Workload(flags + "--html page.html")["simulation"];
  EXPECT_EQ(simulation["seconds"], 199 * 6 * 3600);
  const Json& advice = simulation["advice"];
  ASSERT_EQ(advice.size(), 4);
  EXPECT_LT(advice[0]["machines"], advice[1]["machines"]);
  EXPECT_EQ(advice[3]["pays"], false);
  EXPECT_EQ(advice[3]["machines"], advice[3]["machines_without_cache"]);
  const std::string page = ReadWholeFile(folder_.path() / "page.html");
  EXPECT_THAT(page, HasSubstr("<h1>If the weights never change, 5,000 requests a second take"));
  EXPECT_THAT(page, HasSubstr("Hit rate against capacity, if the weights never change"));
  EXPECT_THAT(Text(flags), HasSubstr("If your weights change, give --release-hours first."));
  EXPECT_THAT(page, testing::ContainsRegex("With daily releases[^<]*</h1>\n<svg"));

  EXPECT_EQ(Workload(flags + "--release-hours 168")["simulation"]["advice"],
            Json::array({advice[1]}));
  EXPECT_THAT(Text(flags + "--release-hours 168"),
              HasSubstr("With new weights every 7 days, 5,000"));
  // Six days of it show nothing of weekly releases.
  EXPECT_THAT(Text(flags + "--max-requests 24"),
              testing::ContainsRegex("weekly[ -]*traffic too short"));
}

TEST_F(WorkloadTest, TheDefaultSweepMeasuresItsCostsAndHasSaneTiers) {
  const Json simulation = Workload(kReturning + "--simulate")["simulation"];
  EXPECT_EQ(simulation["costs"]["origin"], "measured");
  for (const Json& point : simulation["points"])
    EXPECT_GE(point["cpu_cache_gb"], point["gpu_cache_gb"]);
}

TEST_F(WorkloadTest, CandidatesCanBeSetForALog) {
  const auto mean_ms = [&](const std::string& flags) -> double {
    return Workload("--simulate --costs tflops=0.01,fixed_ms=0 --trace " +
                    Quoted(kShapes + "movielens.csv") +
                    flags)["simulation"]["projected_no_cache_mean_ms"];
  };
  EXPECT_GT(mean_ms(" --num-candidates 500"), 10 * mean_ms(""));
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
