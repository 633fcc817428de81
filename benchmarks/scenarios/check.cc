#include "benchmarks/scenarios/check.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "cli/json.h"
#include "device/codec.h"

namespace reckv::bench {

double ToleranceOf(const Options& options, const std::string& device) {
  // Kernels on a GPU sum in an order that depends on the shape of the work.
  constexpr double kCudaTolerance = 0.1;
  // A lossy codec's error is a result to report, not a failure.
  if (RoundingOf(options.offload_codec) != OffloadCodec::kNone) return INFINITY;
  return device == "cpu" ? 0 : kCudaTolerance;
}

Status CheckSources(std::span<const Answer> answers, std::optional<Source> tier,
                    const SweepPoint& point, Restore restore) {
  for (const Answer& answer : answers) {
    TokenCounts expected{.computed = static_cast<uint64_t>(point.request_tokens)};
    if (tier) {
      const auto source = InfoOf(*tier).tokens;
      const bool may_recompute = restore == Restore::kAuto && *tier != Source::kGpu;
      // Recomputing one block calls for those before the window too.
      const bool whole =
          may_recompute && answer.tokens.computed + answer.tokens.*source == expected.computed;
      expected.computed -= whole ? 0 : point.unread_tokens;
      expected.*source = point.cached_tokens - point.unread_tokens;
      if (may_recompute) expected.*source = std::min(expected.*source, answer.tokens.*source);
      expected.computed -= expected.*source;
    }
    if (answer.tokens == expected) continue;
    return Unavailable("another tier served it: its tokens came from %s, not from %s",
                       cli::TokensJson(answer.tokens), cli::TokensJson(expected));
  }
  return {};
}

Result<double> CheckLogits(std::span<const Answer> answers, std::span<const Answer> reference,
                           double tolerance) {
  const auto logits = [](const Answer& answer) { return answer.logits.size(); };
  if (!std::ranges::equal(answers, reference, {}, logits, logits)) {
    return Unavailable("it gave another number of logits than no_cache; please report this");
  }
  double largest = 0;
  for (size_t user = 0; user < answers.size(); ++user) {
    for (size_t i = 0; i < answers[user].logits.size(); ++i) {
      const double got = answers[user].logits[i];
      const double wanted = reference[user].logits[i];
      if (!std::isfinite(wanted)) {
        return Unavailable("no_cache gave the logit %g, which proves nothing; check the weights",
                           wanted);
      }
      if (std::isnan(got) || std::abs(got - wanted) > tolerance) {
        return Unavailable(
            "the logits differ from no_cache: logit %d of request %d is %.9g, not %.9g; please "
            "report this",
            i, user, got, wanted);
      }
      largest = std::max(largest, std::abs(got - wanted));
    }
  }
  return largest;
}

}  // namespace reckv::bench
