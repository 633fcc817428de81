#include "hstu/run/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "base/log.h"
#include "base/status.h"
#include "hstu/backend/backend_choice.h"
#include "hstu/backend/cpu/backend.h"
#include "hstu/backend/cpu/processor.h"
#include "hstu/run/probes.h"

namespace reckv {
namespace {

// The values of KvLayout::arithmetic_version. A change that moves K or V by more than rounding
// needs three new ones.
enum BlockVersion : uint8_t {
  kAnyArithmetic = 0,
  // This is fp32 that stands in for int16. Another model of its trunk may still run in int16, and
  // the two would then share blocks whose bits differ.
  kFallbackFp32 = 1,
  kFailedInt16 = 2,
};

// How far int16 may move a channel of the last layer's K or V, as a share of that channel's spread.
// Deep models magnify any rounding, so between the two bounds the limit is a multiple of what bf16
// K and V do to the model.
constexpr double kLeastLimit = 0.006;
constexpr double kMostLimit = 0.02;
constexpr double kTimesBf16 = 1.5;
// The same for an output. That also depends on the tables, the whole last layer and the head, which
// a release may change. With ordinary ones, a trunk that passes comes to 0.4% at most.
constexpr double kOutputLimit = 0.01;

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
  double trunk_error = 0;
  double trunk_limit = kLeastLimit;
  double output_error = 0;
  bool trunk_has_outliers = false;
  bool has_uq_norm = false;
};

Result<Proof> ProveInt16(Weights weights, int threads) {
  ModelConfig& config = weights.config;
  // A divisor meant for long histories would sink the probe's sums below the norm's epsilon.
  config.scaling_seqlen = std::min<float>(config.scaling_seqlen, kMostProbeTokens);
  // Rounding K and V to bf16 turns any small error into noise that would drown that of int16.
  config.dtype = DType::kFp32;
  const cpu::Kernels& int16 = ProofKernels();
  Proof proof;
  RECKV_ASSIGN_OR_RETURN(auto backend, cpu::CpuBackend::Create(weights, threads, int16));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> rounded_kv, ProbeTrunk(config, *backend));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> rounded_outputs, ProbeOutputs(weights, *backend));
  proof.trunk_has_outliers =
      std::ranges::any_of(backend->layers().first(config.num_layers - 1),
                          [](const auto& layer) { return !layer.balance.empty(); });
  proof.has_uq_norm = backend->layers().back().uq_norm.has_value();

  backend.reset();  // Only one packed copy of the weights exists at a time.
  RECKV_ASSIGN_OR_RETURN(backend, cpu::CpuBackend::Create(weights, threads, InFp32(int16)));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> exact_kv, ProbeTrunk(config, *backend));
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> exact_outputs, ProbeOutputs(weights, *backend));
  const size_t kv_width = 2 * static_cast<size_t>(config.attention_width());
  proof.trunk_error = RelativeError(exact_kv, rounded_kv, kv_width);
  proof.output_error = RelativeError(exact_outputs, rounded_outputs, config.pass_outputs());
  if (proof.trunk_error <= proof.trunk_limit) return proof;

  // The backend borrows `config`, and only its passes read the type of K and V.
  config.dtype = DType::kBf16;
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> bf16_kv, ProbeTrunk(config, *backend));
  proof.trunk_limit =
      std::clamp(kTimesBf16 * RelativeError(exact_kv, bf16_kv, kv_width), kLeastLimit, kMostLimit);
  return proof;
}

std::string Finding(const char* what, double error, double limit) {
  return Formatted(
      "int16 moves this model's %s by %.2f%% of their spread, over the limit of %.2f%%", what,
      100 * error, 100 * limit);
}

}  // namespace

Result<Arithmetic> ChooseArithmetic(const Weights& weights, const Options& options, bool on_cpu) {
  RECKV_ASSIGN_OR_RETURN(const Proof proof, ProveInt16(weights, CpuThreads(options)));
  const bool trunk_passes = proof.trunk_error <= proof.trunk_limit;
  const bool passes = trunk_passes && proof.output_error <= kOutputLimit;
  Arithmetic chosen = {
      .cpu_math = on_cpu ? cpu::ChooseMath(options.cpu_math, weights.config.dtype) : CpuMath::kFp32,
      .version = kAnyArithmetic,
      .former_blocks_sound = passes && !proof.trunk_has_outliers,
      .former_int16_inputs_fit = !proof.has_uq_norm};
  if (passes || chosen.cpu_math == CpuMath::kFp32) return chosen;

  const std::string finding = trunk_passes
                                  ? Finding("outputs", proof.output_error, kOutputLimit)
                                  : Finding("K and V", proof.trunk_error, proof.trunk_limit);
  if (options.cpu_math == CpuMath::kAuto) {
    LogInfo("%s, so it runs in fp32", finding);
    chosen.cpu_math = CpuMath::kFp32;
    if (trunk_passes) chosen.version = kFallbackFp32;
  } else {
    LogWarning("%s, so no other arithmetic will use its blocks; set cpu_math to auto", finding);
    chosen.version = kFailedInt16;
  }
  return chosen;
}

}  // namespace reckv
