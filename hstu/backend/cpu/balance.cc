#include "hstu/backend/cpu/balance.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace reckv::cpu {
namespace {

// A channel is taken to reach this many standard deviations from its mean.
constexpr float kDeviations = 3;
// SiLU gives nothing below this.
constexpr float kLeastSilu = -0.28F;
// A product is balanced if that divides its error by at least this.
constexpr double kLeastBenefit = 4;
// A channel of V is an outlier at so many times the median of its head.
constexpr float kOutlierValue = 16;

void Widen(const Kernels& kernels, const Tensor& weight, int64_t output, std::span<float> row) {
  std::ranges::fill(row, 0.0F);
  kernels.add_scaled(weight.dtype, weight.row(output), 1, static_cast<int>(row.size()), row.data());
}

// The matrices have the same columns.
std::vector<double> ColumnSquares(const Kernels& kernels, std::span<const Tensor> weights) {
  std::vector<double> squares(weights.front().columns);
  std::vector<float> row(squares.size());
  for (const Tensor& weight : weights) {
    for (int64_t output = 0; output < weight.rows; ++output) {
      Widen(kernels, weight, output, row);
      for (size_t k = 0; k < row.size(); ++k) squares[k] += double{row[k]} * row[k];
    }
  }
  return squares;
}

// How large each channel of U, V, Q and K gets, if the normed channels of x are independent.
std::vector<float> UvqkSizes(const Kernels& kernels, ThreadPool& pool, const ModelConfig& config,
                             const LayerWeights& layer) {
  const Tensor& weight = layer.uvqk.weight;
  const int hidden = config.hidden_size;
  const std::vector<float> scale = layer.input_norm.weight.FloatsOr(hidden, 1);
  const std::vector<float> shift = layer.input_norm.bias.FloatsOr(hidden, 0);
  const std::vector<float> bias = layer.uvqk.bias.FloatsOr(weight.rows, 0);
  std::vector<float> sizes(weight.rows);
  std::vector<float> scratch(Matrix::StrideFor(hidden) * pool.threads());
  const Matrix rows = {scratch.data(), Matrix::StrideFor(hidden)};
  constexpr double kCostPerElement = 16;
  pool.For(weight.rows, kCostPerElement * weight.rows * hidden,
           [&](int64_t output, int thread_index) {
             const std::span<float> row(rows.row(thread_index), hidden);
             const auto dot = [&](const float* other) {
               return kernels.dot(DType::kFp32, std::as_bytes(row).data(), other, hidden);
             };
             Widen(kernels, weight, output, row);
             float mean = dot(shift.data()) + bias[output];
             if (!config.form.silu_only_on_u || output < config.attention_width())
               mean = std::max(mean, kLeastSilu);
             for (int k = 0; k < hidden; ++k) row[k] *= scale[k];
             sizes[output] = std::abs(mean) + kDeviations * std::sqrt(dot(row.data()));
           });
  return sizes;
}

// The power of two at or below `ratio`, within limits that keep squares in a float's range.
float PowerOfTwo(double ratio) {
  return std::isnan(ratio) ? 1 : std::ldexp(1.0F, std::ilogb(std::clamp(ratio, 0x1p-20, 0x1p20)));
}

// Sets the gains that multiply a row with channels of sizes `one`, and divide one of sizes `other`,
// if they are worth it. The error of the rows' product grows with the product of their norms, which
// is least when each channel has the same size in both.
void BalanceProduct(std::span<const float> one, std::span<const float> other, float* gains) {
  const auto dot = [](std::span<const float> a, std::span<const float> b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                              std::multiplies<double>());
  };
  if (std::sqrt(dot(one, one) * dot(other, other)) <= kLeastBenefit * dot(one, other)) return;
  for (size_t k = 0; k < one.size(); ++k)
    gains[k] = PowerOfTwo(std::sqrt(double{other[k]} / one[k]));
}

