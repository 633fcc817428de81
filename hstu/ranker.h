// What a Model wraps: weights, a backend for each device, and the forward pass over them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "hstu/backend.h"
#include "hstu/weights.h"
#include "reckv/hstu.h"

namespace reckv {

class Ranker {
 public:
  // Model::Load, for weights that are already in memory.
  static Result<Model> MakeModel(Weights weights, const Options& options);
  static const Ranker& Of(const Model& model) { return *model.ranker_; }

  // About how much memory a batch takes besides weights and cache tiers, when it computes `rows`
  // tokens (candidates included) of requests of at most `request_rows` each. It counts the private
  // pages of an uncached pass, and knows that a huge batch runs in parts.
  static uint64_t WorkspaceBytes(const ModelConfig& config, int64_t rows, int64_t request_rows);

  const Weights& weights() const { return weights_; }
  const ModelConfig& config() const { return weights_.config; }

  // IdTable::IdOfRow gives ids that a request may use.
  const IdTable& context_ids(size_t index) const { return weights_.id_tables[index]; }
  const IdTable& item_ids() const { return weights_.id_tables[config().context_tables.size()]; }
  // Null if the model has no action table.
  const IdTable* action_ids() const {
    return config().action_table ? &weights_.id_tables.back() : nullptr;
  }

 private:
  Weights weights_;
};

}  // namespace reckv
