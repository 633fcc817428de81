// The CPU kernels at the default model's shape, on all cores: alone, and as a whole pass.
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/read_memory.h"
#include "benchmarks/micro/setup.h"
#include "hstu/backend/cpu/attention.h"
#include "hstu/backend/cpu/backend.h"
#include "hstu/input/id_request.h"
#include "hstu/run/runner.h"
#include "hstu/weights/random_weights.h"

namespace reckv::micro {
namespace {

using cpu::Kernels;
using cpu::Matrix;

constexpr int kHistoryTokens = 2048;
constexpr int kPageSize = 32;

const Weights& DefaultWeights() {
  static const Weights weights = OrExit(RandomWeights(DefaultModelConfig(), /*seed=*/1));
  return weights;
}

Arena Noise(DType dtype, size_t count) {
  Arena arena = OrExit(Arena::Map(count * ElementBytes(dtype)));
  std::minstd_rand random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (size_t i = 0; i < count; ++i) StoreElement(dtype, uniform(random), arena.data(), i);
  return arena;
}

struct NoiseMatrix : Matrix {
  NoiseMatrix(size_t rows, size_t columns)
      : memory(Noise(DType::kFp32, rows * StrideFor(columns))) {
    data = reinterpret_cast<float*>(memory.data());
    stride = StrideFor(columns);
  }
  Arena memory;
};

// The pages of one history in every layer, which together are larger than most caches.
struct Workload {
  static PagePool Pool() {
    const ModelConfig& config = DefaultWeights().config;
    const size_t layer_elements = size_t{2} * kHistoryTokens * config.attention_width();
    static const Arena memory = Noise(config.dtype, config.num_layers * layer_elements);
    return {memory.data(), layer_elements * ElementBytes(config.dtype), kHistoryTokens / kPageSize,
            kPageSize};
  }

  // The arguments of the benchmark say how much of the history's end is new.
  explicit Workload(const benchmark::State& state) : pages(kHistoryTokens / kPageSize) {
    std::iota(pages.begin(), pages.end(), 0);
    compute = {kHistoryTokens - static_cast<int32_t>(state.range(0)), kHistoryTokens};
    request.items.resize(kHistoryTokens / 2);
    request.actions.resize(kHistoryTokens / 2);
    request.candidates.resize(state.range(1));
    std::iota(request.items.begin(), request.items.end(), 0);
    std::iota(request.candidates.begin(), request.candidates.end(), 0);
    prepared = TrustIds(DefaultWeights().config, request);
  }

  RequestWork work() { return {&prepared, {&compute, 1}, pages}; }
  void Run(const Weights& weights, Backend& backend) {
    const RequestWork works[] = {work()};
    const PassPlan plan = MakePassPlan(weights, works);
    OrExit(RunPass(weights.config, works, plan, Pool(), *OrExit(backend.StartPass())));
  }

  // How many keys the new history tokens attend to, and the candidates.
  double new_tokens() const { return compute.end - compute.begin; }
  double history_pairs() const { return new_tokens() * (compute.begin + 1 + compute.end) / 2; }
  double candidate_pairs() const { return 1.0 * kHistoryTokens * request.candidates.size(); }

