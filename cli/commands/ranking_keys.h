// The ranking options, as keys of a request and as --default-... flags.
#pragma once

#include <array>
#include <string_view>

#include "cli/flags.h"
#include "reckv/hstu.h"

namespace reckv::tools {

struct RankingKey {
  std::string_view name;
  std::string_view help;
};

inline constexpr auto kRankingKeys = std::to_array<RankingKey>({
    {"task", "The output whose logit is the score [0]"},
    {"repetition_penalty", "Divides a seen item's score, or multiplies a negative one [1]"},
    {"presence_penalty", "Is then subtracted from a seen item's score [0]"},
    {"temperature", "Of the softmax for top-p and min-p; 0 keeps only the best [1]"},
    {"top_k", "Keep the best k; 0 keeps all [0]"},
    {"top_p", "Keep the shortest head with this much probability [1]"},
    {"min_p", "Drop items under this share of the best one's probability [0]"},
});

// Adds --default-top-k and its siblings, which refer to `defaults`.
inline void AddRankingFlags(RankingOptions& defaults, cli::Command& command) {
  for (const RankingKey& key : kRankingKeys) {
    const std::string flag = cli::FlagOf("default_" + std::string(key.name));
    const auto set = [&](const std::string& text) { return defaults.Set(key.name, text); };
    command.flags.push_back(
        {flag, "X", std::string(key.help), set, "Ranking, where a request is silent"});
  }
}

}  // namespace reckv::tools
