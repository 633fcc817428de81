// Loads of very many small blocks, whose cost is the runtime's bookkeeping.
#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/hit_probe.h"
#include "benchmarks/scenarios/requests.h"
#include "hstu/weights/random_weights.h"

namespace reckv::micro {
namespace {

constexpr int kLongBlocks = 65'536;

// One history on the SSD, in a cache with room for it and for a HitProbe.
class LongHistory {
 public:
  explicit LongHistory(int blocks)
      : tokens_(TokensOf(0, blocks)),
        cache_(
            OrExit(KvCache::Open(OptionsToHold(folder_, blocks + kHistoryBlocks, kTinyLayerBytes),
                                 LayoutOf(kTinyLayerBytes)))) {
    FillPool(cache_);
    Serve(cache_, 0, tokens_);
    OrExit(cache_.Flush());
  }

  KvCache& cache() { return cache_; }
  void Evict() { EvictFromMemory(cache_, 0); }
  // From before Begin until after Commit.
  void Load() { Hit(cache_, &TokenCounts::ssd, 0, tokens_); }

  double SampleMs() {
    Evict();
    return Milliseconds([&] { Load(); });
  }

 private:
  const cli::TemporaryFolder folder_ = DiskFolder();
  const std::vector<uint64_t> tokens_;
  KvCache cache_;
};

// Each has its own cache, so that a cost that grows with the tiers shows in the ratio too.
void ManyBlocks(benchmark::State& state) {
  LongHistory longer(kLongBlocks);
  LongHistory shorter(kLongBlocks / 8);
  Compare(
      state, {9}, [&] { return longer.SampleMs(); }, [&] { return shorter.SampleMs(); });
}
BENCHMARK(ManyBlocks)->Name("runtime/many_blocks")->Apply(Once);

void HitBesideLoad(benchmark::State& state) {
  LongHistory history(kLongBlocks);
  HitProbe probe(history.cache());
  probe.ReportAlone(state);
  RunRounds(state, 9, [&] {
    history.Evict();
    probe.Beside([&] { history.Load(); });
  });
  probe.Report(state, "load");
}
BENCHMARK(HitBesideLoad)->Name("runtime/hit_beside_load")->Apply(Once);

// An SSD hit at page_size 4 against no cache, for a model so small that recomputing is cheap.
void SmallPages(benchmark::State& state, Restore restore) {
  constexpr int kHistoryEvents = 256;
  const cli::TemporaryFolder folder = DiskFolder();
  Options options = SsdOptions(folder, 0.25);
  options.page_size = 4;
  options.restore = restore;
  ModelConfig config = DefaultModelConfig();
  config.num_heads = 1;
  config.num_layers = 2;
  config.hidden_size = config.head_dim = 16;
  const bench::BenchModel model = OrExit(bench::BenchModel::Open({config}, options, /*seed=*/1));
  KvCache cache = OrExit(KvCache::Open(options, model.kv_layout()));
  const Request request = bench::MakeRequest(model.shape, 1, 0, kHistoryEvents, 16);
  const auto rank = [&] {
    return OrExit(model.forward_with_kvcache({&request, 1}, cache))[0].tokens;
  };
  const uint64_t history_tokens = rank().computed;

  const auto uncached = [&] {
    OrExit(cache.Flush());
    EvictFromMemory(cache);
    return Milliseconds([&] { OrExit(model.forward_nokvcache({&request, 1})); });
  };
  const auto hit = [&] {
    Require(cache.Stats().blocks.ssd * options.page_size == history_tokens,
            "the SSD tier does not hold the whole history");
    TokenCounts tokens;
    const double ms = Milliseconds([&] { tokens = rank(); });
    Require(tokens.ssd + (restore == Restore::kAuto ? tokens.computed : 0) == history_tokens,
            "a hit did not come from the SSD");
    return ms;
  };
  Compare(state, {41}, hit, uncached);
  state.counters["loaded_share"] =
      cache.Stats().tokens.ssd / (history_tokens * state.counters["rounds"]);
}
BENCHMARK_CAPTURE(SmallPages, load, Restore::kLoad)->Name("runtime/small_pages/load")->Apply(Once);
BENCHMARK_CAPTURE(SmallPages, auto, Restore::kAuto) -> Name("runtime/small_pages/auto")
    -> Apply(Once);

}  // namespace
}  // namespace reckv::micro
