// The test that a version must pass before it gets traffic.
#pragma once

#include "reckv/hstu.h"

namespace reckv::serving {

// Scores a made-up history of about two blocks, and fails unless every score is finite. If the
// model is to be `cached`, a hit must also give the uncached scores. The probe opens a small cache
// of its own for that, so it leaves nothing in the one that `options` describe.
Status ProbeModel(const Model& model, const Options& options, bool cached);

}  // namespace reckv::serving
