// A model's trunk: all that turns a history's embedding rows into K and V. It leaves out the
// tables, the head, the catalogue, and whatever the last layer does after its K and V.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash.h"
#include "hstu/weights/weights.h"

namespace reckv {

// A key of config.json, or a tensor.
struct TrunkPart {
  bool operator==(const TrunkPart&) const = default;

  std::string name;
  Digest digest;
};

// Two models with the same parts compute the same K and V from the same rows. The weights must
// still have their linears.
std::vector<TrunkPart> TrunkOf(const Weights& weights);

// Gives KvLayout::model_version. `label` stands for anything else that K and V depend on. Stored
// blocks are keyed by the result, so a change in how it or the parts are computed, their names
// included, empties every SSD tier.
std::string NameTrunk(std::span<const TrunkPart> parts, std::string_view label = "");

}  // namespace reckv
