// The forward pass on one backend, with no Model above it.
#pragma once

#include <span>
#include <vector>

#include "base/status.h"
#include "hstu/input/id_request.h"
#include "hstu/run/runner.h"

namespace reckv {

// Gives each answer its request's outputs as `logits`.
inline Status ForwardUncached(const Weights& weights, Backend& backend,
                              std::span<const Request> batch, std::span<Answer> answers) {
  std::vector<PreparedRequest> requests;
  for (const Request& request : batch) requests.push_back(TrustIds(weights.config, request));
  RECKV_RETURN_IF_ERROR(Runner(weights, {&backend}).RunUncached(requests));
  for (size_t i = 0; i < batch.size(); ++i)
    answers[i] = {.logits = std::move(requests[i].outputs), .tokens = requests[i].sources};
  return {};
}

// Computes some of a history into `pages`, and then its candidates. `plan` must outlive `pass`.
inline Result<std::vector<float>> ForwardInPages(const Weights& weights, const Request& request,
                                                 TokenRange compute, std::span<const int32_t> pages,
                                                 const PagePool& pool, Pass& pass, PassPlan& plan,
                                                 PageSource* waits_for = nullptr) {
  PreparedRequest prepared = TrustIds(weights.config, request);
  const RequestWork work = {&prepared, {&compute, 1}, pages};
  plan = MakePassPlan(weights, {&work, 1});
  RECKV_RETURN_IF_ERROR(RunPass(weights.config, {&work, 1}, plan, pool, pass, waits_for).status());
  return std::move(prepared.outputs);
}

}  // namespace reckv
