#include "hstu/input/vector_request.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/hash.h"
#include "base/status.h"
#include "hstu/input/request_rows.h"
#include "hstu/input/request_times.h"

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

Status CheckStackRequest(const ModelConfig& config, const DeviceChoice& devices,
                         const StackRequest& given) {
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
  if (config.uses_time())
    RECKV_RETURN_IF_ERROR(CheckTimes(history.rows, given.timestamps, given.time));
  return given.cuda_device < 0 ? Status() : CheckGpuMemory(config, devices, given);
}

// Takes the hashes of rows on a GPU from the front of `gpu_hashes`.
std::vector<uint64_t> KeysOf(const ModelConfig& config, const StackRequest& given,
                             std::span<const uint64_t>& gpu_hashes) {
  const Vectors& history = given.history;
  std::vector<uint64_t> keys(history.rows);
  if (!given.keys.empty()) {
    std::ranges::copy(given.keys, keys.begin());
  } else if (given.cuda_device >= 0) {
    std::copy_n(gpu_hashes.begin(), history.rows, keys.begin());
    gpu_hashes = gpu_hashes.subspan(history.rows);
  } else {
    const size_t row_bytes = config.hidden_size * ElementBytes(history.dtype);
    for (int64_t row = 0; row < history.rows; ++row) {
      keys[row] =
          Hash64({RowOf(config, history, row), row_bytes}, static_cast<uint64_t>(history.dtype));
    }
  }
  // Every block's key follows from the first token's. Layer 0's K and V know no divisor.
  const float factor = config.attention_factor(given.scaling_seqlen);
  if (history.rows > 0 && config.num_layers > 1 && factor != config.attention_factor(0))
    keys[0] = Hash64(std::as_bytes(std::span(keys).first(1)), std::bit_cast<uint32_t>(factor));
  return keys;
}

}  // namespace

PreparedRequest TrustVectors(const ModelConfig& config, const StackRequest& given) {
  const bool on_gpu = given.cuda_device >= 0;
  VectorInputs vectors = {given.history, given.candidates, given.scaling_seqlen, on_gpu,
                          on_gpu ? given.states : nullptr};
  if (given.candidates.rows == 0) {
    const int64_t last = --vectors.history.rows;
    vectors.candidates = {RowOf(config, given.history, last), 1, given.history.dtype};
  }
  PreparedRequest prepared = {.user = given.user,
                              .inputs = vectors,
                              .history_tokens = static_cast<int32_t>(vectors.history.rows),
                              .candidates = static_cast<size_t>(vectors.candidates.rows),
                              .last_token_is_candidate = given.candidates.rows == 0,
                              .outputs_wanted = vectors.gpu_states == nullptr};
  SetTimes(config, given.timestamps, given.time, prepared);
  return prepared;
}

Result<std::vector<PreparedRequest>> PrepareVectors(const ModelConfig& config,
                                                    const DeviceChoice& devices, Backend& backend,
                                                    std::span<const StackRequest> batch,
                                                    bool for_cache, Stream stream) {
  std::vector<PreparedRequest> prepared;
  prepared.reserve(batch.size());
  std::vector<Vectors> hashed_on_gpu;
  bool uses_gpu = false;
  for (const StackRequest& given : batch) {
    if (const Status status = CheckStackRequest(config, devices, given); !status.ok())
      return AtRequest(status, prepared.size(), batch.size());
    prepared.push_back(TrustVectors(config, given));
    if (given.cuda_device < 0) continue;
    uses_gpu = true;
    if (for_cache && given.keys.empty()) hashed_on_gpu.push_back(given.history);
  }
  std::vector<uint64_t> gpu_hashes;
  if (uses_gpu) {  // The call also waits for `stream`, so it is made even with nothing to hash.
    RECKV_ASSIGN_OR_RETURN(gpu_hashes, backend.HashRows(hashed_on_gpu, stream));
  }
  std::span<const uint64_t> unused = gpu_hashes;
  for (size_t i = 0; for_cache && i < batch.size(); ++i)
    prepared[i].cache_tokens = CacheTokens(config, prepared[i], KeysOf(config, batch[i], unused));
  return prepared;
}

}  // namespace reckv