// Sets the gains that bring a head's outliers down to its median, since V is scaled by its peak.
void BalanceValues(std::span<const float> sizes, float* gains) {
  std::vector<float> sorted;
  std::ranges::copy_if(sizes, std::back_inserter(sorted), [](float size) { return size > 0; });
  if (sorted.empty()) return;
  std::ranges::sort(sorted);
  const float median = sorted[sorted.size() / 2];
  for (size_t k = 0; k < sizes.size(); ++k) {
    if (sizes[k] >= kOutlierValue * median) gains[k] = PowerOfTwo(median / sizes[k]);
  }
}

// How large each input of the projection gets, given the sizes of U and V.
std::vector<float> ProjectedSizes(const ModelConfig& config, const Affine& output_norm,
                                  std::span<const float> u, std::span<const float> v) {
  std::vector<float> sizes;
  if (config.form.concat_output) {
    sizes.assign(u.begin(), u.end());
    sizes.insert(sizes.end(), v.begin(), v.end());
  }
  const std::vector<float> scale = output_norm.weight.FloatsOr(u.size(), 1);
  const std::vector<float> shift = output_norm.bias.FloatsOr(u.size(), 0);
  for (size_t k = 0; k < u.size(); ++k)
    sizes.push_back(u[k] * (std::abs(scale[k]) + std::abs(shift[k])));
  return sizes;
}

}  // namespace

// The error grows with the product of the two rows' norms, which is least when each channel has
// the same ratio of activation to weight. Channels within four times the median ratio stay as they
// are.
std::vector<float> BalanceChannels(const Kernels& kernels, std::span<const Tensor> weights,
                                   std::span<float> scale, std::span<float> shift) {
  const size_t channels = scale.size();
  const std::vector<double> weight_squares = ColumnSquares(kernels, weights);
  std::vector<int> exponents(channels);  // Of the squared ratio.
  for (size_t k = 0; k < channels; ++k) {
    const double ratio =
        (double{scale[k]} * scale[k] + double{shift[k]} * shift[k]) / weight_squares[k];
    exponents[k] = std::isnan(ratio) ? 0 : std::ilogb(std::clamp(ratio, 0x1p-60, 0x1p60));
  }
  std::vector<int> sorted = exponents;
  std::ranges::sort(sorted);

  std::vector<float> factors(channels);
  for (size_t k = 0; k < channels; ++k) {
    factors[k] = std::ldexp(1.0F, (exponents[k] - sorted[channels / 2]) / 4);
    scale[k] /= factors[k];
    shift[k] /= factors[k];
  }
  return factors;
}

LayerBalance BalanceLayer(const Kernels& kernels, ThreadPool& pool, const ModelConfig& config,
                          const LayerWeights& layer, std::vector<float>& proj_factors) {
  using enum Quarter;
  const size_t width = config.attention_width();
  const std::vector<float> sizes = UvqkSizes(kernels, pool, config, layer);
  const auto quarter = [&](Quarter part) {
    return std::span(sizes).subspan(static_cast<size_t>(part) * width, width);
  };
  const std::vector<float> ones(width + kMaxPanelColumns, 1);
  LayerBalance balance = {ones, ones, std::vector<float>(layer.proj.columns, 1)};
  for (size_t first = 0; first < width; first += config.head_dim) {
    const auto head = [&](Quarter part) { return quarter(part).subspan(first, config.head_dim); };
    BalanceProduct(head(kK), head(kQ), &balance.keys[first]);
    BalanceValues(head(kV), &balance.values[first]);
  }

  proj_factors.resize(layer.proj.columns, 1);
  std::vector<float> inputs = ProjectedSizes(config, layer.output_norm, quarter(kU), quarter(kV));
  std::vector<float> weights;
  for (const double squares : ColumnSquares(kernels, {&layer.proj, 1})) {
    const size_t k = weights.size();
    inputs[k] /= proj_factors[k];
    weights.push_back(static_cast<float>(std::sqrt(squares)) * proj_factors[k]);
  }
  BalanceProduct(inputs, weights, balance.projection.data());
  for (size_t k = 0; k < proj_factors.size(); ++k) proj_factors[k] /= balance.projection[k];

  for (std::vector<float>* gains : {&balance.keys, &balance.values, &balance.projection}) {
    if (std::ranges::all_of(*gains, [](float gain) { return gain == 1; })) gains->clear();
  }
  return balance;
}

}  // namespace reckv::cpu
