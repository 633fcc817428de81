// What the tests of this folder share: a caller with kernels of its own, and their options.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "reckv/kv_cache.h"

namespace release {

namespace fs = std::filesystem;

inline const fs::path kModels = RECKV_TEST_DATA_DIR "/models";
// write_fixtures.py wrote these, with the layout, the tokens and the values below.
inline const fs::path kStored = RECKV_TEST_DATA_DIR "/stored-by-320eca2";

inline constexpr int kLayers = 2;
inline constexpr int kHeadDim = 8;
inline const reckv::KvLayout kLayout = {.num_layers = kLayers,
                                        .num_heads = 1,
                                        .head_dim = kHeadDim,
                                        .dtype = reckv::DType::kFp32,
                                        .model_version = "own-1"};

inline void Require(const reckv::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T Require(reckv::Result<T> result) {
  Require(result.status());
  return *std::move(result);
}

inline std::vector<uint64_t> TokensOf(reckv::UserId user, size_t count) {
  std::vector<uint64_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), user * 1000);
  return tokens;
}

// An element of K (part 0) or V (part 1). All lie in [-1, 1].
inline float ValueOf(uint64_t token, int layer, int part, int column) {
  return static_cast<float>((token * 7 + layer * 31 + part * 17 + column * 13) % 65) / 32 - 1;
}

struct Served {
  reckv::TokenCounts tokens;
  float worst_error = 0;  // Over every K and V of the history. NaN if any is.
  int replans = 0;
};

// One whole step: computes what the plan lists, and compares every page with the true values.
inline Served Serve(reckv::KvCache& cache, reckv::UserId user, size_t length,
                    const reckv::BeginOptions& options = {}) {
  const std::vector<uint64_t> tokens = TokensOf(user, length);
  const reckv::History history = {.user = user, .tokens = tokens};
  reckv::Step step = Require(cache.Begin({&history, 1}, options));
  const auto visit = [&](std::byte* pages, int layer, reckv::TokenRange range, const auto& use) {
    const int size = step.pool().page_size;
    for (int position = range.begin; position < range.end; ++position) {
      const int64_t page = step.plan().kv_indices[position / size];
      for (int i = 0; i < 2 * kHeadDim; ++i) {
        const int64_t row = (page * 2 + i / kHeadDim) * size + position % size;
        use(reinterpret_cast<float*>(pages)[row * kHeadDim + i % kHeadDim],
            ValueOf(tokens[position], layer, i / kHeadDim, i % kHeadDim));
      }
    }
  };

  Served served;
  for (int layer = 0; layer < kLayers; ++layer) {
    for (const auto [begin, end] : step.plan().compute[0]) {
      visit(step.pool().layer(layer), layer, {begin, end},
            [](float& cell, float value) { cell = value; });
    }
    const reckv::LayerPages ready = Require(step.WaitLayer(layer));
    if (ready.replan) {
      ++served.replans;
      layer = -1;
      continue;
    }
    visit(ready.pages, layer, {0, static_cast<int32_t>(length)}, [&](float cell, float value) {
      const float error = std::abs(cell - value);
      if (std::isnan(error) || error > served.worst_error) served.worst_error = error;
    });
  }
  served.tokens = step.plan().tokens[0];
  Require(step.Commit());
  return served;
}

class ReleaseTest : public testing::Test {
 protected:
  ReleaseTest() {
    std::string name = RECKV_TEST_TEMP_DIR "/release-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
    folder = name;
    options.ssd_cache_dir = name;
  }
  ~ReleaseTest() override {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  fs::path folder;
  reckv::Options options = {.device = "cpu",
                            .threads = 1,
                            .gpu_cache_gb = 0.001,
                            .cpu_cache_gb = 0.001,
                            .ssd_cache_gb = 0.001,
                            .load_timeout_ms = 20000,
                            .restore = reckv::Restore::kLoad};
};

}  // namespace release
