#include "reckv/stats.h"

#include <algorithm>

namespace reckv {

TokenCounts& TokenCounts::operator+=(const TokenCounts& other) {
  gpu += other.gpu;
  cpu += other.cpu;
  ssd += other.ssd;
  remote += other.remote;
  computed += other.computed;
  return *this;
}

void LatencyHistogram::Add(std::chrono::nanoseconds latency, uint64_t times) {
  const uint64_t us =
      std::max<int64_t>(std::chrono::round<std::chrono::microseconds>(latency).count(), 0);
  counts[std::ranges::lower_bound(kBoundsUs, us) - kBoundsUs.begin()] += times;
  sum_us += us * times;
}

std::vector<CacheStats::Counter> CacheStats::Counters() const {
  return {
      {"requests", requests},
      {"uncached_requests", uncached_requests},
      {"leased_blocks", leased_blocks},
      {"pinned_blocks", pinned_blocks},
      {"misses_short_prefix", misses_short_prefix},
      {"misses_short_lcp", misses_short_lcp},
      {"skipped_short_on_load", skipped_short_on_load},
      {"bytes_loaded", bytes_loaded},
      {"stall_us", stall_us},
      {"replans", replans},
      {"load_timeouts", load_timeouts},
      {"late_loads", late_loads},
      {"blocks_recomputed_by_choice", blocks_recomputed_by_choice},
      {"prefetched_blocks", prefetched_blocks},
      {"corrupt_blocks", corrupt_blocks},
      {"io_errors", io_errors},
      {"device_errors", device_errors},
      {"peer_blocks", peer_blocks},
      {"skipped_write_backs", skipped_write_backs},
      {"ssd_blocks_refused", ssd_blocks_refused},
      {"ssd_bytes_read", ssd_bytes_read},
      {"ssd_bytes_written", ssd_bytes_written},
      {"ssd_folders_down", ssd_folders_down},
      {"remote_bytes_read", remote_bytes_read},
      {"remote_bytes_written", remote_bytes_written},
      {"remote_errors", remote_errors},
      {"remote_servers_down", remote_servers_down},
      {"blocks_without_inputs", blocks_without_inputs},
      {"audits", audits},
      {"audit_mismatches", audit_mismatches},
      {"unknown_ids", unknown_ids},
      {"misses_changed_start", misses_changed_start},
      {"misses_history_cap", misses_history_cap},
      {"forgotten_users", forgotten_users},
      {"erased_blocks", erased_blocks},
      {"failed_erasures", failed_erasures},
  };
}

}  // namespace reckv
