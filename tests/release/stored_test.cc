// SSD folders that release 320eca2 wrote must keep serving.
// Never edit this file to follow a change of the format. If it breaks, users lose data.
#include "reckv/hstu.h"
#include "tests/release/caller.h"

namespace release {
namespace {

class StoredByRelease : public ReleaseTest {
 protected:
  void ExpectCodecHit(const char* name, reckv::OffloadCodec codec, float max_code) {
    fs::copy(kStored / name, folder);
    options.offload_codec = codec;
    reckv::KvCache cache = Require(reckv::KvCache::Open(options, kLayout));
    const Served served = Serve(cache, 7, 128);
    EXPECT_EQ(served.tokens, (reckv::TokenCounts{.ssd = 128}));
    EXPECT_LE(served.worst_error, 1.02 / max_code);  // Half a step of a row that spans [-1, 1].
  }

  void ExpectRankerHit(const std::string& name, reckv::Request request, double rounding) {
    fs::copy(kStored / ("ranker-" + name), folder);
    options.page_size = 16;
    options.prefix_cache_min_tokens = 0;
    const reckv::Model model = Require(reckv::Model::Load(kModels / name, options));
    reckv::KvCache cache = Require(reckv::KvCache::Open(options, model.kv_layout()));
    request.candidates = {3, 150, 299};
    const reckv::Answer cached = Require(model.forward_with_kvcache({&request, 1}, cache))[0];
    const reckv::Answer plain = Require(model.forward_nokvcache({&request, 1}))[0];

    EXPECT_EQ(cached.tokens.ssd, 48)
        << "The keys or the model's hash have changed, so every stored block now misses. That is "
           "right only if the ranker's arithmetic version was raised; then write the ranker's "
           "folders again with write_fixtures.py.";
    EXPECT_THAT(cached.logits, testing::Pointwise(testing::FloatNear(rounding), plain.logits))
        << "Stored blocks no longer agree with the forward pass. A deliberate change of the "
           "arithmetic must raise the ranker's arithmetic version, so that they miss.";
  }

  static std::vector<int64_t> Ids(int64_t count, int64_t step, int64_t rows) {
    std::vector<int64_t> ids(count);
    for (int64_t i = 0; i < count; ++i) ids[i] = i * step % rows;
    return ids;
  }
};

TEST_F(StoredByRelease, Int8Folder) { ExpectCodecHit("ssd-int8", reckv::OffloadCodec::kInt8, 255); }

TEST_F(StoredByRelease, Int4Folder) { ExpectCodecHit("ssd-int4", reckv::OffloadCodec::kInt4, 15); }

TEST_F(StoredByRelease, RankerFolderWithContextAndActions) {
  ExpectRankerHit(
      "context",
      {.user = 7, .context = {11, 2}, .items = Ids(24, 37, 300), .actions = Ids(24, 1, 7)}, 2e-4);
}

TEST_F(StoredByRelease, RankerFolderWithItemsOnly) {
  ExpectRankerHit("items-only", {.user = 7, .items = Ids(50, 37, 300)}, 5e-3);
}

}  // namespace
}  // namespace release
