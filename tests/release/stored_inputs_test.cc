// What the inputs codecs first stored must keep serving. write_input_fixtures.sh wrote it.
// Never edit this file to follow a change of the format. If it breaks, users lose data.
#include <fstream>
#include <sstream>

#include "reckv/hstu.h"
#include "tests/release/caller.h"
#include "tests/remote/redis_server.h"

namespace release {
namespace {

class StoredInputs : public ReleaseTest {
 protected:
  reckv::TokenCounts Score(const char* codec, const char* math, double tolerance) {
    options.page_size = 16;
    options.prefix_cache_min_tokens = 0;
    Require(options.Set("offload_codec", codec));
    Require(options.Set("cpu_math", math));
    const reckv::Model model = Require(reckv::Model::Load(kModels / "items-only", options));
    reckv::KvCache cache = Require(reckv::KvCache::Open(options, model.kv_layout()));
    reckv::Request request = {.user = 7, .candidates = {3, 150, 299}};
    for (int64_t item = 1; item <= 32; ++item) request.items.push_back(item);
    const reckv::Answer cached = Require(model.forward_with_kvcache({&request, 1}, cache))[0];
    const reckv::Answer plain = Require(model.forward_nokvcache({&request, 1}))[0];
    EXPECT_THAT(cached.logits, testing::Pointwise(testing::FloatNear(tolerance), plain.logits));
    return cached.tokens;
  }

  void ExpectSsdHit(const char* codec, const char* math, double tolerance) {
    fs::copy(fixtures / (std::string(codec) + "-" + math), folder);
    EXPECT_EQ(Score(codec, math, tolerance), (reckv::TokenCounts{.ssd = 32}));
  }

  const fs::path fixtures = kStored.parent_path() / "stored-inputs";
};

TEST_F(StoredInputs, Fp32Folder) { ExpectSsdHit("inputs", "fp32", 0.005); }
TEST_F(StoredInputs, Int16Folder) { ExpectSsdHit("inputs", "int16", 0.005); }
TEST_F(StoredInputs, Int8Folder) { ExpectSsdHit("inputs_int8", "fp32", 0.02); }
TEST_F(StoredInputs, Int4Folder) { ExpectSsdHit("inputs_int4", "fp32", 0.2); }

TEST_F(StoredInputs, RemoteValues) {
  if (!reckv::HaveRedisServer()) GTEST_SKIP() << "redis-server is not installed";
  const reckv::RedisServer server;
  for (const fs::path& file : fs::directory_iterator(fixtures / "remote-inputs_int8")) {
    std::string key = file.filename();
    std::ranges::replace(key, '_', ':');
    server.Call({"SET", key,
                 (std::ostringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str()});
  }
  options.remote_url = "redis://" + server.address();
  // Rounded inputs do not depend on the arithmetic that wrote them, which was fp32.
  EXPECT_EQ(Score("inputs_int8", "int16", 0.02), (reckv::TokenCounts{.remote = 32}));
}

}  // namespace
}  // namespace release
