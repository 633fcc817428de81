// Learns how to make a model's requests from the parameters of its config on a server.
#pragma once

#include "benchmarks/server/remote_model.h"
#include "benchmarks/settings/settings.h"
#include "hstu/weights/weights.h"

namespace reckv::bench {

// Takes over the server's options that decide what hits and how it scores, unless `settings` name
// their own. Without --model-dir it also replaces `weights` with the server's features, tables and
// limits; the sizes of the layers stay unknown. It fails if the workload needs more than that.
Status AdoptToldShape(const ModelFacts& facts, Settings& settings, Weights& weights);

}  // namespace reckv::bench
