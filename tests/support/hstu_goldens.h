// The models that come with a golden.jsonl: requests, and their logits in float64.
// A test that uses this links reckv_test_goldens.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "reckv/hstu.h"

namespace reckv {

inline constexpr const char* kGoldenModels[] = {"context", "items-only", "movielens"};
inline constexpr const char* kGoldenModelAbsent =
    "this model's licence keeps it out of the project; set RECKV_EXTRA_DATA_DIR to test it";

// Empty if the model is absent.
std::filesystem::path GoldenModelFolder(const std::string& name);

struct Goldens {
  std::vector<Request> requests;
  std::vector<std::vector<double>> logits;  // For each request, [candidates][outputs].
};

Goldens ReadGoldens(const std::filesystem::path& folder);

}  // namespace reckv
