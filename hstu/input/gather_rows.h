// Reads a request's rows of the tables that stay in the weights file, ahead of its passes, so that
// a device does not wait for them.
#pragma once

#include <cstddef>
#include <span>

#include "base/units.h"
#include "hstu/backend/backend.h"
#include "hstu/input/prepared_request.h"
#include "hstu/weights/weights.h"

namespace reckv {

// The most that one request keeps. Its passes read any further rows themselves.
inline constexpr size_t kMaxGatheredBytes = 8 * kMiB;

// Whether a pass on `backend` would read any table's rows from the file.
bool ReadsRowsFromFile(const Weights& weights, const Backend& backend);

// Adds to `request.gathered` the rows that `backend` would read from the file for the tokens in
// `history` and for the candidates. They serve a pass on any backend. A later call reads only what
// is new, and a failed call adds nothing. No other thread may use the request meanwhile.
Status GatherRows(const Weights& weights, const Backend& backend,
                  std::span<const TokenRange> history, PreparedRequest& request);

}  // namespace reckv
