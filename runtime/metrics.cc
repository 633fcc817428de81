// CacheStats in Prometheus's text format. A new row of CacheStats::Counters appears by itself.
#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/prometheus.h"
#include "reckv/stats.h"

namespace reckv {
namespace {

// The rows of CacheStats::Counters that can fall.
constexpr std::array<std::string_view, 4> kGauges = {"leased_blocks", "pinned_blocks",
                                                     "ssd_folders_down", "remote_servers_down"};

template <typename Counts>
void ByTier(Exposition& out, const Counts& counts) {
  out.Sample(counts.gpu, Label("tier", "gpu"));
  out.Sample(counts.cpu, Label("tier", "cpu"));
  out.Sample(counts.ssd, Label("tier", "ssd"));
  if constexpr (requires { counts.remote; }) out.Sample(counts.remote, Label("tier", "remote"));
}

BlockCounts InBytes(const BlockCounts& blocks, const ByteCounts& each) {
  return {blocks.gpu * each.gpu, blocks.cpu * each.cpu, blocks.ssd * each.ssd};
}

}  // namespace

std::string PrometheusText(const CacheStats& stats) {
  Exposition out;
  out.Family("info", "gauge", "How the cache runs.");
  out.Sample(
      1, absl::StrCat(Label("device", stats.device), ",", Label("io_engine", stats.io_engine), ",",
                      Label("offload_codec", stats.offload_codec), ",",
                      Label("direct_io", stats.direct_io ? "true" : "false")));

  out.Family("tokens_total", "counter",
             "History tokens of all models that share the cache, by where their K and V came from. "
             "A server has them by model and version in reckv_serve_tokens_total.");
  ByTier(out, stats.tokens);
  out.Sample(stats.tokens.computed, Label("tier", "computed"));
  out.Family("tier_loaded_bytes_total", "counter", "Bytes moved up, by the tier that had them.");
  ByTier(out, stats.bytes_loaded_from);

  out.Family("blocks", "gauge", "Blocks held.");
  ByTier(out, stats.blocks);
  out.Family("capacity_blocks", "gauge", "Blocks that fit.");
  ByTier(out, stats.capacity_blocks);
  out.Family("held_bytes", "gauge", "Bytes of the blocks held.");
  ByTier(out, InBytes(stats.blocks, stats.block_bytes));
  out.Family("capacity_bytes", "gauge", "Bytes of the blocks that fit.");
  ByTier(out, InBytes(stats.capacity_blocks, stats.block_bytes));
  out.Family("evicted_blocks_total", "counter", "Blocks dropped to make room.");
  ByTier(out, stats.evicted_blocks);

  out.Family("request_duration_seconds", "histogram", "Time to serve a request's batch.");
  out.Histogram(stats.request_latency);
  out.Family("stall_seconds", "histogram", "Time that a request's batch waited for loads.");
  out.Histogram(stats.stall);
  out.Family("stalled_seconds_total", "counter", "Time that batches waited for loads.");
  out.Sample(MicrosecondsAsSeconds(stats.stall_us));

  for (const CacheStats::Counter& counter : stats.Counters()) {
    if (counter.name == "stall_us") continue;  // It is above, in the unit that Prometheus wants.
    const std::string name(counter.name);
    const bool gauge = std::ranges::find(kGauges, counter.name) != kGauges.end();
    out.Family(gauge ? name : name + "_total", gauge ? "gauge" : "counter",
               "CacheStats::" + name + ", which docs/operations.md explains.");
    out.Sample(counter.value);
  }
  return out.Take();
}

}  // namespace reckv
