#include "hstu/run/compute_meter.h"

#include <algorithm>
#include <cmath>

namespace reckv {

ComputeMeter::ComputeMeter(const ModelConfig& config) {
  const double width = config.attention_width();
  const double layers = config.num_layers;
  // A layer multiplies each row by width-by-hidden matrices: u, v, q, k, and one or three for the
  // projection. The last one does only v and k for history rows, and no attention.
  const double matrices = 4 + config.projected_width() / width;
  const double matrix = 2 * width * config.hidden_size;
  const double pair = 4 * width;
  const int window = config.form.window;
  history_flops_ = {(matrices * (layers - 1) + 2) * matrix, (layers - 1) * pair, 0,
                    2 * layers * matrix, window};
  candidate_flops_ = {matrices * layers * matrix, layers * pair, 0, 0, window};
}

double ComputeMeter::Flops(std::span<const TokenRange> compute, int32_t history_tokens,
                           size_t candidates) const {
  double flops = static_cast<double>(candidates) *
                 candidate_flops_.Seconds({history_tokens, history_tokens + 1});
  for (const TokenRange range : compute) flops += history_flops_.Seconds(range);
  return flops;
}

void ComputeMeter::Calibrate(absl::FunctionRef<std::optional<PassSample>(int events)> run) {
  constexpr int kMaxEvents = 2048;
  constexpr double kLongEnoughSeconds = 0.02;
  // The first pass of a size also allocates, so the second one counts.
  const auto measure = [&](int events) { return run(events) ? run(events) : std::nullopt; };
  const std::optional<PassSample> empty = measure(0);
  if (!empty) return;

  PassSample largest = *empty;
  for (int events = 16; events <= kMaxEvents; events *= 2) {
    const std::optional<PassSample> sample = measure(events);
    if (!sample) break;
    largest = *sample;
    if (largest.seconds > std::min(kLongEnoughSeconds, 32 * empty->seconds)) break;
  }
  MutexLock lock(mutex_);
  fixed_seconds_ = std::min(empty->seconds, largest.seconds / 2);
  seconds_per_flop_ = (largest.seconds - fixed_seconds_) / largest.flops;
}

void ComputeMeter::Record(const PassSample& sample) {
  constexpr double kWeight = 0.3;
  // A thread that lost its core says little about the next pass.
  constexpr double kMaxSurprise = 4;
  MutexLock lock(mutex_);
  if (seconds_per_flop_ == 0 || sample.flops == 0) return;
  // Each part takes the blame for the error by its share of the prediction.
  const double predicted = fixed_seconds_ + sample.flops * seconds_per_flop_;
  const double fixed_share = fixed_seconds_ / predicted;
  const double error = std::clamp(sample.seconds / predicted, 1 / kMaxSurprise, kMaxSurprise);
  fixed_seconds_ *= std::pow(error, kWeight * fixed_share);
  seconds_per_flop_ *= std::pow(error, kWeight * (1 - fixed_share));
}

std::optional<ComputeCost> ComputeMeter::Cost(double candidate_flops) const {
  MutexLock lock(mutex_);
  if (seconds_per_flop_ == 0) return std::nullopt;
  return ComputeCost{history_flops_.seconds_per_token * seconds_per_flop_,
                     history_flops_.seconds_per_token_pair * seconds_per_flop_,
                     fixed_seconds_ + candidate_flops * seconds_per_flop_,
                     restore_flops() * seconds_per_flop_, history_flops_.window};
}

}  // namespace reckv
