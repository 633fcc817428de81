// The test that a version must pass before it gets traffic.
#pragma once

#include "reckv/hstu.h"

namespace reckv::serving {

// A small cache in memory, with the device and the codec of the one that `served` describes.
Result<KvCache> OpenProbeCache(const Options& served, const KvLayout& layout);

// Scores made-up requests, and fails unless every score is finite. Unless `cache` is null, hits
// from its gpu tier and from its host tier must also give the uncached scores.
Status ProbeModel(const Model& model, KvCache* cache);

}  // namespace reckv::serving
