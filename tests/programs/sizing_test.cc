// flexkv_bench --simulate: its hits beside those of real runs, and its advice.
#include <gmock/gmock.h>

#include "tests/programs/workload_fixture.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using testing::Not;

using SizingTest = WorkloadTest;

// From the command line down. dry_cache_test.cc has the cases that depend on a clock.
TEST_F(SizingTest, SimulationCountsTheTokensOfARealRun) {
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

TEST_F(SizingTest, SimulationCountsTheTokensOfARealRunThroughReleases) {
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

TEST_F(SizingTest, SimulationHitsAsARealRunDoesWithCallsPrefetchesAndReleases) {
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

TEST_F(SizingTest, SimulatedPrefetchesComputeWhatRealOnesDoOnAnIdleDevice) {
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

TEST_F(SizingTest, ReplicasHitAsOneCacheOfTheirTotalSizeDoes) {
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

TEST_F(SizingTest, SweepGivesAPointForEachCombinationAndLabelsItsProjection) {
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

TEST_F(SizingTest, SimulatedPlannerRecomputesWhatASlowDiskWouldDelay) {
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

TEST_F(SizingTest, EachPlanIsTheLeastThatReachesTheTarget) {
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

TEST_F(SizingTest, ASampleThatIsScaledHitsAsTheWholeDoes) {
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

TEST_F(SizingTest, AdviceFollowsTheCosts) {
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

TEST_F(SizingTest, AdviceCountsWholeMachines) {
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

TEST_F(SizingTest, TheAnswerSaysWhatItsCountsLeaveOut) {
  const std::string flags = kReturning + "--simulate --costs tflops=1e6,fixed_ms=10 ";
  const std::string given = Text(flags + "--rate 1000 --cpu-cache-gb 1");
  EXPECT_THAT(given, HasSubstr(" without, before headroom."));
  EXPECT_THAT(given, testing::ContainsRegex("70% +busy +takes +15 +machines"));
  EXPECT_THAT(Text(flags + "--rate 0.001"), HasSubstr("86.4 requests a day take 1 machine"));
  EXPECT_THAT(Output(flags + "--csv -"), HasSubstr("release_hours"));
  EXPECT_THAT(Run(flags + "--scale-users 1000").err, HasSubstr("only 24 of the workload's users"));
}

TEST_F(SizingTest, AdviceNamesItsReleasesAndCoversEachCadenceIfNoneIsGiven) {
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

TEST_F(SizingTest, TheDefaultSweepMeasuresItsCostsAndHasSaneTiers) {
  const Json simulation = Workload(kReturning + "--simulate")["simulation"];
  EXPECT_EQ(simulation["costs"]["origin"], "measured");
  for (const Json& point : simulation["points"])
    EXPECT_GE(point["cpu_cache_gb"], point["gpu_cache_gb"]);
}

TEST_F(SizingTest, CandidatesCanBeSetForALog) {
  const auto mean_ms = [&](const std::string& flags) -> double {
    return Workload("--simulate --costs tflops=0.01,fixed_ms=0 --trace " +
                    Quoted(kShapes + "movielens.csv") +
                    flags)["simulation"]["projected_no_cache_mean_ms"];
  };
  EXPECT_GT(mean_ms(" --num-candidates 500"), 10 * mean_ms(""));
}

}  // namespace
}  // namespace reckv
