#include <new>

#include "base/status.h"
#include "hstu/model_files.h"
#include "hstu/ranker.h"
#include "reckv/hstu.h"

namespace reckv {
namespace {

// Large buffers report their own failure. This catches the small ones.
template <typename Function>
auto CatchingBadAlloc(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (const std::bad_alloc&) {
    return ResourceExhausted("out of memory; use smaller batches or smaller cache tiers");
  }
}

}  // namespace

Result<Model> Model::Load(const std::filesystem::path& folder, const Options& options) {
  return CatchingBadAlloc([&]() -> Result<Model> {
    RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
    return Ranker::MakeModel(std::move(weights), options);
  });
}

const KvLayout& Model::kv_layout() const { return ranker_->kv_layout(); }
int Model::num_outputs() const { return ranker_->config().head_sizes.back(); }
const std::string& Model::device() const { return ranker_->device_name_; }

Result<std::vector<Answer>> Model::forward_with_kvcache(std::span<const Request> batch,
                                                        KvCache& cache) const {
  return CatchingBadAlloc([&] { return ranker_->Forward(batch, &cache); });
}

Status Model::Prefetch(const Request& request, KvCache& cache) const {
  return CatchingBadAlloc([&] { return ranker_->Prefetch(request, cache); });
}

Result<std::vector<Answer>> Model::forward_nokvcache(std::span<const Request> batch) const {
  return CatchingBadAlloc([&] { return ranker_->Forward(batch, nullptr); });
}

}  // namespace reckv
