#include "hstu/run/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>
#include <string_view>

#include "base/log.h"
#include "base/status.h"
#include "hstu/backend/backend_choice.h"
#include "hstu/backend/cpu/backend.h"
#include "hstu/backend/cpu/processor.h"
#include "hstu/input/id_request.h"
#include "hstu/input/vector_request.h"
#include "hstu/run/runner.h"

namespace reckv {
namespace {

// The values of KvLayout::arithmetic_version. A change that moves K or V by more than rounding
// needs three new ones.
enum BlockVersion : uint8_t {
  // Every arithmetic agrees on this model, even int16 that has no LayerBalance.
  kAnyArithmetic = 0,
  // Sound blocks of any other model. Its version 0 may hold what such an int16 stored.
  kProvenArithmetic = 1,
  kFailedInt16 = 2,
};

// How far int16 may move an output, as a share of that output's spread. Deep models magnify any
// rounding, so between the two bounds the limit is a multiple of what bf16 K and V do to the model.
constexpr double kLeastLimit = 0.006;
constexpr double kMostLimit = 0.015;
constexpr double kTimesBf16 = 1.5;

constexpr int kProbeTokens[] = {2, 16, 48};  // Of each history.
constexpr int kProbeCandidates = 16;

// Seeded requests: ids from all over the model's tables, or for a stack vectors of noise.
class Probe {
 public:
  explicit Probe(const Weights& weights) : weights_(weights) {
    for (const int tokens : kProbeTokens) {
      Request& request = requests_.emplace_back();
      for (size_t table = 0; table < weights.config.context_tables.size(); ++table)
        request.context.push_back(RandomId(table));
      const size_t items = request.context.size();
      int64_t time = 0;
      for (int token = 0; token < tokens; token += weights.config.tokens_per_event()) {
        request.items.push_back(RandomId(items));
        if (weights.config.action_table) request.actions.push_back(RandomId(items + 1));
        time += int64_t{1} << random_() % 20;
        request.timestamps.push_back(time);
      }
      for (int i = 0; i < kProbeCandidates; ++i) request.candidates.push_back(RandomId(items));
      prepared_.push_back(
          is_stack() ? TrustVectors(weights.config, {.history = RandomVectors(tokens),
                                                     .candidates = RandomVectors(kProbeCandidates),
                                                     .timestamps = request.timestamps})
                     : TrustIds(weights.config, request));
    }
  }

  // Gives [candidates][outputs].
  Result<std::vector<float>> Run(Backend& backend) {
    RECKV_RETURN_IF_ERROR(Runner(weights_, {&backend}).RunUncached(prepared_));
    std::vector<float> outputs;
    for (const PreparedRequest& request : prepared_)
      outputs.insert(outputs.end(), request.outputs.begin(), request.outputs.end());
    return outputs;
  }

 private:
  bool is_stack() const { return weights_.config.kind == ModelKind::kStack; }

  int64_t RandomId(size_t table) {
    if (is_stack()) return 0;
    const IdTable& ids = weights_.id_tables[table];
    return ids.IdOfRow(static_cast<int64_t>(random_() % ids.rows()));
  }

  // The vectors are small, so that the residual does not hide what the layers add to it.
  Vectors RandomVectors(int64_t rows) {
    std::vector<float>& noise = noise_.emplace_back(rows * weights_.config.hidden_size);
    for (float& value : noise)
      value = static_cast<float>(static_cast<int16_t>(random_())) * 0x1p-17F;
    return {noise.data(), rows};
  }

