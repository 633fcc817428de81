// What a cache has done since it was opened, and what it holds now.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace reckv {

// History tokens, by where their K and V came from.
struct TokenCounts {
  uint64_t gpu = 0;
  uint64_t cpu = 0;
  uint64_t ssd = 0;
  uint64_t remote = 0;
  uint64_t computed = 0;

  TokenCounts& operator+=(const TokenCounts& other);
  bool operator==(const TokenCounts&) const = default;
};

struct BlockCounts {
  uint64_t gpu = 0;
  uint64_t cpu = 0;
  uint64_t ssd = 0;
};

struct ByteCounts {
  uint64_t gpu = 0;
  uint64_t cpu = 0;
  uint64_t ssd = 0;
  uint64_t remote = 0;
};

struct LatencyHistogram {
  static constexpr std::array<uint64_t, 16> kBoundsUs = {
      50,     100,    250,     500,     1'000,   2'500,     5'000,     10'000,
      25'000, 50'000, 100'000, 250'000, 500'000, 1'000'000, 2'500'000, 10'000'000};

  // counts[i] lie above bound i - 1, up to and including bound i. The last lie above every bound.
  std::array<uint64_t, kBoundsUs.size() + 1> counts = {};
  uint64_t sum_us = 0;

  void Add(std::chrono::nanoseconds latency, uint64_t times = 1);
};

// What a model has counted since it was loaded.
struct ModelStats {
  uint64_t audits = 0;            // Hits that were compared with an uncached pass.
  uint64_t audit_mismatches = 0;  // Audited hits that differed.
  uint64_t unknown_ids = 0;       // Tokens whose ids no table lists.

  ModelStats& operator+=(const ModelStats& other) {
    audits += other.audits;
    audit_mismatches += other.audit_mismatches;
    unknown_ids += other.unknown_ids;
    return *this;
  }
};

// docs/operations.md explains each counter, and what to do when it rises. The ModelStats in it are
// the sum over the calls that models have made with this cache.
struct CacheStats : ModelStats {
  std::string device;     // "cpu", or "cuda:" and the ordinals.
  std::string io_engine;  // "io_uring", "threads", or "none" without an SSD tier.
  bool direct_io = false;
  bool registered_buffers = false;

  TokenCounts tokens;
  BlockCounts blocks;
  BlockCounts capacity_blocks;
  BlockCounts evicted_blocks;
  ByteCounts block_bytes;        // The size of one block in each tier.
  ByteCounts bytes_loaded_from;  // By the tier that had the block; gpu counts copies from peers.
  // One sample for each request: its batch's time from Begin to Commit, or to its uncached answer.
  LatencyHistogram request_latency;
  // One sample for each request: how long its batch waited in WaitLayer.
  LatencyHistogram stall;

  uint64_t requests = 0;
  uint64_t uncached_requests = 0;
  uint64_t leased_blocks = 0;
  uint64_t pinned_blocks = 0;
  uint64_t misses_short_prefix = 0;
  uint64_t misses_short_lcp = 0;
  uint64_t skipped_short_on_load = 0;
  uint64_t bytes_loaded = 0;
  uint64_t stall_us = 0;
  uint64_t replans = 0;
  uint64_t load_timeouts = 0;
  uint64_t late_loads = 0;
  uint64_t blocks_recomputed_by_choice = 0;
  uint64_t prefetched_blocks = 0;
  uint64_t corrupt_blocks = 0;
  uint64_t io_errors = 0;
  uint64_t device_errors = 0;
  uint64_t peer_blocks = 0;
  uint64_t skipped_write_backs = 0;
  uint64_t ssd_blocks_refused = 0;
  uint64_t ssd_bytes_read = 0;
  uint64_t ssd_bytes_written = 0;
  uint64_t ssd_folders_down = 0;
  uint64_t remote_bytes_read = 0;
  uint64_t remote_bytes_written = 0;
  uint64_t remote_errors = 0;
  uint64_t remote_servers_down = 0;
  uint64_t blocks_without_inputs = 0;
  uint64_t misses_changed_start = 0;
  uint64_t misses_history_cap = 0;
  uint64_t forgotten_users = 0;
  uint64_t erased_blocks = 0;
  uint64_t failed_erasures = 0;

  std::string offload_codec = "none";  // As KvCache::offload_codec.

  struct Counter {
    std::string_view name;
    uint64_t value;
  };
  // The plain numbers above, from `requests` on, under their field names.
  std::vector<Counter> Counters() const;
};

// `stats` in Prometheus's text format, version 0.0.4. Every name starts with "reckv_".
std::string PrometheusText(const CacheStats& stats);

}  // namespace reckv
