// The tiered KV cache, for any causal model whose kernels read pages.
//
//   Result<Step> step = cache.Begin(batch);
//   for (int layer = 0; layer < num_layers; ++layer) {
//     // Write this layer's K and V for step->plan().compute into step->pool().
//     Result<LayerPages> ready = step->WaitLayer(layer);
//     if (ready->replan) { layer = -1; continue; }  // A load failed: the plan has changed.
//     // Attend over ready->pages.
//   }
//   step->Commit();
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reckv/options.h"
#include "reckv/stats.h"
#include "reckv/status.h"

namespace reckv {

using UserId = int64_t;
// A cudaStream_t. The CPU device ignores it.
using Stream = void*;

enum class DType : uint8_t { kBf16, kFp16, kFp32 };
constexpr size_t ElementBytes(DType dtype) { return dtype == DType::kFp32 ? 4 : 2; }

// What the cache must know of a model.
struct KvLayout {
  int num_layers = 0;
  int num_heads = 0;
  int head_dim = 0;
  DType dtype = DType::kBf16;
  // Names the weights. Options::model_version replaces it, and one of the two is required.
  std::string model_version;

  bool operator==(const KvLayout&) const = default;
};

struct History {
  UserId user = 0;                   // Owns the blocks that this history adds. Not part of a key.
  std::span<const uint64_t> tokens;  // Opaque. Read only during the call.
};

enum class Tier : uint8_t { kGpu, kCpu, kSsd };
enum class Source : uint8_t { kGpu, kCpu, kSsd, kRemote, kCompute };

// Positions [begin, end) of a history.
struct TokenRange {
  int32_t begin = 0;
  int32_t end = 0;

  bool operator==(const TokenRange&) const = default;
};

// Where every token of a batch lives, and which tokens the caller must compute.
struct Plan {
  // History h owns pages kv_indices[kv_indptr[h] .. kv_indptr[h + 1]), and its last page holds
  // kv_last_page_len[h] tokens (0 for an empty history). These are in host memory.
  std::vector<int32_t> kv_indices;
  std::vector<int32_t> kv_indptr;
  std::vector<int32_t> kv_last_page_len;
  std::vector<Source> sources;                   // One for each of kv_indices.
  std::vector<std::vector<TokenRange>> compute;  // For each history; ascending and disjoint.
  std::vector<TokenCounts> tokens;               // For each history.
  // False if the step began with every cached page in place. WaitLayer is then optional.
  bool loading = false;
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

struct LayerPages {
  // A block failed to load. Read the plan again and restart at layer 0; `pages` is null.
  // This happens at most twice in a step.
  bool replan = false;
  std::byte* pages = nullptr;
};

// What the caller's kernels take, through all layers. Restore::kAuto weighs loads against it.
struct ComputeCost {
  // The history token at position p takes seconds_per_token + p * seconds_per_token_pair.
  double seconds_per_token = 0;
  double seconds_per_token_pair = 0;
  // The batch's work on anything but history tokens, such as its candidates.
  double other_seconds = 0;
};

struct BeginOptions {
  // Without it, every cached block is loaded.
  std::optional<ComputeCost> cost;
  // Uses only an unbroken run of cached blocks from position 0, for kernels that need a prefix.
  bool prefix_only = false;
  // How long to wait for room in the pool. The default is Options::load_timeout_ms.
  std::optional<std::chrono::milliseconds> max_wait;
  // The stream that will write new pages, if it does so before the step's first WaitLayer.
  std::optional<Stream> stream;
};

class CacheCore;
class StepState;

// One batch's hold on its pages. Use it from one thread at a time. Dropping it uncommitted cancels
// it; the pages are reused only after the streams that the step was given have finished with them.
class Step {
 public:
  Step(Step&&) noexcept;
  Step& operator=(Step&&) noexcept;
  ~Step();

  const Plan& plan() const;
  // Pages with Source::kCompute may be written at once. Others may only be read, after WaitLayer.
  const PagePool& pool() const;

  // Blocks until `layer` of every cached page is verified and ordered before later work on
  // `stream`. Fails with kResourceExhausted if a replan finds no free page; then run uncached.
  Result<LayerPages> WaitLayer(int layer, Stream stream = nullptr);

  // Publishes the computed blocks once `stream` has finished writing them, and ends the step.
  Status Commit(Stream stream = nullptr);

 private:
  friend class KvCache;
  explicit Step(std::unique_ptr<StepState> state);
  std::unique_ptr<StepState> state_;
};

// Any number of threads may share a cache. It closes when it and its last Step are gone.
class KvCache {
 public:
  static Result<KvCache> Open(const Options& options, const KvLayout& layout);

  KvCache(KvCache&&) noexcept = default;
  KvCache& operator=(KvCache&&) noexcept = default;

  // Leases all the pages of `batch` on one device and starts their loads, or holds nothing and
  // fails with kResourceExhausted: at once if the batch could never fit, else after max_wait.
  // Blocks that this machine lacks cost one round trip to the remote tier, if there is one.
  Result<Step> Begin(std::span<const History> batch, const BeginOptions& options = {});

  // Starts bringing a history's blocks from the tiers below to host memory, and returns at once.
  // Loads for steps go first, and a step that begins midway takes these loads over.
  void Prefetch(const History& history);

  // Drops one tier's copies of the blocks that `user` wrote, or everyone's. Write-backs that are
  // already queued finish first, and steps under way keep their pages.
  Status Evict(Tier tier, std::optional<UserId> user = std::nullopt);

  // Removes every block that `user` wrote from every tier, overwrites its bytes on disk, and voids
  // the commits of that user's open steps. Fails if an SSD folder or a remote node could not be
  // reached. Other caches that share the remote tier keep their own copies: call it on each.
  Status Forget(UserId user);

  // Writes every resident block to the tiers below it, as far as admission allows, and syncs them.
  // Also waits for prefetches. What the remote tier cannot take is counted, and is no failure.
  Status Flush();

  CacheStats Stats() const;

 private:
  friend class CacheCore;
  explicit KvCache(std::shared_ptr<CacheCore> core) : core_(std::move(core)) {}
  std::shared_ptr<CacheCore> core_;
};

}  // namespace reckv
