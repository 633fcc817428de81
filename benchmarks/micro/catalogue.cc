// Retrieval's scan of a catalogue that no cache of the processor holds, beside just reading it.
#include "hstu/output/catalogue.h"

#include <random>

#include "base/machine.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/read_memory.h"
#include "hstu/output/ranking.h"

namespace reckv::micro {
namespace {

void CatalogueScan(benchmark::State& state) {
  constexpr int64_t kItems = 1'000'000;
  constexpr int kWidth = 128;
  const size_t users = state.range(0);
  std::minstd_rand random(1);
  const auto noise = [&](size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    return values;
  };
  const std::vector<float> items = noise(kItems * kWidth);
  Weights weights;
  weights.id_tables.emplace_back("item", kItems);
  weights.catalogue.weight = {.data = reinterpret_cast<const std::byte*>(items.data()),
                              .dtype = DType::kFp32,
                              .rows = kItems,
                              .columns = kWidth};
  const auto catalogue = OrExit(Catalogue::Open(weights, UsableCores()));
  const Arena memory = OrExit(Arena::Map(items.size() * sizeof(float)));
  std::memcpy(memory.data(), items.data(), memory.size());
  const auto pool = OrExit(cpu::ThreadPool::Start(UsableCores()));

  const Request request = {.items = {1}, .retrieve = 100};
  std::vector<PreparedRequest> batch(users);
  for (PreparedRequest& prepared : batch)
    prepared = {.given = &request, .ranking = OrExit(ResolveRanking({}, {}, 1))};
  const auto scan = [&] {
    std::vector<Answer> answers(users);
    for (PreparedRequest& prepared : batch) prepared.outputs = noise(kWidth);
    return Milliseconds([&] { catalogue->Complete(batch, answers); });
  };
  Compare(state, {20}, scan, [&] { return Milliseconds([&] { ReadMemory(*pool, memory); }); });
}
BENCHMARK(CatalogueScan)->Name("catalogue")->ArgName("users")->Arg(1)->Arg(4)->Arg(16)->Apply(Once);

}  // namespace
}  // namespace reckv::micro
