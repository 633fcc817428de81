// The cache's tiers and a token's sources, as tables that a loop can walk.
#pragma once

#include <array>
#include <cstdint>

#include "reckv/kv_cache.h"

namespace reckv::bench {

struct TierInfo {
  Tier tier;
  const char* size_option;
  double Options::*size_gb;
  uint64_t BlockCounts::*blocks;
};

// From the top down, which is the order of Tier.
inline constexpr auto kTiers = std::to_array<TierInfo>(
    {{Tier::kGpu, "gpu_cache_gb", &Options::gpu_cache_gb, &BlockCounts::gpu},
     {Tier::kCpu, "cpu_cache_gb", &Options::cpu_cache_gb, &BlockCounts::cpu},
     {Tier::kSsd, "ssd_cache_gb", &Options::ssd_cache_gb, &BlockCounts::ssd}});

constexpr const TierInfo& InfoOf(Tier tier) { return kTiers[static_cast<size_t>(tier)]; }

// Source lists the tiers first, in the same order.
constexpr Source SourceOf(Tier tier) { return static_cast<Source>(tier); }

// Every place that a hit can come from.
inline constexpr std::array kCacheTiers = {Source::kGpu, Source::kCpu, Source::kSsd,
                                           Source::kRemote};

struct TokenSource {
  const char* name;
  uint64_t TokenCounts::*tokens;
  const char* in_words;
};

// In the order of Source.
inline constexpr auto kTokenSources =
    std::to_array<TokenSource>({{"gpu", &TokenCounts::gpu, "the gpu tier"},
                                {"cpu", &TokenCounts::cpu, "host memory"},
                                {"ssd", &TokenCounts::ssd, "the SSD"},
                                {"remote", &TokenCounts::remote, "the remote tier"},
                                {"computed", &TokenCounts::computed, "computed"}});

constexpr const TokenSource& InfoOf(Source source) {
  return kTokenSources[static_cast<size_t>(source)];
}

}  // namespace reckv::bench
