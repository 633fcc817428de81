#include "runtime/index/block_keys.h"

#include <gtest/gtest.h>
#include <xxhash.h>

#include <numeric>
#include <random>

namespace reckv {
namespace {

BlockKey PlainXxh3(const void* data, size_t bytes) {
  const XXH128_hash_t hash = XXH3_128bits(data, bytes);
  return {.high = hash.high64, .low = hash.low64};
}

// XXH3 has a different routine for each range of lengths, and stored blocks depend on them all.
TEST(BlockKeysTest, AreXxh3OfThePageAndThePreviousKeyAtEveryPageSize) {
  std::vector<uint32_t> page_sizes(300);
  std::iota(page_sizes.begin(), page_sizes.end(), 1);
  page_sizes.insert(page_sizes.end(), {510, 511, 512, 1000, 4096, 65536});
  const std::string identity = "5:shape2:v16:tenant";
  std::mt19937_64 random(1);
  for (const uint32_t page_size : page_sizes) {
    std::vector<uint64_t> tokens(4 * page_size - 1);  // Three pages, and a tail that has no key.
    for (uint64_t& token : tokens) token = random();

    std::vector<BlockInfo> wanted;
    BlockKey previous = PlainXxh3(identity.data(), identity.size());
    for (uint32_t position = 0; position < 3 * page_size; position += page_size) {
      std::vector<uint64_t> input(&tokens[position], &tokens[position] + page_size);
      input.push_back(previous.high);
      input.push_back(previous.low);
      wanted.push_back({.key = PlainXxh3(input.data(), input.size() * sizeof(uint64_t)),
                        .parent = previous.low,
                        .owner = 7,
                        .history_length = 4 * page_size - 1,
                        .position = position});
      previous = wanted.back().key;
    }

    const BlockKeys keys("shape", {.model_version = "v1"},
                         {.page_size = static_cast<int>(page_size),
                          .cache_namespace = "tenant",
                          .share_prefixes = true});
    std::vector<BlockInfo> blocks;
    keys.Append({7, tokens}, blocks);
    ASSERT_EQ(blocks, wanted) << "page_size " << page_size;
  }
}

}  // namespace
}  // namespace reckv
