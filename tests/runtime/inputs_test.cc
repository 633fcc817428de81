// The runtime's side of the inputs codecs, on the fake machine.
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

class InputsTest : public CacheTest {
 protected:
  InputsTest() {
    machine.emplace(/*seed=*/1);
    layout.inputs.width = layout.num_heads * layout.head_dim;
    options.offload_codec = OffloadCodec::kInputs;
    Size(16, 32, 32);
  }

  const ToyHistory history = HistoryOf(1, 256);
};

TEST_F(InputsTest, ACallerThatCannotRestoreIsRefused) {
  const History one = {history.user, history.tokens};
  EXPECT_TRUE(Fails(cache().Begin({&one, 1}), kInvalid, "must restore from layer inputs"));
  Close();
  layout.inputs = {};
  EXPECT_TRUE(Fails(TryOpen(), kInvalid, "use none, int8 or int4"));
}

TEST_F(InputsTest, TwoStepsShareOneReadAndOnlyACommitPublishes) {
  Place(history, Tier::kSsd);
  ToyPass first = Begin({history});
  ToyPass second = Begin({history});
  while (!first.ran_all_layers()) ASSERT_OK(first.RunLayer());
  EXPECT_EQ(stats().blocks.gpu, 0);
  ASSERT_OK(second.Finish());
  ASSERT_OK(first.Finish());
  EXPECT_EQ(stats().tokens.ssd, 2 * 256);
  EXPECT_EQ(stats().ssd_bytes_read, 8 * image().image_bytes());
  EXPECT_EQ(stats().blocks.gpu, 8);
}

TEST_F(InputsTest, ABlockWhoseOwnerIsForgottenMeanwhileIsNotPublished) {
  options.share_prefixes = true;
  Place(history, Tier::kCpu);
  ToyPass borrower = Begin({{.user = 2, .tokens = history.tokens}});
  while (!borrower.ran_all_layers()) ASSERT_OK(borrower.RunLayer());
  ASSERT_OK(cache().Forget(history.user));
  ASSERT_OK(borrower.Finish());
  EXPECT_EQ(stats().blocks.gpu, 0);
}

TEST_F(InputsTest, ASkippedWriteBackIsMadeUpWhileItsInputsLastAndCountedAfterThat) {
  machine->device_failure_chance = 1;
  Serve(history);
  machine->Run(std::chrono::milliseconds(20));
  machine->device_failure_chance = 0;
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().blocks.ssd, 8);

  // This one stays in the pool by being used, while others' inputs push its own out.
  machine->device_failure_chance = 1;
  const ToyHistory unlucky = HistoryOf(2, 128);
  for (UserId other = 10; other < 16; ++other) {
    for (const ToyHistory& next : {unlucky, HistoryOf(other, 128)}) {
      Serve(next);
      machine->Run(std::chrono::milliseconds(20));
    }
  }
  machine->device_failure_chance = 0;
  EXPECT_EQ(Serve(unlucky), TokenCounts{.gpu = 128});
  ASSERT_OK(cache().Flush());
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().blocks_without_inputs, 4);
  ASSERT_OK(cache().Evict(Tier::kGpu));
  EXPECT_EQ(Serve(unlucky), TokenCounts{.computed = 128});
}

TEST_F(InputsTest, ARestoredBlockWhoseStoredCopiesGoIsCounted) {
  Place(history, Tier::kSsd);
  Serve(history);
  for (const Tier tier : {Tier::kCpu, Tier::kSsd}) ASSERT_OK(cache().Evict(tier));
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().blocks_without_inputs, 8);
  EXPECT_THAT(PrometheusText(stats()), testing::HasSubstr(R"(offload_codec="inputs")"));
}

TEST_F(InputsTest, ThePlannerCountsTheProjection) {
  options.restore = Restore::kAuto;
  Place(history, Tier::kCpu);
  const auto serve = [&](double restore_seconds) {
    EXPECT_OK(cache().Evict(Tier::kGpu));
    return Serve(
        history,
        {.cost = {{.seconds_per_token = 1e-3, .restore_seconds_per_token = restore_seconds}}});
  };
  EXPECT_EQ(serve(0.5e-3), TokenCounts{.cpu = 256});
  EXPECT_EQ(serve(1.5e-3), TokenCounts{.computed = 256});
}

}  // namespace
}  // namespace reckv
