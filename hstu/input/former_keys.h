// The names under which releases 320eca2 and 683492f stored a model's blocks: a hash of all its
// weights, and each token's id. Nothing else knows of them.
#pragma once

#include <string>

#include "hstu/input/prepared_request.h"
#include "hstu/weights/weights.h"

namespace reckv {

class FormerKeys {
 public:
  // It borrows the weights' config. Their tables in the file must have been scanned.
  explicit FormerKeys(const Weights& weights);

  // The request has its `cache_tokens`.
  FormerName NameOf(const PreparedRequest& request) const;

 private:
  const ModelConfig& config_;
  const std::string model_version_;
};

}  // namespace reckv
