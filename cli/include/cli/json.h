// The library's structs as JSON text on one line. Bytes that are not UTF-8 become U+FFFD.
#pragma once

#include <string>
#include <string_view>

#include "reckv/options.h"
#include "reckv/stats.h"

namespace reckv::cli {

std::string StringJson(std::string_view text);
std::string TokensJson(const TokenCounts& tokens);
std::string StatsJson(const CacheStats& stats);
std::string OptionsJson(const Options& options);

// For a log: `name=value name=value`.
std::string OptionsText(const Options& options);

}  // namespace reckv::cli
