// The lists follow FlexKV's UserConfig and its global settings, as of August 2026.
#include "base/config/flexkv_keys.h"

#include <algorithm>
#include <span>
#include <utility>

namespace reckv {
namespace {

constexpr std::string_view kMissingFeatures[] = {"enable_gds",        "enable_nixl",
                                                 "enable_p2p_cpu",    "enable_p2p_ssd",
                                                 "enable_3rd_remote", "use_mooncake_store_backend"};

// Its benchmarks describe the model in the same file.
constexpr std::string_view kModelKeys[] = {"num_layers", "num_kv_heads",    "head_size", "dtype",
                                           "kv_dim",     "use_mla",         "tp_size",   "dp_size",
                                           "pp_size",    "tokens_per_block"};
constexpr std::string_view kUserKeys[] = {"use_hugepage_cpu_buffer", "use_hugepage_tmp_buffer",
                                          "hugepage_size_bytes", "kv_cache_dtype",
                                          "node_ttl_seconds"};
constexpr std::string_view kTuningKeys[] = {"ce_gather_nt",
                                            "ce_gather_threads",
                                            "ce_path_opt",
                                            "ce_segment_threshold",
                                            "cpp_metrics_port",
                                            "cpu_layout_type",
                                            "enable_ce_memcpy2d",
                                            "enable_collective_sync",
                                            "enable_layerwise_transfer",
                                            "enable_metrics",
                                            "enable_mps",
                                            "enable_trace",
                                            "enable_transfer_trace",
                                            "evict_ratio",
                                            "evict_start_threshold",
                                            "eviction_policy",
                                            "gds_layout_type",
                                            "hit_reward_seconds",
                                            "idle_sleep_ms",
                                            "index_accel",
                                            "instance_id",
                                            "instance_num",
                                            "iouring_entries",
                                            "iouring_flags",
                                            "kv_shared_across_ranks_mode",
                                            "layerwise_notify_mode",
                                            "lease_ttl_ms",
                                            "lt_pool_initial_capacity",
                                            "max_file_size_gb",
                                            "nvcomp_batch_size",
                                            "py_metrics_port",
                                            "rebuild_interval_ms",
                                            "refresh_batch_size",
                                            "remote_layout_type",
                                            "renew_lease_ms",
                                            "reset_barrier_poll_ms",
                                            "reset_barrier_timeout_ms",
                                            "safety_ttl_ms",
                                            "server_client_mode",
                                            "server_launch_mode",
                                            "server_recv_port",
                                            "slru_protected_threshold",
                                            "ssd_io_opt",
                                            "ssd_layout_type",
                                            "transfer_manager_shutdown_timeout_s",
                                            "worker_shutdown_timeout_s"};
constexpr std::span<const std::string_view> kKeysWithoutEffect[] = {kModelKeys, kUserKeys,
                                                                    kTuningKeys};
// Any key that starts with one of these is without effect too.
constexpr std::string_view kFamilies[] = {"local_",        "mooncake_",       "redis_",
                                          "swa_multi_",    "trace_",          "transfer_num_cta_",
                                          "transfer_sms_", "use_ce_transfer_"};

constexpr std::pair<std::string_view, std::string_view> kCounterparts[] = {
    {"tokens_per_block", "page_size"},
    {"eviction_policy", "eviction"},
    {"redis_host", "remote_url"}};

}  // namespace

bool IsMissingFlexKvFeature(std::string_view key) {
  return std::ranges::count(kMissingFeatures, key) > 0;
}

bool IsFlexKvKeyWithoutEffect(std::string_view key) {
  return std::ranges::any_of(kKeysWithoutEffect,
                             [&](auto keys) { return std::ranges::count(keys, key) > 0; }) ||
         std::ranges::any_of(kFamilies,
                             [&](std::string_view start) { return key.starts_with(start); });
}

std::string_view OptionLike(std::string_view key) {
  for (const auto& [theirs, ours] : kCounterparts) {
    if (theirs == key) return ours;
  }
  return {};
}

std::vector<std::string_view> FlexKvKeys() {
  std::vector<std::string_view> all(std::begin(kMissingFeatures), std::end(kMissingFeatures));
  for (const auto keys : kKeysWithoutEffect) all.insert(all.end(), keys.begin(), keys.end());
  return all;
}

}  // namespace reckv
