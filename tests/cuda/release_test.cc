#include "tests/cuda/targets.h"
#include "tests/support/release_property.h"

namespace reckv {
namespace {

using ReleaseContract = EachTargetTest;

TEST_P(ReleaseContract, AReleaseKeepsExactlyTheBlocksThatItLeavesAlone) {
  constexpr uint64_t kSeeds = 16;
  const uint64_t first = (target().seed + uint64_t{3} * GTEST_FLAG_GET(random_seed)) * kSeeds;
  for (uint64_t seed = first; seed < first + kSeeds && !HasFailure(); ++seed)
    ReleaseProperty::Check(seed, target().device);
  // Some seeds force int16 on a model that fails its proof.
  EXPECT_THAT(TakeWarnings(), testing::MatchesRegex("(int16 moves [^\n]*\n)*"));
}

INSTANTIATE_TEST_SUITE_P(On, ReleaseContract, testing::ValuesIn(Targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace reckv
