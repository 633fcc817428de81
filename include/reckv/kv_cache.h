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

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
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

// The row from which a layer projects one token's K and V. The `inputs` codecs store it in their
// place. docs/embedding.md has the protocol, and docs/ssd-format.md the bytes.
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

struct History {
  UserId user = 0;                   // Owns the blocks that this history adds.
  std::span<const uint64_t> tokens;  // Opaque. Read only during the call.
  // For the statistics alone: further requests that will read this history's pages, as gpu hits.
  uint32_t repeats = 0;
  // A token attends to at most so many before it; 0 is all. Blocks that no computed token or
  // candidate will read are then neither loaded nor computed, nor counted in Plan::tokens.
  int32_t window = 0;
};

enum class Tier : uint8_t { kGpu, kCpu, kSsd };
enum class Source : uint8_t {
  kGpu,
  kCpu,
  kSsd,
  kRemote,
  kCompute,
  kUnread,  // Under History::window. Its page number means nothing.
};

// Positions [begin, end) of a history.
struct TokenRange {
  int32_t begin = 0;
  int32_t end = 0;

  bool operator==(const TokenRange&) const = default;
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
  // False if the step began with every cached page in place. WaitLayer is then optional, and takes
  // the layers in any order.
  bool loading = false;
  InputPlan inputs = {};  // Empty under the other codecs.
  // How long the loads were expected to take, from Begin. It is 0 without BeginOptions::cost.
  double load_seconds = 0;
};

struct LayerPages {
  // A block failed to load. Call plan() again and restart at layer 0; `pages` is null. This happens
  // at most twice in a step. A step that restarts without calling plan() publishes nothing.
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
  // Of projecting K and V from stored inputs.
  double restore_seconds_per_token = 0;
  // If above 0, no token pays for more pairs than this.
  int32_t window = 0;

  // Of the history tokens in `range`.
  constexpr double Seconds(TokenRange range) const {
    const int32_t full =
        window > 0 ? std::max(range.begin, std::min(window, range.end)) : range.end;
    const double mean_position = (static_cast<double>(range.begin) + full - 1) / 2;
    return (full - range.begin) * (seconds_per_token + mean_position * seconds_per_token_pair) +
           (range.end - full) * (seconds_per_token + window * seconds_per_token_pair);
  }
};

struct BeginOptions {
  // Without it, every cached block is loaded.
  std::optional<ComputeCost> cost;
  // Uses only an unbroken run of cached blocks from position 0, for kernels that need a prefix.
  bool prefix_only = false;
  // How long to wait for room in the pool. The default is Options::load_timeout_ms, or with a
  // `cost` only as long as waiting pays: see "Waiting for room" in docs/architecture.md.
  std::optional<std::chrono::milliseconds> max_wait;
  // The stream that will write new pages, if it does so before the step's first WaitLayer.
  std::optional<Stream> stream;
  // When the request came in, if it has been queued or split since; by default, now. The step
  // stores nothing of a user who has been forgotten after that.
  std::optional<std::chrono::steady_clock::time_point> arrived;
  // The caller follows Plan::inputs. An `inputs` codec refuses a step without this.
  bool handles_inputs = false;

  // These two are for a caller that begins steps ahead of their turn on the device.
  // The work that the device will do first. Loads hide behind it, so fewer blocks are recomputed.
  double queued_seconds = 0;
  // Called once if the plan is `loading`, when WaitLayer would no longer wait. It runs on any
  // thread and under the cache's lock, so it must be brief and must not call the cache.
  std::function<void()> on_loaded = {};
};

// Where one whole block of a history is on this machine.
struct BlockPresence {
  bool on_gpu = false;
  bool below = false;  // In host memory or on an SSD.
};

