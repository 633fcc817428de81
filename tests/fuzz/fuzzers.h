// Feeds any bytes to the parsers that RecKV has of its own. Each must refuse or work; a crash, a
// sanitizer's report or an exception is a finding.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace reckv {

struct Fuzzer {
  std::string_view name;
  std::string (*seed)();                // An input that is accepted.
  bool (*run)(std::string_view input);  // True if it was accepted.
};

std::span<const Fuzzer> Fuzzers();

// Among those. The last four are there if their part is built.
extern const Fuzzer kLogFuzzer;
extern const Fuzzer kDataFuzzer;
extern const Fuzzer kRedisFuzzer;
extern const Fuzzer kHttpFuzzer;
extern const Fuzzer kGrpcFuzzer;
extern const Fuzzer kPolicyFuzzer;

}  // namespace reckv
