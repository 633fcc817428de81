// The CPU kernels at the default model's shape, on all cores: alone, and as a whole pass.
#include <dlfcn.h>

#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "benchmarks/micro/setup.h"
#include "hstu/cpu/attention.h"
#include "hstu/cpu/backend.h"
#include "hstu/default_model.h"
#include "hstu/forward.h"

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
  }

  RequestWork work() { return {&request, {&compute, 1}, pages, &answer}; }

  // How many keys the new history tokens attend to, and the candidates.
  double new_tokens() const { return compute.end - compute.begin; }
  double history_pairs() const { return new_tokens() * (compute.begin + 1 + compute.end) / 2; }
  double candidate_pairs() const { return 1.0 * kHistoryTokens * request.candidates.size(); }

  std::vector<int32_t> pages;
  Request request;
  TokenRange compute;
  Answer answer;
};

// The uvqk layer, with its bias and SiLU.
void Linear(benchmark::State& state, const Kernels* kernels) {
  const Affine& layer = DefaultWeights().layers[0].uvqk;
  const auto rows = static_cast<int>(state.range(0));
  const auto pool = OrExit(cpu::ThreadPool::Start(UsableCores()));
  const cpu::PackedLinears packed = OrExit(PackLinears(*kernels, *pool, {&layer, 1}));
  const NoiseMatrix input(rows, layer.weight.columns);
  const NoiseMatrix output(rows, layer.weight.rows);
  const cpu::LinearJob job{packed.linears.data(), input, cpu::Finish::kSilu, output};
  for ([[maybe_unused]] auto iteration : state) RunLinears(*kernels, *pool, {&job, 1}, 0, rows);
  ReportFlops(state, 2.0 * rows * layer.weight.rows * layer.weight.columns);
}

// The same product in fp32, bare.
void OpenBlasLinear(benchmark::State& state) {
  constexpr int kRowMajor = 101;
  constexpr int kAsItIs = 111;
  constexpr int kTransposed = 112;
  using Sgemm = void(int, int, int, int, int, int, float, const float*, int, const float*, int,
                     float, float*, int);
  void* const library = dlopen("libopenblas.so.0", RTLD_NOW);
  if (library == nullptr) return state.SkipWithError("OpenBLAS is not installed");
  auto* const sgemm = reinterpret_cast<Sgemm*>(dlsym(library, "cblas_sgemm"));
  auto* const core = reinterpret_cast<char* (*)()>(dlsym(library, "openblas_get_corename"));
  if (sgemm == nullptr || core == nullptr) return state.SkipWithError("OpenBLAS lacks CBLAS");
  state.SetLabel(core());

  const Tensor& shape = DefaultWeights().layers[0].uvqk.weight;
  const auto rows = static_cast<int>(state.range(0));
  const NoiseMatrix weight(shape.rows, shape.columns);
  const NoiseMatrix input(rows, shape.columns);
  const NoiseMatrix output(rows, shape.rows);
  for ([[maybe_unused]] auto iteration : state) {
    sgemm(kRowMajor, kAsItIs, kTransposed, rows, shape.rows, shape.columns, 1, input.data,
          input.stride, weight.data, weight.stride, 0, output.data, output.stride);
  }
  ReportFlops(state, 2.0 * rows * shape.rows * shape.columns);
}

// One layer at a time, in turn.
void Attention(benchmark::State& state, const Kernels* kernels) {
  const ModelConfig& config = DefaultWeights().config;
  const int width = config.attention_width();
  Workload history(state);
  const RequestWork work = history.work();
  const PassPlan plan = MakePassPlan(DefaultWeights(), {&work, 1});
  const auto pool = OrExit(cpu::ThreadPool::Start(UsableCores()));
  const cpu::Attention attention(config, plan, Workload::Pool(), pool->threads());
  const NoiseMatrix queries(plan.rows(), width);
  const NoiseMatrix output(plan.rows(), width);
  const NoiseMatrix parts(attention.part_rows(), width);
  const NoiseMatrix scratch(1, attention.scratch_floats());
  int layer = 0;
  for ([[maybe_unused]] auto iteration : state) {
    attention.Run(*kernels, *pool, layer, true, {queries, output, parts, scratch.data});
    layer = (layer + 1) % config.num_layers;
  }
  ReportFlops(state, 4 * width * (history.history_pairs() + history.candidate_pairs()));
}

// Embeddings to logits, with the older K and V already in their pages.
void WholePass(benchmark::State& state, const Kernels* kernels) {
  const Weights& weights = DefaultWeights();
  const auto backend = OrExit(cpu::CpuBackend::Create(weights, UsableCores(), *kernels));
  Workload history(state);
  const RequestWork work = history.work();
  const auto run = [&, pages = Workload::Pool()] {
    PassPlan plan;
    OrExit(RunPass(weights, {&work, 1}, pages, nullptr, *OrExit(backend->StartPass()), plan));
  };
  run();  // Maps the workspace.
  for ([[maybe_unused]] auto iteration : state) run();

  // The last layer gives history tokens only their K and V: two of five linears, and no attention.
  const ModelConfig& config = weights.config;
  const double layers = config.num_layers;
  const double linears = 5 * layers * state.range(1) + (5 * layers - 3) * history.new_tokens();
  const double pairs = layers * history.candidate_pairs() + (layers - 1) * history.history_pairs();
  ReportFlops(state, config.attention_width() * (2 * linears * config.hidden_size + 4 * pairs));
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

const bool kRegistered = [] {
  for (const Kernels* kernels : cpu::SupportedKernels()) {
    // Beside the best target, narrow ones would only take long.
    if (kernels != cpu::SupportedKernels().front() && kernels->panel_columns < 16) break;
    const auto add = [&](const char* suite, auto* function) {
      return benchmark::RegisterBenchmark(absl::StrCat(suite, kernels->target).c_str(), function,
                                          kernels);
    };
    add("linear/", Linear)->Apply(LinearRows);
    add("attention/", Attention)->Apply(PassRows);
    add("pass/", WholePass)->Apply(PassRows);
  }
  benchmark::RegisterBenchmark("linear/OpenBLAS", OpenBlasLinear)->Apply(LinearRows);
  return true;
}();

}  // namespace
}  // namespace reckv::micro
