// Retrieval's scan of a catalogue that no cache of the processor holds, beside just reading it; and
// finishing each kind of request, beside the estimate that the engine is given.
#include "hstu/output/catalogue.h"

#include <random>

#include "base/machine.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/read_memory.h"
#include "hstu/output/finisher.h"
#include "hstu/output/ranking.h"

namespace reckv::micro {
namespace {

constexpr int64_t kCatalogueItems = 1'000'000;
constexpr int kCatalogueWidth = 128;

std::vector<float> UniformFloats(size_t count, std::minstd_rand& random) {
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

std::unique_ptr<Catalogue> OpenCatalogue(const std::vector<float>& items, Weights& weights) {
  weights.id_tables.emplace_back("item", kCatalogueItems);
  weights.catalogue.weight = {.data = reinterpret_cast<const std::byte*>(items.data()),
                              .dtype = DType::kFp32,
                              .rows = kCatalogueItems,
                              .columns = kCatalogueWidth};
  return OrExit(Catalogue::Open(weights, UsableCores()));
}

// Times a batch of so many `users` that ask the same, each with `outputs` of its own.
double FinishMilliseconds(const Finisher& finisher, const Request& request, size_t users,
                          size_t outputs, std::minstd_rand& random) {
  std::vector<PreparedRequest> batch(users);
  for (PreparedRequest& prepared : batch) {
    prepared = {.given = &request,
                .ranking = OrExit(ResolveRanking(request.ranking, {}, 1)),
                .outputs = UniformFloats(outputs, random)};
  }
  std::vector<Answer> answers;
  return Milliseconds([&] {
    Pacer pacer;
    answers = OrExit(finisher.Finish(batch, pacer));
  });
}

void CatalogueScan(benchmark::State& state) {
  std::minstd_rand random(1);
  const std::vector<float> items = UniformFloats(kCatalogueItems * kCatalogueWidth, random);
  Weights weights;
  const std::unique_ptr<Catalogue> catalogue = OpenCatalogue(items, weights);
  const Finisher finisher(catalogue.get(), 1);
  const Arena memory = OrExit(Arena::Map(items.size() * sizeof(float)));
  std::memcpy(memory.data(), items.data(), memory.size());

  const Request request = {.items = {1}, .retrieve = 100};
  Compare(
      state, {20},
      [&] {
        return FinishMilliseconds(finisher, request, state.range(0), kCatalogueWidth, random);
      },
      [&] { return Milliseconds([&] { ReadMemory(catalogue->pool(), memory); }); });
}
BENCHMARK(CatalogueScan)->Name("catalogue")->ArgName("users")->Arg(1)->Arg(4)->Arg(16)->Apply(Once);

struct FinishKind {
  const char* name;
  bool retrieves = true;
  size_t users = 1;
  size_t candidates = 0;
  size_t history = 1;
  Request request = {};
};

std::vector<FinishKind> FinishKinds() {
  constexpr size_t kMany = kMaxCandidates;
  const RankingOptions penalty = {.repetition_penalty = 1.3};
  return {{"rank_1", false, 1, 1},
          {"rank_32", false, 1, 32},
          {"rank_256", false, 1, 256},
          {"rank_256_top_10", false, 1, 256, 1, {.ranking = {.top_k = 10}}},
          {"rank_256_penalty", false, 1, 256, 4096, {.ranking = penalty}},
          {"rank_256_penalty_long", false, 1, 256, 1'000'000, {.ranking = penalty}},
          {"rank_20k", false, 1, 20'000},
          {"rank_300k", false, 1, 300'000},
          {"rank_4m", false, 1, kMany},
          {"rank_4m_top_10", false, 1, kMany, 1, {.ranking = {.top_k = 10}}},
          {"rank_4m_top_p", false, 1, kMany, 1, {.ranking = {.top_p = 0.9}}},
          {"rank_4m_penalty", false, 1, kMany, 4096, {.ranking = penalty}},
          {"rank_4m_penalty_long", false, 1, kMany, 1'000'000, {.ranking = penalty}},
          {"user_vector", true, 1, 0, 1, {.user_vector = true}},
          {"score_1", true, 1, 1},
          {"score_256", true, 1, 256},
          {"score_20k", true, 1, 20'000},
          {"score_4m", true, 1, kMany},
          {"retrieve_10", true, 1, 0, 1, {.retrieve = 10}},
          {"retrieve_10_by_8", true, 8, 0, 1, {.retrieve = 10}},
          {"retrieve_10_by_64", true, 64, 0, 1, {.retrieve = 10}},
          {"retrieve_1k_by_16", true, 16, 0, 1, {.retrieve = 1000}},
          {"retrieve_100k", true, 1, 0, 1, {.retrieve = 100'000}},
          {"retrieve_all", true, 1, 0, 1, {.retrieve = kCatalogueItems}},
          {"retrieve_top_p", true, 1, 0, 1, {.retrieve = 10, .ranking = {.top_p = 0.9}}},
          {"retrieve_top_p_by_16", true, 16, 0, 1, {.retrieve = 10, .ranking = {.top_p = 0.9}}},
          {"retrieve_unseen_by_16", true, 16, 0, 4096, {.retrieve = 10, .exclude_seen = true}},
          {"retrieve_unseen_long", true, 1, 0, 1'000'000, {.retrieve = 10, .exclude_seen = true}},
          {"retrieve_penalty_long", true, 4, 0, 1'000'000, {.retrieve = 10, .ranking = penalty}}};
}

// The kinds share one finisher, so each is estimated from what those before it have taught.
void FinishOneKind(benchmark::State& state, const FinishKind& kind) {
  static std::minstd_rand random(1);
  static Weights weights;
  static const std::unique_ptr<Catalogue> catalogue =
      OpenCatalogue(UniformFloats(kCatalogueItems * kCatalogueWidth, random), weights);
  static const Finisher retriever(catalogue.get(), 1);
  static const Finisher ranker(nullptr, 1);
  const Finisher& finisher = kind.retrieves ? retriever : ranker;

  Request request = kind.request;
  request.candidates.resize(kind.candidates);
  request.items.resize(kind.history);
  const PreparedRequest prepared = {.given = &request,
                                    .ranking = OrExit(ResolveRanking(request.ranking, {}, 1))};
  const auto estimate = [&] {
    for (std::vector<int64_t>* const ids : {&request.candidates, &request.items}) {
      for (int64_t& id : *ids) id = static_cast<int64_t>(random() % kCatalogueItems);
    }
    const FinishCost cost = finisher.CostOf(prepared);
    return 1000 * (cost.shared_seconds + kind.users * cost.seconds);
  };
  const auto finish = [&] {
    return FinishMilliseconds(finisher, request, kind.users,
                              kind.retrieves ? kCatalogueWidth : kind.candidates, random);
  };
  Compare(state, {.rounds = 101, .budget_ms = 300}, finish, estimate);
}

[[maybe_unused]] const bool kFinishRegistered = [] {
  for (const FinishKind& kind : FinishKinds()) {
    benchmark::RegisterBenchmark((std::string("finish/") + kind.name).c_str(), FinishOneKind, kind)
        ->Apply(Once);
  }
  return true;
}();

}  // namespace
}  // namespace reckv::micro
