#include "hstu/run/compute_meter.h"

#include <algorithm>
#include <cmath>
#include <utility>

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
  double head = 0;
  for (double inputs = config.hidden_size; const int outputs : config.head_sizes)
    head += 2 * std::exchange(inputs, outputs) * outputs;
  candidate_flops_ = {matrices * layers * matrix + head, layers * pair, 0, 0, window};
}

Flops ComputeMeter::Count(TokenRange compute, int32_t history_tokens, size_t candidates) const {
  const auto count = static_cast<double>(candidates);
  const double rows = history_flops_.seconds_per_token * (compute.end - compute.begin) +
                      candidate_flops_.seconds_per_token * count;
  const double all = history_flops_.Seconds(compute) +
                     candidate_flops_.Seconds({history_tokens, history_tokens + 1}) * count;
  return {rows, std::max(all - rows, 0.0)};
}

void ComputeMeter::Calibrate(TimePass run) {
  constexpr int kMaxRows = 2048;
  constexpr double kLongEnoughSeconds = 0.02;
  // The first pass of a size also allocates, so the second one counts.
  const auto measure = [&](int events, int candidates) {
    return run(events, candidates) ? run(events, candidates) : std::nullopt;
  };
  const std::optional<PassSample> empty = measure(0, 1);
  if (!empty) return;
  const auto grow = [&](const auto& measure_rows) {
    PassSample largest = *empty;
    for (int rows = 16; rows <= kMaxRows; rows *= 2) {
      const std::optional<PassSample> sample = measure_rows(rows);
      if (!sample) break;
      largest = *sample;
      if (largest.seconds > std::min(kLongEnoughSeconds, 32 * empty->seconds)) break;
    }
    return largest;
  };

  const PassSample history = grow([&](int rows) { return measure(rows, 1); });
  const double fixed = std::min(empty->seconds, history.seconds / 2);
  const double seconds = history.seconds - fixed;
  double per_row_flop = seconds / history.flops.total();
  double per_pair_flop = per_row_flop;
  if (history.flops.pairs > history.flops.rows) {
    // That said little about the rows, and candidates without a history have nothing else.
    const PassSample rows = grow([&](int count) { return measure(0, count); });
    per_row_flop = std::max(rows.seconds - fixed, rows.seconds / 2) / rows.flops.total();
    per_pair_flop =
        std::max(seconds - history.flops.rows * per_row_flop, seconds / 4) / history.flops.pairs;
  }
  const MutexLock lock(mutex_);
  fixed_seconds_ = fixed;
  seconds_per_row_flop_ = per_row_flop;
  seconds_per_pair_flop_ = per_pair_flop;
}

void ComputeMeter::Record(const PassSample& sample) {
  constexpr double kWeight = 0.3;
  // A thread that lost its core says little about the next pass.
  constexpr double kMaxSurprise = 4;
  const MutexLock lock(mutex_);
  if (seconds_per_row_flop_ == 0 || sample.flops.total() == 0) return;
  // Each part takes the blame for the error by its share of the prediction.
  const double rows = sample.flops.rows * seconds_per_row_flop_;
  const double pairs = sample.flops.pairs * seconds_per_pair_flop_;
  const double predicted = fixed_seconds_ + rows + pairs;
  const double error = std::clamp(sample.seconds / predicted, 1 / kMaxSurprise, kMaxSurprise);
  const double step = kWeight * std::log(error) / predicted;
  fixed_seconds_ *= std::exp(step * fixed_seconds_);
  seconds_per_row_flop_ *= std::exp(step * rows);
  seconds_per_pair_flop_ *= std::exp(step * pairs);
}

PassCosts ComputeMeter::costs() const {
  const MutexLock lock(mutex_);
  PassCosts costs = {fixed_seconds_, history_flops_, candidate_flops_};
  for (ComputeCost* const cost : {&costs.history, &costs.candidate}) {
    cost->seconds_per_token *= seconds_per_row_flop_;
    cost->restore_seconds_per_token *= seconds_per_row_flop_;
    cost->seconds_per_token_pair *= seconds_per_pair_flop_;
  }
  return costs;
}

}  // namespace reckv
