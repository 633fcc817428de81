#include "reckv/stack.h"

#include <algorithm>

#include "base/bad_alloc.h"
#include "base/status.h"
#include "hstu/input/vector_request.h"
#include "hstu/model.h"
#include "hstu/weights/files/model_files.h"

namespace reckv {

Result<Stack> MakeStack(Weights weights, const Options& options) {
  if (weights.config.kind != ModelKind::kStack) {
    return InvalidArgument(
        "the model's kind is not stack, so it takes ids and not vectors; open it as a Model");
  }
  if (options.max_history_len > 0) {
    return InvalidArgument(
        "max_history_len is %d, but a stack computes what it is given; drop old events before "
        "making their vectors",
        options.max_history_len);
  }
  RECKV_ASSIGN_OR_RETURN(auto loaded, LoadedModel::Open(std::move(weights), options));
  return Stack(std::move(loaded));
}

Result<Stack> Stack::Load(const std::filesystem::path& folder, const Options& options) {
  return CatchingBadAlloc([&]() -> Result<Stack> {
    RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
    return MakeStack(std::move(weights), options);
  });
}

const KvLayout& Stack::kv_layout() const { return loaded_->kv_layout(); }
const std::string& Stack::device() const { return loaded_->device_name(); }
int Stack::hidden_size() const { return loaded_->config().hidden_size; }
ModelStats Stack::Stats() const { return loaded_->Stats(); }

Result<std::vector<StackAnswer>> Stack::Forward(std::span<const StackRequest> batch, KvCache* cache,
                                                Stream stream) const {
  return CatchingBadAlloc([&]() -> Result<std::vector<StackAnswer>> {
    const Time arrived = std::chrono::steady_clock::now();
    RECKV_ASSIGN_OR_RETURN(
        std::vector<PreparedRequest> requests,
        PrepareVectors(loaded_->config(), loaded_->runner().devices(), loaded_->first_backend(),
                       batch, cache != nullptr, stream));
    for (PreparedRequest& request : requests) {
      if (cache != nullptr) loaded_->NameHistory(*cache, request);
      request.outputs_wanted |= loaded_->audits();  // An audit compares states in host memory.
    }
    RECKV_RETURN_IF_ERROR(loaded_->Run(requests, cache, arrived));

    std::vector<StackAnswer> answers(batch.size());
    for (size_t i = 0; i < batch.size(); ++i) {
      answers[i].tokens = requests[i].sources;
      if (batch[i].states == nullptr) {
        answers[i].states = std::move(requests[i].outputs);
      } else if (batch[i].cuda_device < 0) {
        std::ranges::copy(requests[i].outputs, batch[i].states);
      }
    }
    return answers;
  });
}

}  // namespace reckv
