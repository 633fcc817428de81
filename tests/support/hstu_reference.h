// The model's arithmetic in plain float64, sharing no code with the forward pass.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "hstu/weights/weights.h"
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

inline int64_t Bucket(const std::vector<int64_t>& bounds, int64_t seconds) {
  return std::ranges::count_if(bounds, [&](int64_t bound) { return bound <= seconds; });
}

struct Token {
  Row x;
  int64_t position;
  int64_t time;
  int64_t next_time;
};

// The history, then the candidates. `history` gets the length of the first.
inline std::vector<Token> Embed(const Weights& weights, const Request& request, size_t& history) {
  const ModelConfig& config = weights.config;
  std::vector<int64_t> times = request.timestamps;
  const int64_t now = request.time.value_or(times.empty() ? 0 : times.back());
  times.resize(request.items.size() + 2, now);

  std::vector<Token> tokens;
  history = request.context.size() + request.items.size() + request.actions.size();
  const auto add = [&](size_t table, int64_t id, size_t event) {
    const auto position = static_cast<int64_t>(std::min(tokens.size(), history));
    Row row(config.hidden_size);
    const int64_t source = weights.id_tables[table].RowOfId(id);
    const int64_t place = std::min<int64_t>(
        config.positions_from_end ? history - position : position, config.position_buckets - 1);
    const int64_t age = Bucket(config.age_buckets, std::max<int64_t>(now - times[event], 0));
    for (int i = 0; i < config.hidden_size; ++i) {
      if (source >= 0) row[i] = weights.embeddings[table].at(source, i);
      row[i] *= config.embedding_scale > 0 ? config.embedding_scale
                : place >= 0               ? std::sqrt(config.hidden_size)
                                           : 1;
      if (place >= 0) row[i] += weights.positions.at(place, i);
      if (weights.ages.present()) row[i] += weights.ages.at(age, i);
    }
    tokens.push_back({row, position, times[event], times[event + 1]});
  };
  const size_t items = config.context_tables.size();
  for (size_t table = 0; table < items; ++table) add(table, request.context[table], 0);
  for (size_t event = 0; event < request.items.size(); ++event) {
    add(items, request.items[event], event);
    if (config.action_table) add(items + 1, request.actions[event], event);
  }
  for (const int64_t id : request.candidates) add(items, id, request.items.size());
  return tokens;
}

inline double PairBias(const LayerForm& form, const LayerWeights& layer, int head,
                       const Token& query, const Token& key) {
  const auto entry = [&](const Tensor& table, int64_t column) {
    return table.present() ? table.at(head % table.rows, std::min(column, table.columns - 1)) : 0.0;
  };
  const int64_t seconds = std::abs((form.next_time ? query.next_time : query.time) - key.time);
  return entry(layer.position_bias, query.position - key.position) +
         entry(layer.time_bias, Bucket(form.time_buckets, seconds));
}

// Normalises the values that are not padding, all together or head by head.
inline Row OutputNorm(const ModelConfig& config, const Affine& norm, const Row& sum) {
  Row normed(sum.size());
  const int heads = config.form.group_norm ? 1 : config.num_heads;
  for (int first = 0; first < config.num_heads; first += heads) {
    const auto column = [&](int index) {
      return (first + index / config.value_dim()) * config.head_dim + index % config.value_dim();
    };
    Row group(static_cast<size_t>(heads) * config.value_dim());
    for (int i = 0; i < std::ssize(group); ++i) group[i] = sum[column(i)];
    group = LayerNorm({}, config.layernorm_epsilon, group);
    for (int i = 0; i < std::ssize(group); ++i) {
      normed[column(i)] = group[i] * norm.weight.at(0, column(i)) + norm.bias.at(0, column(i));
    }
  }
  return normed;
}

inline void ApplyLayer(const ModelConfig& config, const LayerWeights& layer, size_t history,
                       std::vector<Token>& tokens) {
  const LayerForm& form = config.form;
  const int width = config.attention_width();
  const int v = width;
  const int q = 2 * width;
  const int k = 3 * width;
  const double scale =
      form.attention_scale > 0 ? form.attention_scale : 1 / std::sqrt(config.head_dim);
  std::vector<Row> uvqk;
  for (const Token& token : tokens) {
    Row& row = uvqk.emplace_back(
        Linear(layer.uvqk, LayerNorm(layer.input_norm, config.layernorm_epsilon, token.x)));
    for (int i = 0; i < (form.silu_only_on_u ? width : 4 * width); ++i) row[i] = Silu(row[i]);
    for (int i = 0; i < width; ++i) {
      row[v + i] = Rounded(config.dtype, row[v + i]);
      row[k + i] = Rounded(config.dtype, row[k + i]);
    }
  }
  for (size_t token = 0; token < tokens.size(); ++token) {
    Row sum(width);
    for (size_t other = 0; other <= token; ++other) {
      if (other >= history && other != token) continue;
      if (form.window > 0 && tokens[token].position - tokens[other].position > form.window)
        continue;
      for (int head = 0; head < config.num_heads; ++head) {
        const int begin = head * config.head_dim;
        const int end = begin + config.head_dim;
        double score = 0;
        for (int i = begin; i < end; ++i) score += uvqk[token][q + i] * uvqk[other][k + i];
        score = score * scale + PairBias(form, layer, head, tokens[token], tokens[other]);
        score = Silu(score) / config.scaling_seqlen;
        for (int i = begin; i < end; ++i) sum[i] += score * uvqk[other][v + i];
      }
    }
    Row gated = OutputNorm(config, layer.output_norm, sum);
    for (int i = 0; i < width; ++i) gated[i] *= uvqk[token][i];
    if (form.concat_output) {
      gated.insert(gated.begin(), sum.begin(), sum.end());
      gated.insert(gated.begin(), uvqk[token].begin(), uvqk[token].begin() + width);
    }
    const Row y = Linear({layer.proj, layer.proj_bias}, gated);
    Row& x = tokens[token].x;
    for (size_t i = 0; i < y.size(); ++i) x[i] = (config.residual ? x[i] : 0) + y[i];
  }
}

inline Row Head(const Weights& weights, Row row) {
  double squares = 0;
  for (const double value : row) squares += value * value;
  if (!weights.config.normalize_state) return row;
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

// Gives [candidates][outputs]: logits if the model has a head, and hidden states otherwise.
inline std::vector<double> ReferenceOutputs(const Weights& weights, const Request& request) {
  size_t history = 0;
  std::vector<reference::Token> x = reference::Embed(weights, request, history);
  for (const LayerWeights& layer : weights.layers) {
    reference::ApplyLayer(weights.config, layer, history, x);
  }
  std::vector<double> outputs;
  for (size_t token = history; token < x.size(); ++token) {
    for (const double value : reference::Head(weights, x[token].x)) outputs.push_back(value);
  }
  return outputs;
}

}  // namespace reckv
