// The forward pass, for any device. Requests have passed CheckRequest, and there is an answer for
// each.
#pragma once

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "hstu/backend/backend.h"
#include "hstu/run/pass_plan.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"

namespace reckv {

enum class PassEnd : uint8_t { kDone, kReplan };

// Waits for one layer of the cached pages, as Step::WaitLayer does.
using LayerWait = absl::FunctionRef<Result<LayerPages>(int layer)>;

// Computes `batch` and fills in its logits, unless a wait asks for a replan. `wait` is null if
// every page is in place. `plan` is where the pass keeps its rows, and must outlive `pass`.
// Only a pass that waits may have pages to restore.
Result<PassEnd> RunPass(const Weights& weights, std::span<const RequestWork> batch,
                        const PagePool& pool, const LayerWait* wait, Pass& pass, PassPlan& plan,
                        InputsWork* inputs = nullptr);

// Computes every token, in pages of the pass's own. A `wait` only gets a turn between the layers.
Status ForwardUncached(const Weights& weights, Backend& backend,
                       std::span<const HistoryGroup> batch, uint64_t max_pass_bytes = kMaxPassBytes,
                       const LayerWait* wait = nullptr);

}  // namespace reckv
