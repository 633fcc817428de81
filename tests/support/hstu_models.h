// Models and requests for tests, and ways to compare logits.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "hstu/model.h"
#include "hstu/weights/random_weights.h"
#include "reckv/hstu.h"

namespace reckv {

// The default model at a size that runs in a millisecond. Give it to RandomWeights.
inline ModelConfig SmallModelConfig(DType dtype, int hidden_size, int num_heads, int head_dim) {
  ModelConfig config = DefaultModelConfig();
  config.dtype = dtype;
  config.hidden_size = hidden_size;
  config.num_layers = 2;
  config.num_heads = num_heads;
  config.head_dim = head_dim;
  config.scaling_seqlen = 16;
  config.head_sizes = {9, 2};
  return config;
}

inline const Weights& WeightsOf(const Model& model) {
  return ModelCore::Of(model)->loaded().weights();
}

inline int32_t HistoryTokens(const Request& request) {
  return static_cast<int32_t>(request.context.size() + request.items.size() +
                              request.actions.size());
}

inline int64_t RandomId(const IdTable& table, std::mt19937_64& random) {
  return table.IdOfRow(static_cast<int64_t>(random() % table.rows()));
}

inline void AppendEvents(const Weights& weights, int events, std::mt19937_64& random,
                         Request& request) {
  const IdTable& items = weights.id_tables[weights.config.context_tables.size()];
  for (int event = 0; event < events; ++event) {
    request.items.push_back(RandomId(items, random));
    if (weights.config.uses_time()) {
      const int64_t last = request.timestamps.empty() ? 1'700'000'000 : request.timestamps.back();
      request.timestamps.push_back(last + static_cast<int64_t>(random() % 50) - 5);
    }
    if (!weights.config.action_table) continue;
    request.actions.push_back(RandomId(weights.id_tables.back(), random));
  }
}

inline Request RandomRequest(const Weights& weights, int events, int candidates,
                             std::mt19937_64& random) {
  Request request{.user = static_cast<UserId>(random() >> 1)};
  const size_t items = weights.config.context_tables.size();
  for (size_t table = 0; table < items; ++table) {
    request.context.push_back(RandomId(weights.id_tables[table], random));
  }
  AppendEvents(weights, events, random, request);
  for (int i = 0; i < candidates; ++i) {
    request.candidates.push_back(RandomId(weights.id_tables[items], random));
  }
  return request;
}

// How far the CPU's logits may be from float64's. Rounding K and V sets it, or else int16.
constexpr double CpuTolerance(DType dtype, CpuMath math = CpuMath::kAuto) {
  if (dtype == DType::kFp32) return math == CpuMath::kInt16 ? 0.002 : 2e-4;
  return dtype == DType::kFp16 ? 0.005 : 0.03;
}

// `what` names one of the values in a failure's message.
template <typename Expected>
testing::AssertionResult ValuesNear(const char* what, const std::vector<float>& values,
                                    const std::vector<Expected>& expected, double tolerance) {
  if (values.size() != expected.size()) {
    return testing::AssertionFailure()
           << values.size() << " " << what << "s, not " << expected.size();
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::abs(values[i] - expected[i]) <= tolerance) continue;
    return testing::AssertionFailure()
           << what << " " << i << " is " << values[i] << ", off by " << values[i] - expected[i];
  }
  return testing::AssertionSuccess();
}

template <typename Expected>
testing::AssertionResult LogitsNear(const std::vector<float>& logits,
                                    const std::vector<Expected>& expected, double tolerance) {
  return ValuesNear("logit", logits, expected, tolerance);
}

template <typename Expected>
testing::AssertionResult StatesNear(const std::vector<float>& states,
                                    const std::vector<Expected>& expected, double tolerance) {
  return ValuesNear("state element", states, expected, tolerance);
}

// A NaN is identical to nothing.
inline testing::AssertionResult LogitsIdentical(const std::vector<float>& logits,
                                                const std::vector<float>& expected) {
  return LogitsNear(logits, expected, 0);
}

inline testing::AssertionResult StatesIdentical(const std::vector<float>& states,
                                                const std::vector<float>& expected) {
  return StatesNear(states, expected, 0);
}

}  // namespace reckv
