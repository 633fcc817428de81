// Figures as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace reckv::bench {

inline constexpr size_t kTextColumns = 100;

std::string Count(uint64_t count);     // "12,345"
std::string Figure(double value);      // Three digits, or all before the point.
std::string Percent(double share);     // "12.3%"
std::string Milliseconds(double ms);   // For a column, and so without a unit.
std::string Latency(double ms);        // "12.3 ms"
std::string Bytes(double gib);         // "3.96 MiB"
std::string TimeSpan(double seconds);  // "22.5 years"

std::string Count(uint64_t count, const char* noun);  // "1 user", "2 users"

// "a, b and c"
std::string ListOf(const std::vector<std::string>& parts);

// Lines of up to kTextColumns. Those after the first are indented.
std::string Wrap(const std::string& text, int indent = 0);

}  // namespace reckv::bench
