// Prices a request for the queue, before and after it has a step.
#pragma once

#include <span>

#include "hstu/run/runner.h"
#include "reckv/kv_cache.h"
#include "serving/request_queue.h"

namespace reckv::serving {

class Pricer {
 public:
  // Borrows the runner. `cache` may be null.
  Pricer(const Runner& runner, const KvCache* cache, const Options& options);

  // With no `blocks`, it gives the cost of running uncached.
  RequestCost BeforeStep(const PreparedRequest& request,
                         std::span<const BlockPresence> blocks) const;
  RequestCost OfStep(const PreparedRequest& request, const Plan& plan) const;

 private:
  // `sources` has one for each of the history's first pages. The rest is computed.
  RequestCost Price(const PreparedRequest& request, std::span<const Source> sources) const;

  const Runner& runner_;
  const int32_t page_size_;
  const bool restores_;
  const bool may_recompute_;
  const bool has_remote_;
};

}  // namespace reckv::serving
