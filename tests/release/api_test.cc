// The installed headers, used as a program outside this project would use them.
#include <fstream>
#include <map>
#include <optional>
#include <variant>

#include "reckv/hstu.h"
#include "reckv/kv_cache.h"
#include "reckv/log.h"
#include "reckv/options.h"
#include "reckv/ssd_folder.h"
#include "reckv/stats.h"
#include "reckv/status.h"
#include "tests/release/caller.h"

namespace release {
namespace {

using reckv::KvCache;
using reckv::Source;
using reckv::StatusCode;
using reckv::Tier;
using reckv::TokenCounts;
using testing::ElementsAre;
using testing::HasSubstr;
using Described = std::map<std::string, std::variant<bool, int64_t, double, std::string>>;

class PublicApi : public ReleaseTest {};

Described Describe(const reckv::Options& options) {
  Described described;
  for (const reckv::OptionInfo& info : reckv::DescribeOptions(options)) {
    EXPECT_FALSE(info.help.empty()) << info.name;
    described[std::string(info.name)] = info.value;
  }
  return described;
}

static_assert(reckv::ElementBytes(reckv::DType::kBf16) == 2);

TEST_F(PublicApi, StatusAndResult) {
  const reckv::Status error(StatusCode::kUnavailable, "gone");
  EXPECT_EQ(error.At("disk").message(), "disk: gone");
  EXPECT_TRUE(reckv::Status().At("disk").ok());
  EXPECT_EQ(reckv::Result<int>(error).status().code(), StatusCode::kUnavailable);
  const reckv::Result<std::string> text = std::string("abc");
  EXPECT_TRUE(text.ok());
  EXPECT_EQ(*text, "abc");
  EXPECT_EQ(text->size(), 3);
}

TEST_F(PublicApi, OptionsByNameAndByText) {
  // clang-format off
  const reckv::Options by_name = {
      .device = "cpu", .threads = 3, .cuda_graphs = false, .gpu_cache_gb = 0.25,
      .cpu_cache_gb = 0.5, .ssd_cache_gb = 0.75, .ssd_cache_dir = "dir", .page_size = 16,
      .prefix_cache_min_tokens = 64, .model_version = "v2", .cache_namespace = "ns",
      .offload_codec = reckv::OffloadCodec::kInt8, .max_history_len = 512, .history_stride = 128,
      .io_engine = reckv::IoEngineKind::kThreads, .load_timeout_ms = 900,
      .restore = reckv::Restore::kLoad, .eviction = reckv::Eviction::kWeighted,
      .ssd_read_mb_per_s = 150, .ssd_write_gb_per_day = 20,
      .ssd_admission = reckv::SsdAdmission::kAll, .remote_url = "redis://127.0.0.1:1",
      .remote_ttl_s = 60};
  const std::vector<reckv::Setting> settings = {
      {"device", "cpu"}, {"threads", "3"}, {"cuda_graphs", "false"}, {"gpu_cache_gb", "0.25"},
      {"cpu_cache_gb", "0.5"}, {"ssd_cache_gb", "0.75"}, {"ssd_cache_dir", "dir"},
      {"page_size", "16"}, {"prefix_cache_min_tokens", "64"}, {"model_version", "v2"},
      {"cache_namespace", "ns"}, {"offload_codec", "int8"}, {"max_history_len", "512"},
      {"history_stride", "128"}, {"io_engine", "threads"}, {"load_timeout_ms", "900"},
      {"restore", "load"}, {"eviction", "weighted"}, {"ssd_read_mb_per_s", "150"},
      {"ssd_write_gb_per_day", "20"}, {"ssd_admission", "all"},
      {"remote_url", "redis://127.0.0.1:1"}, {"remote_ttl_s", "60"}};
  // clang-format on
  reckv::Options by_text;
  for (const reckv::Setting& setting : settings) Require(by_text.Set(setting.name, setting.text));

  EXPECT_EQ(Describe(by_text), Describe(by_name));
  EXPECT_EQ(std::get<int64_t>(Describe(by_name)["page_size"]), 16);
  EXPECT_EQ(std::get<std::string>(Describe(by_name)["eviction"]), "weighted");
  EXPECT_EQ(by_text.Set("no_such_option", "1").code(), StatusCode::kInvalidArgument);
  EXPECT_THAT(reckv::Options{.gpu_cache_gb = -1}.Validate().message(), HasSubstr("gpu_cache_gb"));
}

TEST_F(PublicApi, ConfigFileAndLogSink) {
  std::ofstream(folder / "config.yaml") << "cpu_cache_gb: 2\nindex_accel: true\n";
  std::string log;
  const reckv::LogSink sink = [&](reckv::LogLevel, std::string_view line) { log += line; };
  reckv::SetLogSink(sink);
  const auto settings = reckv::ReadConfigFile(folder / "config.yaml");
  reckv::SetLogSink({});
  for (const reckv::Setting& setting : Require(settings)) {
    Require(options.Set(setting.name, setting.text));
  }
  EXPECT_EQ(options.cpu_cache_gb, 2);
  EXPECT_THAT(log, HasSubstr("index_accel"));
}

TEST_F(PublicApi, TokenCountsAddUp) {
  TokenCounts tokens = {.gpu = 1, .cpu = 2, .ssd = 3, .remote = 4, .computed = 5};
  tokens += {.gpu = 10, .cpu = 20, .ssd = 30, .remote = 40, .computed = 50};
  EXPECT_EQ(tokens, (TokenCounts{.gpu = 11, .cpu = 22, .ssd = 33, .remote = 44, .computed = 55}));
}

TEST_F(PublicApi, PlanAndPool) {
  KvCache cache = Require(KvCache::Open(options, kLayout));
  Serve(cache, 1, 128);
  const std::vector<uint64_t> known = TokensOf(1, 140);
  const std::vector<uint64_t> fresh = TokensOf(2, 32);
  const std::vector<reckv::History> batch = {{.user = 1, .tokens = known},
                                             {.user = 2, .tokens = fresh}};
  reckv::Step step = Require(cache.Begin(batch, {.cost = reckv::ComputeCost{.other_seconds = 1},
                                                 .prefix_only = true,
                                                 .max_wait = std::chrono::seconds(20),
                                                 .stream = reckv::Stream{nullptr}}));
  const reckv::Plan& plan = step.plan();
  EXPECT_EQ(plan.kv_indices.size(), 6);
  EXPECT_THAT(plan.kv_indptr, ElementsAre(0, 5, 6));
  EXPECT_THAT(plan.kv_last_page_len, ElementsAre(12, 32));
  EXPECT_THAT(plan.sources, ElementsAre(Source::kGpu, Source::kGpu, Source::kGpu, Source::kGpu,
                                        Source::kCompute, Source::kCompute));
  EXPECT_THAT(plan.compute[0], ElementsAre(reckv::TokenRange{128, 140}));
  EXPECT_THAT(plan.tokens,
              ElementsAre(TokenCounts{.gpu = 128, .computed = 12}, TokenCounts{.computed = 32}));
  EXPECT_FALSE(plan.loading);

  const reckv::PagePool pool = step.pool();
  EXPECT_EQ(pool.page_size, 32);
  EXPECT_EQ(pool.cuda_device, -1);
  EXPECT_GE(pool.layer_stride_bytes, sizeof(float) * pool.pages * 2 * 32 * kHeadDim);
  for (int layer = 0; layer < kLayers; ++layer) {
    EXPECT_EQ(Require(step.WaitLayer(layer, nullptr)).pages,
              pool.data + layer * pool.layer_stride_bytes);
  }
  EXPECT_TRUE(step.Commit(nullptr).ok());
}

TEST_F(PublicApi, EveryTierServesAndTheStatisticsSaySo) {
  KvCache cache = Require(KvCache::Open(options, kLayout));
  const auto expect_served = [&](const TokenCounts& tokens) {
    const Served served = Serve(cache, 1, 130);
    EXPECT_EQ(served.tokens, tokens);
    EXPECT_EQ(served.worst_error, 0);
    Require(cache.Flush());
  };
  expect_served({.computed = 130});
  expect_served({.gpu = 128, .computed = 2});
  Require(cache.Evict(Tier::kGpu));
  expect_served({.cpu = 128, .computed = 2});
  for (const Tier tier : {Tier::kGpu, Tier::kCpu}) Require(cache.Evict(tier, 1));
  expect_served({.ssd = 128, .computed = 2});

  const reckv::CacheStats stats = cache.Stats();
  EXPECT_EQ(stats.device, "cpu");
  EXPECT_THAT(stats.io_engine, testing::AnyOf("io_uring", "threads"));
  EXPECT_EQ(stats.tokens, (TokenCounts{.gpu = 128, .cpu = 128, .ssd = 128, .computed = 136}));
  EXPECT_EQ(stats.requests, 4);
  EXPECT_EQ(stats.blocks.ssd, 4);
  EXPECT_EQ(stats.capacity_blocks.gpu, 262);
  EXPECT_EQ(stats.evicted_blocks.ssd, 0);
  EXPECT_EQ(stats.block_bytes.gpu, 4096);
  EXPECT_GT(stats.bytes_loaded_from.ssd, 0);
  for (const reckv::LatencyHistogram& histogram : {stats.request_latency, stats.stall}) {
    EXPECT_EQ(std::accumulate(histogram.counts.begin(), histogram.counts.end(), uint64_t{0}), 4);
  }
  EXPECT_THAT(reckv::PrometheusText(stats), HasSubstr("reckv_requests_total 4\n"));

  for (const Tier tier : {Tier::kGpu, Tier::kCpu}) Require(cache.Evict(tier, std::nullopt));
  cache.Prefetch({.user = 1, .tokens = TokensOf(1, 130)});
  Require(cache.Flush());
  expect_served({.cpu = 128, .computed = 2});
  Require(cache.Forget(1));
  expect_served({.computed = 130});
}

TEST_F(PublicApi, EachCounterIsListedUnderItsFieldsName) {
  reckv::CacheStats stats;
  uint64_t distinct = 0;
  // clang-format off
#define FIELD(name) {#name, stats.name = ++distinct}
  const std::vector<reckv::CacheStats::Counter> fields = {
      FIELD(requests), FIELD(uncached_requests), FIELD(leased_blocks), FIELD(pinned_blocks),
      FIELD(misses_short_prefix), FIELD(misses_short_lcp), FIELD(skipped_short_on_load),
      FIELD(bytes_loaded), FIELD(stall_us), FIELD(replans), FIELD(load_timeouts),
      FIELD(late_loads), FIELD(blocks_recomputed_by_choice), FIELD(prefetched_blocks),
      FIELD(corrupt_blocks), FIELD(io_errors), FIELD(device_errors), FIELD(peer_blocks),
      FIELD(skipped_write_backs), FIELD(ssd_blocks_refused), FIELD(ssd_bytes_read),
      FIELD(ssd_bytes_written), FIELD(ssd_folders_down), FIELD(remote_bytes_read),
      FIELD(remote_bytes_written), FIELD(remote_errors), FIELD(remote_servers_down)};
#undef FIELD
  // clang-format on
  std::map<std::string_view, uint64_t> counters;
  for (const auto& [name, value] : stats.Counters()) counters[name] = value;
  for (const auto& [name, value] : fields) EXPECT_EQ(counters[name], value) << name;

  reckv::LatencyHistogram histogram;
  histogram.Add(std::chrono::microseconds(reckv::LatencyHistogram::kBoundsUs[1]), 3);
  EXPECT_EQ(histogram.counts[1], 3);
  EXPECT_EQ(histogram.sum_us, 300);
}

TEST_F(PublicApi, ADroppedStepPublishesNothingAndAHugeBatchIsRefused) {
  KvCache cache = Require(KvCache::Open(options, kLayout));
  const std::vector<uint64_t> tokens = TokensOf(1, 20000);
  const std::vector<reckv::History> huge = {{.user = 1, .tokens = tokens}};
  EXPECT_EQ(cache.Begin(huge).status().code(), StatusCode::kResourceExhausted);
  const std::vector<reckv::History> small = {{.user = 1, .tokens = std::span(tokens).first(128)}};
  EXPECT_TRUE(cache.Begin(small).ok());
  EXPECT_EQ(Serve(cache, 1, 128).tokens, (TokenCounts{.computed = 128}));
}

TEST_F(PublicApi, AFolderIsInspectedSurvivesDamageAndIsCleared) {
  {
    KvCache cache = Require(KvCache::Open(options, kLayout));
    Serve(cache, 1, 128);
    Require(cache.Flush());
    EXPECT_EQ(KvCache::Open(options, kLayout).status().code(), StatusCode::kInvalidArgument);
    EXPECT_EQ(reckv::ClearSsdFolder(folder).status().code(), StatusCode::kInvalidArgument);
  }
  const reckv::SsdFolderReport report = Require(reckv::InspectSsdFolder(folder, true));
  EXPECT_GE(report.format_version, 1);
  EXPECT_THAT(report.geometry, HasSubstr("head_dim=8"));
  EXPECT_THAT((std::vector{report.blocks, report.users, report.stale_slots, report.damaged_records,
                           report.corrupt_blocks}),
              ElementsAre(4, 1, 0, 0, 0));

  std::fstream(folder / "reckv.data").seekp(4096)
      << std::string(report.slots * report.slot_bytes, 'x');
  {
    KvCache cache = Require(KvCache::Open(options, kLayout));
    const Served served = Serve(cache, 1, 128);
    EXPECT_GE(served.replans, 1);
    EXPECT_EQ(served.worst_error, 0);
  }
  EXPECT_GT(Require(reckv::ClearSsdFolder(folder)), report.slots * report.slot_bytes);
  EXPECT_TRUE(fs::is_empty(folder));
}

TEST_F(PublicApi, Model) {
  const reckv::Model model =
      Require(reckv::Model::Load(kModels / "context", options, {.top_k = 2}));
  EXPECT_EQ(model.device(), "cpu");
  ASSERT_EQ(model.num_outputs(), 3);
  EXPECT_EQ(model.kv_layout().head_dim, 32);

  std::vector<reckv::Request> batch = {{.user = 1, .context = {11, 2}, .candidates = {97, 45, 195}},
                                       {.user = 2,
                                        .context = {11, 1},
                                        .items = std::vector<int64_t>(70, 109),
                                        .actions = std::vector<int64_t>(70, 4),
                                        .candidates = {17, 18, 19}}};
  Require(batch[1].ranking.Set("top_k", "1"));
  const std::vector<reckv::Answer> plain = Require(model.forward_nokvcache(batch));
  EXPECT_NEAR(plain[0].logits[0], -1.794901, 2e-4);
  EXPECT_THAT(plain[0].ranked, ElementsAre(reckv::RankedItem{195, plain[0].logits[6]},
                                           reckv::RankedItem{45, plain[0].logits[3]}));
  EXPECT_EQ(plain[1].ranked.size(), 1);

  KvCache cache = Require(KvCache::Open(options, model.kv_layout()));
  Require(model.forward_with_kvcache(batch, cache));
  Require(model.Prefetch(batch[1], cache));
  const std::vector<reckv::Answer> cached = Require(model.forward_with_kvcache(batch, cache));
  EXPECT_EQ(cached[1].tokens, (TokenCounts{.gpu = 128, .computed = 14}));
  EXPECT_EQ(cached[1].logits, plain[1].logits);

  batch[1].actions.pop_back();
  EXPECT_EQ(model.forward_with_kvcache(batch, cache).status().code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(reckv::Model::Load(folder / "absent").status().code(), StatusCode::kInvalidArgument);
}

}  // namespace
}  // namespace release