struct BlockNames;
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
  //
  // While the plan is `loading`, wait for the layers in order, from layer 0 again after a replan. A
  // layer may be waited for twice. Skipping one fails, and so does every later call on the step.
  Result<LayerPages> WaitLayer(int layer, Stream stream = nullptr);
  // Makes a WaitLayer that has to wait fail with kUnavailable, now or later. Unlike the other
  // calls, any thread may make it.
  void Interrupt();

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

  // The same tiers, for other weights of the same shape. Each version finds only its own blocks, as
  // if it had opened the cache itself. Forget, Evict, Flush and Stats cover them all.
  Result<KvCache> Share(const KvLayout& layout) const;

  // As given to Open. If it had no model_version, it has that of the options.
  const KvLayout& layout() const;
  // Where the gpu tier is: "cpu", or "cuda:" and the ordinals.
  const std::string& device() const;
  // Options::offload_codec, or its form for K and V if this model's inputs are no smaller.
  OffloadCodec offload_codec() const;
  // Options::share_prefixes. Without it, a history finds only the blocks that its own user wrote.
  bool shares_prefixes() const;

  // Leases all the pages of `batch` on one device and starts their loads, or holds nothing and
  // fails with kResourceExhausted: at once if the batch could never fit, else after max_wait.
  // Callers that wait for room get it in order. A newcomer goes first only with pages they can
  // spare. Blocks that this machine lacks cost one round trip to the remote tier, if there is one.
  Result<Step> Begin(std::span<const History> batch, const BeginOptions& options = {});

  // Starts bringing a history's blocks from the tiers below to host memory, and returns at once.
  // Loads for steps go first, and a step that begins midway takes these loads over.
  void Prefetch(const History& history);

  // One entry for each whole block of `history`, as of now. It holds, moves and counts nothing.
  Result<std::vector<BlockPresence>> Peek(const History& history) const;

  // Drops one tier's copies of the blocks that `user` wrote, or everyone's. Earlier commits and
  // their write-backs finish first, and steps under way keep their pages.
  Status Evict(Tier tier, std::optional<UserId> user = std::nullopt);

  // Removes every block that `user` wrote from every tier, and overwrites its bytes on disk. No
  // request that arrived before this returns will store another. It covers every model and
  // namespace, and each folder of ssd_cache_dir with its `shape-*` subfolders, even if the SSD tier
  // is off. Fails if a folder or a remote node could not be reached. Other caches that share the
  // remote tier keep their own copies: call it on each.
  Status Forget(UserId user);
  // The same for many users, at about the cost of one: it syncs each disk and walks the remote
  // store as often as Forget does. `erased_blocks` is empty, or has an entry for each user, to
  // which this adds how many of their blocks it erased. A block in several tiers counts once.
  Status ForgetUsers(std::span<const UserId> users, std::span<uint64_t> erased_blocks = {});
  // The same on each of several caches. A block in a remote store that they share counts once.
  static Status ForgetUsers(std::span<KvCache* const> caches, std::span<const UserId> users,
                            std::span<uint64_t> erased_blocks = {});

  // Writes every resident block to the tiers below it, as far as admission allows, and syncs them.
  // Also waits for prefetches. What the remote tier cannot take is counted, and is no failure.
  Status Flush();

  CacheStats Stats() const;
  // Counts a request that had to run without the cache, so that the statistics still add up.
  void RecordUncached(uint64_t history_tokens, std::chrono::nanoseconds latency);
  // Counts tokens whose ids no table lists, which were computed from the zero vector or dropped.
  void RecordUnknownIds(uint64_t tokens);
  // Counts a hit that was compared with an uncached pass. If they differed, it also forgets the
  // history's user and whoever wrote any of its blocks.
  Status RecordAudit(const History& history, bool matched);

 private:
  friend class CacheCore;
  KvCache(std::shared_ptr<CacheCore> core, std::shared_ptr<const BlockNames> names)
      : core_(std::move(core)), names_(std::move(names)) {}

  std::shared_ptr<CacheCore> core_;
  std::shared_ptr<const BlockNames> names_;
};

// KvCache::ForgetUsers for a program that has no cache open: it erases from the folders and the
// remote store that `options` name.
Status ForgetStoredUsers(const Options& options, std::span<const UserId> users,
                         std::span<uint64_t> erased_blocks = {});

}  // namespace reckv
