// Prices every stage of a request for the queue, before and after it has a step.
#pragma once

#include <span>

#include "absl/container/inlined_vector.h"
#include "hstu/model.h"
#include "reckv/kv_cache.h"
#include "serving/queue/request_queue.h"

namespace reckv::serving {

class Pricer {
 public:
  using Sources = absl::InlinedVector<Source, 256>;

  // Borrows the model. `cache` may be null.
  Pricer(const ModelCore& model, const KvCache* cache, const Options& options);

  // Fills in all but `id` and `deadline`. Without `blocks`, the request will run uncached.
  RequestQueue::Arrival AtArrival(const PreparedRequest& request,
                                  std::span<const BlockPresence> blocks) const;
  // Prices the pass alone. Without a `plan`, the request runs uncached.
  RequestCost OfStep(const PreparedRequest& request, const Plan* plan) const;

  int32_t page_size() const { return page_size_; }
  // Where a history would get each of its blocks, if it loaded all that it could.
  Sources SourcesOf(std::span<const BlockPresence> blocks) const;
  int32_t CachedTokens(const Sources& sources) const;
  Affinity AffinityOf(std::span<const BlockPresence> blocks) const;

 private:
  // `sources` has one for each of the history's first pages. The rest is computed.
  RequestCost PricePass(const PassCosts& costs, const PreparedRequest& request,
                        std::span<const Source> sources) const;
  void PriceFinish(const PreparedRequest& request, RequestCost& cost) const;

  const ModelCore& model_;
  const Runner& runner_;
  const int32_t page_size_;
  const double batch_tokens_;
  const double audit_share_;
  const bool restores_;
  const bool may_recompute_;
  const bool has_remote_;
  const bool shares_prefixes_;
};

}  // namespace reckv::serving
