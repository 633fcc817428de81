// The plain types that the cache, the model and their kernels share.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace reckv {

using UserId = int64_t;
// A cudaStream_t. The CPU device ignores it.
using Stream = void*;

enum class DType : uint8_t { kBf16, kFp16, kFp32 };
// Indexed by DType. The names are stored in files and hashed into keys, so they never change.
inline constexpr std::array<const char*, 3> kDTypeNames = {"bf16", "fp16", "fp32"};
constexpr const char* NameOf(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }
constexpr size_t ElementBytes(DType dtype) { return dtype == DType::kFp32 ? 4 : 2; }

// The row from which a layer projects one token's K and V. The `inputs` codecs store it in their
// place. docs/embedding.md has the protocol, and docs/internals/formats.md the bytes.
struct LayerInputs {
  enum class Type : uint8_t { kLikeKv, kFp32, kInt16 };

  int width = 0;  // 0 if the model cannot restore K and V from them.
  Type type = Type::kLikeKv;

  bool operator==(const LayerInputs&) const = default;
};

// What the cache must know of a model.
struct KvLayout {
  int num_layers = 0;
  int num_heads = 0;
  int head_dim = 0;
  DType dtype = DType::kBf16;
  // Names the weights. It and Options::model_version both go into every key, and one is required.
  std::string model_version;
  // Names the code that turns weights and tokens into K and V. Raise it with every correction that
  // changes them, and blocks computed the old way miss.
  uint32_t arithmetic_version = 0;
  LayerInputs inputs = {};

  // Whether they have the same K and V, whatever their `inputs`.
  bool operator==(const KvLayout& other) const {
    return num_layers == other.num_layers && num_heads == other.num_heads &&
           head_dim == other.head_dim && dtype == other.dtype &&
           model_version == other.model_version && arithmetic_version == other.arithmetic_version;
  }
};

// Keeps the keys of one history's blocks from call to call, so that a Peek and a Begin hash its
// tokens only once. The tokens must not change meanwhile. Use it from one thread at a time.
class HistoryKeys {
  friend class BlockKeys;
  struct Hashed;
  std::shared_ptr<const Hashed> hashed_;
};

// What a history was called before its caller changed how it names weights or tokens.
struct FormerName {
  std::string model_version;     // As KvLayout::model_version was. Empty if there is no such name.
  std::vector<uint64_t> tokens;  // One for each of History::tokens.
};

struct History {
  UserId user = 0;                   // The owner of the blocks that this history adds.
  std::span<const uint64_t> tokens;  // The tokens are opaque, and read only during the call.
  // For the statistics alone: further requests that will read this history's pages, as gpu hits.
  uint32_t repeats = 0;
  // A token attends to at most so many before it; 0 is all. Blocks that no computed token or
  // candidate will read are then neither loaded nor computed, nor counted in Plan::tokens.
  int32_t window = 0;
  HistoryKeys* keys = nullptr;  // Optional. The first call that is given it fills it.
  // Optional. Blocks that an earlier process stored under this name, on an SSD or in the remote
  // tier, serve the history too, so their K and V must be the same. The cache asks only if it lacks
  // a block and may hold such ones: during the call, on the caller's thread and without its lock.
  std::function<FormerName()> former = {};
  // For the statistics alone: the old events that a cap has dropped before `tokens`.
  uint32_t dropped_events = 0;
};

enum class Source : uint8_t {
  kGpu,
  kCpu,
  kSsd,
  kRemote,
  kCompute,
  kUnread,  // The block lies before History::window, so its page number means nothing.
};

// Positions [begin, end) of a history.
struct TokenRange {
  int32_t begin = 0;
  int32_t end = 0;

  bool operator==(const TokenRange&) const = default;
};

// What the caller's kernels take, through all layers. Restore::kAuto weighs loads against it.
struct ComputeCost {
  // The history token at position p takes seconds_per_token + p * seconds_per_token_pair.
  double seconds_per_token = 0;
  double seconds_per_token_pair = 0;
  // The batch's work on anything but history tokens, such as its candidates.
  double other_seconds = 0;
  // The time to project one token's K and V from its stored inputs.
  double restore_seconds_per_token = 0;
  // If `window` is above 0, no token pays for more pairs than that.
  int32_t window = 0;

  // The time to compute the history tokens in `range`.
  constexpr double Seconds(TokenRange range) const {
    const int32_t full =
        window > 0 ? std::max(range.begin, std::min(window, range.end)) : range.end;
    const double mean_position = (static_cast<double>(range.begin) + full - 1) / 2;
    return (full - range.begin) * (seconds_per_token + mean_position * seconds_per_token_pair) +
           (range.end - full) * (seconds_per_token + window * seconds_per_token_pair);
  }
};

// One device's pages: [layers][pages][K, V][page_size][heads][head_dim]. Fixed at open.
struct PagePool {
  std::byte* data = nullptr;
  size_t layer_stride_bytes = 0;
  int32_t pages = 0;
  int32_t page_size = 0;
  int cuda_device = -1;  // -1 on the CPU device.

  std::byte* layer(int index) const { return data + index * layer_stride_bytes; }
};

// What a step does with layer inputs, under an `inputs` codec. Layer 0's are never stored.
struct InputPlan {
  static constexpr int32_t kNothing = -1;
  // After WaitLayer(l), this page's layer l starts with its rows of inputs, or for layer 0 with
  // nothing. Replace them with K and V. Do so once: a replan leaves such pages as they are.
  static constexpr int32_t kRestore = -2;

  // One for each of Plan::kv_indices: one of those two, or the slot to write a computed page's to.
  std::vector<int32_t> slots;
  PagePool pool;  // Of those slots: [layers - 1][slots][page_size][row_bytes].
  size_t row_bytes = 0;
};

// Borrowed rows of a model's hidden size, one after another.
struct Vectors {
  const void* data = nullptr;
  int64_t rows = 0;
  DType dtype = DType::kFp32;
};

}  // namespace reckv
