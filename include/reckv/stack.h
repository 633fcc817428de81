// An HSTU's layers alone: vectors in, hidden states out. Embedding tables, feature MLPs and heads
// stay with the caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reckv/kv_cache.h"
#include "reckv/options.h"
#include "reckv/stats.h"
#include "reckv/status.h"

namespace reckv {

struct StackRequest {
  UserId user = 0;
  Vectors history = {};
  // Each sees the history and itself. Without any, the answer is the last history token's state.
  Vectors candidates = {};
  std::span<const int64_t> timestamps = {};  // One for each history token, if the model uses time.
  std::optional<int64_t> time = {};          // The request's own; by default the last timestamp.
  // One for each history token, in place of a hash of its vector. Equal keys must mean equal
  // vectors, or a hit is wrong; Options::audit_share checks that. Timestamps are added to either.
  std::span<const uint64_t> keys = {};
  // In place of the model's divisor of attention, for layers that take it from the batch. It is
  // part of the key, so a history hits only under the divisor that it was computed with.
  float scaling_seqlen = 0;
  // If set, the states are written here and not to the answer.
  float* states = nullptr;
  // Where `history`, `candidates` and `states` are: -1 for host memory, or the stack's one GPU.
  int cuda_device = -1;
};

struct StackAnswer {
  std::vector<float> states;  // [candidates, or 1][hidden_size]
  TokenCounts tokens;
};

class LoadedModel;
struct Weights;

// Any number of threads may share a stack.
class Stack {
 public:
  // Opens a model folder of the kind "stack", as Model::Load does the others.
  static Result<Stack> Load(const std::filesystem::path& folder, const Options& options = {});

  Stack(Stack&&) noexcept = default;
  Stack& operator=(Stack&&) noexcept = default;

  const KvLayout& kv_layout() const;
  int hidden_size() const;
  // Where it runs: "cpu", or "cuda:" and the ordinals.
  const std::string& device() const;
  ModelStats Stats() const;

  // One answer for each request, or an error for the whole batch. A null `cache` computes it all.
  // Memory on a GPU is used after the work that `stream` has been given, and is done with on
  // return.
  Result<std::vector<StackAnswer>> Forward(std::span<const StackRequest> batch, KvCache* cache,
                                           Stream stream = nullptr) const;

 private:
  friend Result<Stack> MakeStack(Weights weights, const Options& options);
  explicit Stack(std::shared_ptr<LoadedModel> loaded) : loaded_(std::move(loaded)) {}

  std::shared_ptr<LoadedModel> loaded_;
};

}  // namespace reckv
