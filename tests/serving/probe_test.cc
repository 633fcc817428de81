#include "serving/probe.h"

#include <gmock/gmock.h>

#include "tests/hstu/model_test.h"

namespace reckv::serving {
namespace {

TEST(ProbeTest, ItHitsInBothTiersAndRefusesKAndVOfOtherWeights) {
  ModelConfig config = TestConfig();
  config.max_seq_len = 80;
  // The two have the same rows, so under one name they have the same keys.
  const Weights sound = Must(RandomWeights(config, 1));
  Weights changed = sound;
  std::swap(changed.layers[0], changed.layers[1]);
  const Model model = Must(MakeModel(sound, CpuOptions()));
  const Model other = Must(MakeModel(changed, CpuOptions()));
  for (const Model* const one : {&model, &other})
    ModelCore::Of(*one)->loaded().RenameWeights("the same");

  KvCache cache = Must(OpenProbeCache(CpuOptions(), model.kv_layout()));
  EXPECT_OK(ProbeModel(model, &cache));
  EXPECT_EQ(cache.Stats().tokens.gpu, 32);
  EXPECT_EQ(cache.Stats().tokens.cpu, 64);
  EXPECT_OK(ProbeModel(other, nullptr));
  EXPECT_THAT(ProbeModel(other, &cache).message(), testing::HasSubstr("from the cache and"));
}

}  // namespace
}  // namespace reckv::serving
