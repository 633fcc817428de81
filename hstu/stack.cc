#include "reckv/stack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/bad_alloc.h"
#include "base/hash.h"
#include "hstu/ranker.h"
#include "hstu/weights/files/model_files.h"

namespace reckv {
namespace {

Status CheckVectors(const char* name, const Vectors& vectors, const char* limit, int64_t most) {
  if (vectors.rows > most) {
    return InvalidArgument("%s has %d rows, over %s of %d; send fewer", name, vectors.rows, limit,
                           most);
  }
  if (vectors.rows < 0 || vectors.dtype > DType::kFp32 ||
      (vectors.rows > 0 && vectors.data == nullptr)) {
    return InvalidArgument(
        "%s is not valid; give it its data, 0 or more rows and one of the DType values", name);
  }
  return {};
}

// The kernels read four elements at a time, where the width allows it.
Status CheckGpuMemory(const ModelConfig& config, const DeviceChoice& devices,
                      const StackRequest& given) {
  if (devices.cuda_ordinals != std::vector{given.cuda_device}) {
    return InvalidArgument(
        "the vectors are on cuda:%d and the stack is on %s; load it with that one device, or give "
        "vectors in host memory",
        given.cuda_device, devices.name());
  }
  for (const Vectors& vectors : {given.history, given.candidates}) {
    const size_t bytes = ElementBytes(vectors.dtype) * (config.hidden_size % 4 == 0 ? 4 : 1);
    if (reinterpret_cast<uintptr_t>(vectors.data) % bytes != 0)
      return InvalidArgument("the vectors do not start at a multiple of %d bytes; copy them",
                             bytes);
  }
  return {};
}

Status Check(const ModelConfig& config, const DeviceChoice& devices, const StackRequest& given) {
  const Vectors& history = given.history;
  RECKV_RETURN_IF_ERROR(
      CheckVectors("history", history, "the model's max_seq_len", config.max_seq_len));
  RECKV_RETURN_IF_ERROR(CheckVectors("candidates", given.candidates, "the limit", kMaxCandidates));
  if (history.rows + given.candidates.rows == 0) {
    return InvalidArgument(
        "the request has neither history nor candidates; give at least one vector");
  }
  if (!given.keys.empty() && std::ssize(given.keys) != history.rows) {
    return InvalidArgument("keys has %d values for %d history tokens; give one for each, or none",
                           given.keys.size(), history.rows);
  }
  if (!std::isnormal(given.scaling_seqlen) ? given.scaling_seqlen != 0 : given.scaling_seqlen < 0) {
    return InvalidArgument("scaling_seqlen is %g; give a number above 0, or 0 for the model's",
                           given.scaling_seqlen);
  }
  return given.cuda_device < 0 ? Status() : CheckGpuMemory(config, devices, given);
}

// Takes the hashes of rows on a GPU from the front of `gpu_hashes`.
Request ToRequest(const ModelConfig& config, const StackRequest& given, bool hashes,
                  std::span<const uint64_t>& gpu_hashes) {
  const Vectors& history = given.history;
  Request request = {.user = given.user,
                     .items = {given.keys.begin(), given.keys.end()},
                     .candidates = std::vector<int64_t>(given.candidates.rows),
                     .timestamps = {given.timestamps.begin(), given.timestamps.end()},
                     .time = given.time};
  std::iota(request.candidates.begin(), request.candidates.end(), 0);
  request.items.resize(history.rows);
  if (hashes && given.cuda_device >= 0) {
    std::copy_n(gpu_hashes.begin(), history.rows, request.items.begin());
    gpu_hashes = gpu_hashes.subspan(history.rows);
  } else if (hashes) {
    const size_t row_bytes = config.hidden_size * ElementBytes(history.dtype);
    const auto* bytes = static_cast<const std::byte*>(history.data);
    for (int64_t& key : request.items) {
      key = static_cast<int64_t>(Hash64({bytes, row_bytes}, static_cast<uint64_t>(history.dtype)));
      bytes += row_bytes;
    }
  }
  // Every block's key follows from the first token's. Layer 0's K and V know no divisor.
  const float factor = config.attention_factor(given.scaling_seqlen);
  if (history.rows > 0 && config.num_layers > 1 && factor != config.attention_factor(0)) {
    request.items[0] = static_cast<int64_t>(
        Hash64(std::as_bytes(std::span(request.items).first(1)), std::bit_cast<uint32_t>(factor)));
  }
  return request;
}

}  // namespace

Result<Stack> Stack::Load(const std::filesystem::path& folder, const Options& options) {
  return CatchingBadAlloc([&]() -> Result<Stack> {
    RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
    return Ranker::MakeStack(std::move(weights), options);
  });
}

const KvLayout& Stack::kv_layout() const { return ranker_->kv_layout(); }
const std::string& Stack::device() const { return ranker_->device_name_; }
int Stack::hidden_size() const { return ranker_->config().hidden_size; }

Result<std::vector<StackAnswer>> Stack::Forward(std::span<const StackRequest> batch, KvCache* cache,
                                                Stream stream) const {
  return CatchingBadAlloc([&]() -> Result<std::vector<StackAnswer>> {
    const ModelConfig& config = ranker_->config();
    const auto hashes = [&](const StackRequest& given) {
      return given.keys.empty() && cache != nullptr;
    };
    std::vector<RequestVectors> vectors;
    std::vector<Vectors> hashed_on_gpu;
    for (const StackRequest& given : batch) {
      if (const Status status = Check(config, ranker_->devices_, given); !status.ok())
        return AtRequest(status, vectors.size(), batch.size());
      const bool on_gpu = given.cuda_device >= 0;
      vectors.push_back({given.history, given.candidates, given.scaling_seqlen, on_gpu,
                         on_gpu ? given.states : nullptr, ranker_->auditor_.enabled()});
      if (on_gpu && hashes(given)) hashed_on_gpu.push_back(given.history);
    }
    std::vector<uint64_t> gpu_hashes;
    if (std::ranges::any_of(vectors, &RequestVectors::on_gpu)) {
      RECKV_ASSIGN_OR_RETURN(gpu_hashes, ranker_->backends_[0]->HashRows(hashed_on_gpu, stream));
    }
    std::span<const uint64_t> unused = gpu_hashes;
    std::vector<Request> requests;
    requests.reserve(batch.size());
    for (const StackRequest& given : batch)
      requests.push_back(ToRequest(config, given, hashes(given), unused));

    RECKV_ASSIGN_OR_RETURN(std::vector<Answer> answers, ranker_->Forward(requests, cache, vectors));
    std::vector<StackAnswer> states(batch.size());
    for (size_t i = 0; i < batch.size(); ++i) {
      states[i].tokens = answers[i].tokens;
      if (batch[i].states == nullptr) {
        states[i].states = std::move(answers[i].logits);
      } else if (!vectors[i].on_gpu) {
        std::ranges::copy(answers[i].logits, batch[i].states);
      }
    }
    return states;
  });
}

}  // namespace reckv
