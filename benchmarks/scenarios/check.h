// What makes a sample count: the right tier served it, and its logits are right.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "benchmarks/scenarios/requests.h"
#include "reckv/hstu.h"

namespace reckv::bench {

// How far a logit may lie from no_cache's on that device.
double ToleranceOf(const Options& options, const std::string& device);

// Fails unless `tier` gave each user exactly the point's cached tokens, and the rest were computed.
// So it also fails if appended events were found in the cache. Under Restore::kAuto, any part of
// what a lower tier holds may be computed too.
Status CheckSources(std::span<const Answer> answers, std::optional<Source> tier,
                    const SweepPoint& point, Restore restore);

// The largest difference from `reference`. Fails if it is over `tolerance`, or not a number.
Result<double> CheckLogits(std::span<const Answer> answers, std::span<const Answer> reference,
                           double tolerance);

}  // namespace reckv::bench