  std::vector<int32_t> pages;
  Request request;
  TokenRange compute;
  PreparedRequest prepared;
};

// The uvqk layer, with its bias and SiLU.
void Linear(benchmark::State& state, const Kernels* kernels) {
  const Affine& layer = DefaultWeights().layers[0].uvqk;
  const auto rows = static_cast<int>(state.range(0));
  const auto pool = OrExit(cpu::ThreadPool::Start(UsableCores()));
  const cpu::LinearSource source = {layer};
  const cpu::PackedLinears packed = OrExit(PackLinears(*kernels, *pool, {&source, 1}));
  const NoiseMatrix input(rows, layer.weight.columns);
  const NoiseMatrix output(rows, layer.weight.rows);
  std::vector<float> units(rows);
  std::vector<cpu::RowSurvey> surveys(rows);
  const cpu::LinearJob job{
      packed.linears.data(), {input, units.data(), surveys.data()}, cpu::Finish::kSilu, output};
  for (int row = 0; row < rows; ++row) QuantizeRow(*kernels, job.input, row, layer.weight.columns);
  for ([[maybe_unused]] auto iteration : state) RunLinears(*kernels, *pool, {&job, 1}, 0, rows);
  ReportFlops(state, 2.0 * rows * layer.weight.rows * layer.weight.columns);
}

// One layer at a time, in turn.
void Attention(benchmark::State& state, const Kernels* kernels) {
  const ModelConfig& config = DefaultWeights().config;
  const int width = config.attention_width();
  Workload history(state);
  const RequestWork work = history.work();
  const PassPlan plan = MakePassPlan(DefaultWeights(), {&work, 1});
  const auto pool = OrExit(cpu::ThreadPool::Start(UsableCores()));
  const cpu::Attention attention(*kernels, config, plan, Workload::Pool(), pool->threads());
  const NoiseMatrix queries(plan.rows(), width);
  const NoiseMatrix output(plan.rows(), width);
  const NoiseMatrix parts(attention.part_rows(), width);
  const NoiseMatrix scratch(1, attention.scratch_floats());
  int layer = 0;
  for ([[maybe_unused]] auto iteration : state) {
    attention.Run(*pool, layer, true, {queries, output, parts, scratch.data});
    layer = (layer + 1) % config.num_layers;
  }
  ReportFlops(state, 4 * width * (history.history_pairs() + history.candidate_pairs()));
}

// Embeddings to logits, with the older K and V already in their pages.
void TimePass(benchmark::State& state, const Kernels* kernels, const Weights& weights) {
  const auto backend = OrExit(cpu::CpuBackend::Create(weights, UsableCores(), *kernels));
  Workload history(state);
  history.Run(weights, *backend);  // Maps the workspace.
  for ([[maybe_unused]] auto iteration : state) history.Run(weights, *backend);

  // The last layer gives history tokens only their K and V: two of five linears, and no attention.
  const ModelConfig& config = weights.config;
  const double layers = config.num_layers;
  const double linears = 5 * layers * state.range(1) + (5 * layers - 3) * history.new_tokens();
  const double pairs = layers * history.candidate_pairs() + (layers - 1) * history.history_pairs();
  ReportFlops(state, config.attention_width() * (2 * linears * config.hidden_size + 4 * pairs));
}

void WholePass(benchmark::State& state, const Kernels* kernels) {
  TimePass(state, kernels, DefaultWeights());
}

// The default model made narrower, with heads of at most 64.
void SmallPass(benchmark::State& state, const Kernels* kernels) {
  ModelConfig config = DefaultModelConfig();
  config.hidden_size = static_cast<int>(state.range(2));
  config.num_heads = std::max(config.hidden_size / 64, 2);
  config.head_dim = config.hidden_size / config.num_heads;
  TimePass(state, kernels, OrExit(RandomWeights(config, /*seed=*/1)));
}

// A hit with one candidate, in turn with reading as many bytes as its weights and pages have.
void OneCandidate(benchmark::State& state, const Kernels* kernels) {
  const Weights& weights = DefaultWeights();
  const ModelConfig& config = weights.config;
  const auto backend = OrExit(cpu::CpuBackend::Create(weights, UsableCores(), *kernels));
  const auto pool = OrExit(cpu::ThreadPool::Start(UsableCores()));
  const size_t elements = size_t{1} * config.num_layers * config.attention_width() *
                          (5 * config.hidden_size + 2 * kHistoryTokens);
  const Arena memory = Noise(config.dtype, elements);
  const auto read = [&] { ReadMemory(*pool, memory); };
  Workload history(state);
  const auto pass = [&] { history.Run(weights, *backend); };
  // Each runs twice, so that it finds the processor's caches as it left them.
  const auto second_run = [](const auto& run) {
    run();
    return Milliseconds(run);
  };
  Compare(
      state, {50}, [&] { return second_run(pass); }, [&] { return second_run(read); });
}

void LinearRows(benchmark::internal::Benchmark* suite) {
  suite->ArgName("rows")->Arg(1)->Arg(16)->Arg(256)->Arg(kHistoryTokens + 256);
  suite->UseRealTime()->Unit(benchmark::kMillisecond);
}

void PassRows(benchmark::internal::Benchmark* suite) {
  suite->ArgNames({"new_tokens", "candidates"});
  suite->Args({0, 1})->Args({0, 16})->Args({0, 256})->Args({kHistoryTokens, 256});
  suite->UseRealTime()->Unit(benchmark::kMillisecond);
}

void SmallShapes(benchmark::internal::Benchmark* suite) {
  suite->ArgNames({"new_tokens", "candidates", "hidden"});
  for (const int hidden : {64, 128, 256, 512}) {
    suite->Args({0, 1, hidden})->Args({0, 256, hidden})->Args({kHistoryTokens, 256, hidden});
  }
  suite->UseRealTime()->Unit(benchmark::kMillisecond);
}

const bool kRegistered = [] {
  for (const auto& [math, name] :
       {std::pair{CpuMath::kFp32, "/fp32"}, {CpuMath::kInt16, "/int16"}}) {
    for (const Kernels* kernels : cpu::SupportedKernels(math)) {
      // Beside the best target, narrow ones would only take long.
      if (kernels != cpu::SupportedKernels(math).front() && kernels->panel_columns < 16) continue;
      const std::string suffix =
          absl::StrCat(kernels->target, kernels->surveyor != nullptr ? "+trading" : "", name);
      const auto add = [&](const char* suite, auto* function) {
        return benchmark::RegisterBenchmark((suite + suffix).c_str(), function, kernels);
      };
      add("linear/", Linear)->Apply(LinearRows);
      add("attention/", Attention)->Apply(PassRows);
      add("pass/", WholePass)->Apply(PassRows);
      add("small_pass/", SmallPass)->Apply(SmallShapes);
      add("one_candidate/", OneCandidate)->Args({0, 1})->Apply(Once);
    }
  }
  return true;
}();

}  // namespace
}  // namespace reckv::micro
