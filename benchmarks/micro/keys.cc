// What it costs a hit that its tokens are named by their rows' digests, and not by their ids.
#include <cstring>
#include <random>

#include "benchmarks/micro/compare.h"
#include "benchmarks/paced/paced_gpu.h"
#include "hstu/input/request_rows.h"
#include "hstu/model.h"
#include "hstu/weights/random_weights.h"
#include "reckv/engine.h"

namespace reckv::micro {
namespace {

// A model so small that naming its tokens weighs most, with a large item table in memory.
class LargeTableModel {
 public:
  LargeTableModel(int64_t rows, bool listed) : values_(rows * kWidth), ids_(listed ? rows : 0) {
    ModelConfig config = DefaultModelConfig();
    config.hidden_size = config.head_dim = kWidth;
    config.num_layers = 2;
    config.num_heads = 1;
    config.action_table.reset();
    weights = OrExit(RandomWeights(config, 1));
    for (size_t i = 0; i < values_.size(); i += 4) {
      const uint64_t four = (random_() & 0x807F'807F'807F'807F) | 0x3F00'3F00'3F00'3F00;
      std::memcpy(&values_[i], &four, sizeof(four));
    }
    for (int64_t& id : ids_) id = static_cast<int64_t>(random_());
    weights.embeddings = {{std::as_bytes(std::span(values_)).data(), DType::kBf16, rows, kWidth}};
    weights.id_tables = {listed ? OrExit(IdTable::Listed("item", std::as_bytes(std::span(ids_))))
                                : IdTable("item", rows)};
  }

  std::vector<int64_t> UniformIds(size_t count) {
    const IdTable& table = weights.item_ids();
    std::vector<int64_t> ids(count);
    for (int64_t& id : ids) id = table.IdOfRow(static_cast<int64_t>(random_() % table.rows()));
    return ids;
  }

  Weights weights;

 private:
  static constexpr int kWidth = 32;

  std::mt19937_64 random_;
  std::vector<uint16_t> values_;
  std::vector<int64_t> ids_;
};

// A lone gpu hit of 1,024 events, through the engine. Its baseline is the same hit, less what
// naming the rows takes beyond copying the ids. `naming_ms` is what kv_layout() takes once, for all
// rows.
void HitWithLargeTable(benchmark::State& state, bool paced) {
  constexpr size_t kUsers = 768;  // Their digests do not all stay in the processor's caches.
  LargeTableModel shape(state.range(0), state.range(1) != 0);
  Options options = {.gpu_cache_gb = 0.25, .cpu_cache_gb = 0};
  if (!paced) options.device = "cpu";
  const bench::PacedMachine machine(1, {});
  const Model model =
      OrExit(paced ? machine.OpenModel(shape.weights, options) : MakeModel(shape.weights, options));
  state.counters["naming_ms"] = Milliseconds([&] { model.kv_layout(); });
  KvCache cache = OrExit(paced ? machine.OpenCache(options, model.kv_layout())
                               : KvCache::Open(options, model.kv_layout()));
  Engine engine = OrExit(Engine::Start(model, &cache, options));
  std::vector<Request> users(kUsers);
  for (size_t user = 0; user < kUsers; ++user) {
    users[user] = {.user = static_cast<UserId>(user),
                   .items = shape.UniformIds(1024),
                   .candidates = shape.UniformIds(paced ? 256 : 16)};
    OrExit(engine.Submit(users[user]).answer.get());
  }

  const ModelCore& core = *ModelCore::Of(model);
  size_t next = 0;
  ReportRatios(state, 1000, "ms", [&] {
    Request request = users[next++ % kUsers];
    const double hit =
        Milliseconds([&] { OrExit(engine.Submit(std::move(request)).answer.get()); });
    const Request other = {.items = shape.UniformIds(1024)};
    PreparedRequest prepared = OrExit(core.Prepare(other, nullptr));
    const double by_id = Milliseconds(
        [&] { benchmark::DoNotOptimize(CacheTokensOfIds(shape.weights.config, prepared)); });
    const double by_row = Milliseconds([&] { core.loaded().NameHistory(cache, prepared); });
    return std::pair(hit, hit - (by_row - by_id));
  });
}

void LargeTables(benchmark::internal::Benchmark* suite) {
  suite->ArgNames({"rows", "listed"})->ArgsProduct({{10'000, 10'000'000}, {0, 1}})->Apply(Once);
}
BENCHMARK_CAPTURE(HitWithLargeTable, cpu, false)->Name("keys/hit")->Apply(LargeTables);
BENCHMARK_CAPTURE(HitWithLargeTable, paced, true)->Name("paced/keys")->Apply(LargeTables);

}  // namespace
}  // namespace reckv::micro