  const Weights& weights_;
  std::mt19937_64 random_{1};
  std::deque<Request> requests_;
  std::vector<std::vector<float>> noise_;
  std::vector<PreparedRequest> prepared_;  // They borrow from `requests_` and `noise_`.
};

// The largest, over the columns, of the root mean square of the error over the standard deviation
// of `exact`. Each column is judged alone, since a large one would hide the errors of the others.
double RelativeError(std::span<const float> exact, std::span<const float> rounded, size_t columns) {
  double worst = 0;
  for (size_t column = 0; column < columns; ++column) {
    double count = 0;
    double sum = 0;
    double squares = 0;
    double errors = 0;
    for (size_t i = column; i < exact.size(); i += columns) {
      const double value = exact[i];
      if (!std::isfinite(value)) continue;
      if (!std::isfinite(rounded[i])) return INFINITY;
      count += 1;
      sum += value;
      squares += value * value;
      errors += (rounded[i] - value) * (rounded[i] - value);
    }
    if (errors == 0) continue;
    // An output that hardly varies is allowed the rounding of a float.
    const double spread = std::max(squares - sum * sum / count, squares * 0x1p-24);
    worst = std::max(worst, std::sqrt(errors / spread));
  }
  return worst;
}

// Every x86 server has AVX2, so a whole fleet computes the same bits and reaches one verdict.
const cpu::Kernels& ProofKernels() {
  const auto all = cpu::SupportedKernels(CpuMath::kInt16);
  const auto avx2 = std::ranges::find(all, std::string_view("AVX2"), &cpu::Kernels::target);
  return avx2 != all.end() ? **avx2 : *all.front();
}

struct Proof {
  double error = 0;
  double limit = kLeastLimit;
  bool has_outliers = false;
};

Result<Proof> ProveInt16(Weights weights, int threads) {
  ModelConfig& config = weights.config;
  // A divisor meant for long histories would sink the probe's sums below the norm's epsilon.
  config.scaling_seqlen = std::min<float>(config.scaling_seqlen, std::ranges::max(kProbeTokens));
  Probe probe(weights);
  const cpu::Kernels& int16 = ProofKernels();
  Proof proof;
  RECKV_ASSIGN_OR_RETURN(auto backend, cpu::CpuBackend::Create(weights, threads, int16));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> rounded, probe.Run(*backend));
  proof.has_outliers = backend->has_outliers();

  backend.reset();  // Only one packed copy of the weights exists at a time.
  RECKV_ASSIGN_OR_RETURN(backend, cpu::CpuBackend::Create(weights, threads, InFp32(int16)));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> exact, probe.Run(*backend));
  proof.error = RelativeError(exact, rounded, config.pass_outputs());
  if (proof.error <= proof.limit) return proof;

  // The backend borrows `config`, and only its passes read the type of K and V.
  config.dtype = config.dtype == DType::kBf16 ? DType::kFp32 : DType::kBf16;
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> retyped, probe.Run(*backend));
  proof.limit = std::clamp(kTimesBf16 * RelativeError(exact, retyped, config.pass_outputs()),
                           kLeastLimit, kMostLimit);
  return proof;
}

}  // namespace

Result<Arithmetic> ChooseArithmetic(const Weights& weights, const Options& options, bool on_cpu) {
  RECKV_ASSIGN_OR_RETURN(const Proof proof, ProveInt16(weights, CpuThreads(options)));
  const CpuMath wanted =
      on_cpu ? cpu::ChooseMath(options.cpu_math, weights.config.dtype) : CpuMath::kFp32;
  if (proof.error <= proof.limit)
    return Arithmetic{wanted, proof.has_outliers ? kProvenArithmetic : kAnyArithmetic};
  if (wanted == CpuMath::kFp32) return Arithmetic{wanted, kProvenArithmetic};

  const std::string finding = Formatted(
      "int16 moves this model's outputs by %.2f%% of their spread, over the limit of %.2f%%",
      100 * proof.error, 100 * proof.limit);
  if (options.cpu_math == CpuMath::kAuto) {
    LogInfo("%s, so it runs in fp32", finding);
    return Arithmetic{CpuMath::kFp32, kProvenArithmetic};
  }
  LogWarning("%s, so no other arithmetic will use its blocks; set cpu_math to auto", finding);
  return Arithmetic{wanted, kFailedInt16};
}

}  // namespace reckv
