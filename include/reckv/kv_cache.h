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
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reckv/options.h"
#include "reckv/stats.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv {

enum class Tier : uint8_t { kGpu, kCpu, kSsd };

// Where every token of a batch lives, and which tokens the caller must compute.
struct Plan {
  // History h owns pages kv_indices[kv_indptr[h] .. kv_indptr[h + 1]), and its last page holds
  // kv_last_page_len[h] tokens (0 for an empty history). These are in host memory.
  std::vector<int32_t> kv_indices;
  std::vector<int32_t> kv_indptr;
  std::vector<int32_t> kv_last_page_len;
  std::vector<Source> sources;                   // The source of each of kv_indices.
  std::vector<std::vector<TokenRange>> compute;  // Each history's ranges, ascending and disjoint.
  std::vector<TokenCounts> tokens;               // Each history's tokens, counted by source.
  // False if the step began with every cached page in place. WaitLayer is then optional, and takes
  // the layers in any order.
  bool loading = false;
  // How long the loads were expected to take, from Begin. It is 0 without BeginOptions::cost.
  double load_seconds = 0;
  InputPlan inputs;  // The plan for layer inputs, which is empty unless the codec stores them.
};

struct LayerPages {
  // A block failed to load. Call plan() again and restart at layer 0; `pages` is null. This happens
  // at most twice in a step. A step that restarts without calling plan() publishes nothing.
  bool replan = false;
  std::byte* pages = nullptr;
};

struct BeginOptions {
  // What the caller's kernels take. Without a cost, every cached block is loaded.
  std::optional<ComputeCost> cost;
  // Uses only an unbroken run of cached blocks from position 0, for kernels that need a prefix.
  bool prefix_only = false;
  // The caller follows Plan::inputs. An `inputs` codec refuses a step without this.
  bool handles_inputs = false;

  // How long to wait for room in the pool. The default is Options::load_timeout_ms, or with a
  // `cost` only as long as waiting pays: see "Waiting for room" in docs/internals/architecture.md.
  std::optional<std::chrono::milliseconds> max_wait;
  // When the request came in, if it has been queued or split since; by default, now. The step
  // stores nothing of a user who has been forgotten after that.
  std::optional<std::chrono::steady_clock::time_point> arrived;
  // The stream that will write new pages, if it does so before the step's first WaitLayer.
  std::optional<Stream> stream;

  // The work that the device will do before this step, for a caller that begins steps ahead of
  // their turn. Loads hide behind that work, so fewer blocks are recomputed.
  double queued_seconds = 0;
  // Called once if the plan is `loading`, unless the step ends first: when every layer has arrived
  // in the pool, or WaitLayer would no longer wait since loads have failed or been given up. It
  // runs on any thread and under the cache's lock, so it must be brief and must not call the cache.
  std::function<void()> on_loaded;

  // The place, among the cache's devices, of the one that gives the step its pages. By default the
  // cache chooses. Steps that name different devices never wait for each other's room.
  std::optional<size_t> device;

  // The step works ahead of a request that may never come, and counts as none. It ignores `cost`
  // and `max_wait`: it loads all that is stored, behind the loads of other steps, and fails at once
  // if there is no room or another step waits for some. docs/internals/architecture.md has more.
  bool spare = false;
};

// Where one whole block of a history is on this machine.
struct BlockPresence {
  bool on_gpu = false;
  bool below = false;  // The block is in host memory or on an SSD.

  // In these two, bit i stands for the cache's i-th device.
  // The devices that hold the block, or are loading its K and V (and not its layer inputs).
  uint64_t gpus = 0;
  // If the block is in host memory, the devices on that page's NUMA node. Where pages are not
  // placed, as on a machine of one node, that is all of them.
  uint64_t near_gpus = 0;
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
  // Makes this version's blocks the first to be evicted from every tier on this machine. They hit
  // until they are. A Begin on any handle of the version, or a Share for it, undoes this. It looks
  // at every slot, while requests go on.
  void Retire();

  // The layout given to Open. If that had no model_version, this has that of the options.
  const KvLayout& layout() const;
  // Where the gpu tier is: "cpu", or "cuda:" and the ordinals.
  const std::string& device() const;
  // Options::offload_codec, or its form for K and V if this model's inputs are no smaller.
  OffloadCodec offload_codec() const;
  // Options::share_prefixes. Without it, a history finds only the blocks that its own user wrote.
  bool shares_prefixes() const;

  // Confines the calling thread to those of its CPUs that are on the NUMA node of the cache's
  // `device`-th device. It does nothing on a machine of one node, or if it cannot tell.
  void BindThreadNear(size_t device) const;

  // Leases all the pages of `batch` on one device and starts their loads, or holds nothing and
  // fails with kResourceExhausted: at once if the batch could never fit, else after max_wait.
  // Callers that wait for room get it in order. A newcomer goes first only with pages they can
  // spare. Blocks that this machine lacks cost one round trip to the remote tier, if there is one.
  Result<Step> Begin(std::span<const History> batch, const BeginOptions& options = {});

  // Starts bringing a history's blocks from the tiers below to host memory, and returns at once.
  // Loads for steps go first, and a step that begins midway takes these loads over.
  void Prefetch(const History& history);
  // The same for a request that may never come. Its blocks are spare, as a spare step's are, so any
  // number of these calls take a quarter of a full host tier at most.
  void PrefetchSpare(const History& history);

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
  // Forgets many users at about the cost of one: it syncs each disk and walks the remote store as
  // often as Forget does. `erased_blocks` is empty, or has an entry for each user, to which this
  // adds how many of their blocks it erased. A block in several tiers counts once.
  Status ForgetUsers(std::span<const UserId> users, std::span<uint64_t> erased_blocks = {});
  // Forgets users in several caches. A block in a remote store that they share counts once.
  static Status ForgetUsers(std::span<KvCache* const> caches, std::span<const UserId> users,
                            std::span<uint64_t> erased_blocks = {});

  // Whether a step for `user` that `arrived` then would store nothing, because of a Forget.
  bool ForgottenSince(UserId user, std::chrono::steady_clock::time_point arrived) const;

  // The remedy for a wrong hit: forgets the history's user and whoever wrote any of its blocks.
  Status ForgetWriters(const History& history);

  // Writes every resident block to the tiers below it, as far as admission allows, and syncs them.
  // Also waits for prefetches. What the remote tier cannot take is counted, and is no failure.
  Status Flush();

  CacheStats Stats() const;
  // Counts a request that had to run without the cache, so that the statistics still add up.
  void RecordUncached(uint64_t history_tokens, std::chrono::nanoseconds latency);
  // Adds what a model has counted to Stats, which so covers every model that has used the cache.
  void RecordModelStats(const ModelStats& counted);

 private:
  friend class CacheCore;
  KvCache(std::shared_ptr<CacheCore> core, std::shared_ptr<const BlockNames> names)
      : core_(std::move(core)), names_(std::move(names)) {}

  void StartLoads(const History& history, bool spare);

  std::shared_ptr<CacheCore> core_;
  std::shared_ptr<const BlockNames> names_;
};

// KvCache::ForgetUsers for a program that has no cache open: it erases from the folders and the
// remote store that `options` name.
Status ForgetStoredUsers(const Options& options, std::span<const UserId> users,
                         std::span<uint64_t> erased_blocks = {});

}  // namespace reckv
