// The model's arithmetic in plain float64, sharing no code with the forward pass.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "hstu/weights.h"
#include "reckv/hstu.h"

namespace reckv {
namespace reference {

using Row = std::vector<double>;

inline double Silu(double x) { return x / (1 + std::exp(-x)); }

inline double Rounded(DType dtype, double value) {
  std::byte bytes[sizeof(float)];
  StoreElement(dtype, static_cast<float>(value), bytes, 0);
  return LoadElement(dtype, bytes, 0);
}

inline Row Linear(const Affine& layer, const Row& input) {
  Row output(layer.weight.rows);
  for (int64_t i = 0; i < layer.weight.rows; ++i) {
    double sum = layer.bias.present() ? layer.bias.at(0, i) : 0;
    for (int64_t k = 0; k < layer.weight.columns; ++k) sum += layer.weight.at(i, k) * input[k];
    output[i] = sum;
  }
  return output;
}

inline Row LayerNorm(const Affine& norm, double epsilon, Row row) {
  double mean = 0;
  double variance = 0;
  for (const double value : row) mean += value / row.size();
  for (const double value : row) variance += (value - mean) * (value - mean) / row.size();
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    row[i] = (row[i] - mean) / std::sqrt(variance + epsilon);
    if (norm.weight.present()) row[i] = row[i] * norm.weight.at(0, i) + norm.bias.at(0, i);
  }
  return row;
}

// Every token's input, the history first. `history` gets its length.
inline std::vector<Row> Embed(const Weights& weights, const Request& request, size_t& history) {
  const ModelConfig& config = weights.config;
  std::vector<Row> x;
  const auto add = [&](size_t table, int64_t id) {
    Row& row = x.emplace_back(config.hidden_size);
    const int64_t source = weights.id_tables[table].RowOfId(id);
    for (int i = 0; source >= 0 && i < config.hidden_size; ++i) {
      row[i] = weights.embeddings[table].at(source, i);
    }
  };
  const size_t items = config.context_tables.size();
  for (size_t table = 0; table < items; ++table) add(table, request.context[table]);
  for (size_t event = 0; event < request.items.size(); ++event) {
    add(items, request.items[event]);
    if (config.action_table) add(items + 1, request.actions[event]);
  }
  history = x.size();
  for (const int64_t id : request.candidates) add(items, id);

  for (size_t token = 0; config.position_buckets > 0 && token < x.size(); ++token) {
    const auto position = std::min<int64_t>(std::min(token, history), config.position_buckets - 1);
    for (int i = 0; i < config.hidden_size; ++i) {
      x[token][i] = x[token][i] * std::sqrt(config.hidden_size) + weights.positions.at(position, i);
    }
  }
  return x;
}

inline void ApplyLayer(const ModelConfig& config, const LayerWeights& layer, size_t history,
                       std::vector<Row>& x) {
  const int width = config.attention_width();
  const int v = width;
  const int q = 2 * width;
  const int k = 3 * width;
  std::vector<Row> uvqk;
  for (const Row& input : x) {
    Row& row = uvqk.emplace_back(
        Linear(layer.uvqk, LayerNorm(layer.input_norm, config.layernorm_epsilon, input)));
    for (double& value : row) value = Silu(value);
    for (int i = 0; i < width; ++i) {
      row[v + i] = Rounded(config.dtype, row[v + i]);
      row[k + i] = Rounded(config.dtype, row[k + i]);
    }
  }
  for (size_t token = 0; token < x.size(); ++token) {
    Row sum(width);
    for (size_t other = 0; other <= token; ++other) {
      if (other >= history && other != token) continue;
      for (int head = 0; head < width; head += config.head_dim) {
        const int end = head + config.head_dim;
        double score = 0;
        for (int i = head; i < end; ++i) score += uvqk[token][q + i] * uvqk[other][k + i];
        score = Silu(score / std::sqrt(config.head_dim)) / config.scaling_seqlen;
        for (int i = head; i < end; ++i) sum[i] += score * uvqk[other][v + i];
      }
    }
    Row gated = LayerNorm(layer.output_norm, config.layernorm_epsilon, sum);
    for (int i = 0; i < width; ++i) gated[i] *= uvqk[token][i];
    const Row y = Linear({.weight = layer.proj}, gated);
    for (size_t i = 0; i < y.size(); ++i) x[token][i] = (config.residual ? x[token][i] : 0) + y[i];
  }
}

inline Row Head(const Weights& weights, Row row) {
  double squares = 0;
  for (const double value : row) squares += value * value;
  for (double& value : row) value /= std::max(std::sqrt(squares), 1e-6);
  for (const Affine& layer : weights.head) {
    row = Linear(layer, row);
    if (&layer == &weights.head.back()) break;
    for (double& value : row) {
      value = weights.config.head_activation == Activation::kRelu
                  ? std::max(value, 0.0)
                  : value * (1 + std::erf(value / std::sqrt(2.0))) / 2;
    }
  }
  return row;
}

}  // namespace reference

// [candidates][outputs]
inline std::vector<double> ReferenceLogits(const Weights& weights, const Request& request) {
  size_t history = 0;
  std::vector<reference::Row> x = reference::Embed(weights, request, history);
  for (const LayerWeights& layer : weights.layers) {
    reference::ApplyLayer(weights.config, layer, history, x);
  }
  std::vector<double> logits;
  for (size_t token = history; token < x.size(); ++token) {
    for (const double logit : reference::Head(weights, x[token])) logits.push_back(logit);
  }
  return logits;
}

}  // namespace reckv
