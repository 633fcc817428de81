// What runtime/device.h promises, on every kind of device.
#include "runtime/device_choice.h"
#include "tests/cuda/devices.h"
#include "tests/cuda/targets.h"

namespace reckv {
namespace {

class DeviceContract : public EachTargetTest {
 protected:
  static Devices Open(const std::string& option, const PoolShape& shape = kSmallPool) {
    return Must(OpenDevices(Must(ChooseDevice(option)), shape));
  }
};

TEST_P(DeviceContract, PagesComeBackAsTheyWentAcrossPinnedRanges) {
  CopyBench bench(Open(target().device));
  EXPECT_EQ(bench.device().pool().cuda_device, on_gpu() ? 0 : -1);
  ASSERT_OK(Await(bench.device().Upload(bench.Whole(bench.source(), 3))));
  std::vector<HostCopy> backwards = bench.Whole(bench.sink(), 3);
  std::reverse(backwards.begin(), backwards.end());
  ASSERT_OK(Await(bench.device().Download(backwards)));
  EXPECT_TRUE(bench.SinkEqualsSource());

  // Now neighbours on both sides, from end to end.
  ASSERT_OK(Await(bench.device().Download(bench.Whole(bench.sink()))));
  EXPECT_FALSE(bench.SinkEqualsSource());
  ASSERT_OK(Await(bench.device().Upload(bench.Whole(bench.source()))));
  ASSERT_OK(Await(bench.device().Download(bench.Whole(bench.sink()))));
  EXPECT_TRUE(bench.SinkEqualsSource());
}

TEST_P(DeviceContract, UploadsFinishInOrder) {
  CopyBench bench(Open(target().device));
  const FencePtr first = Must(bench.device().Upload(bench.Whole(bench.source(), 5)));
  ASSERT_OK(Await(bench.device().Upload(bench.Whole(bench.source()))));
  EXPECT_TRUE(first == nullptr || Must(first->Reached()));
  ASSERT_OK(Await(bench.device().Download(bench.Whole(bench.sink()))));
  EXPECT_TRUE(bench.SinkEqualsSource());
}

TEST_P(DeviceContract, AStreamWaitsForTheFenceThatPrecedesIt) {
  CopyBench bench(Open(target().device));
  const FencePtr uploaded = Must(bench.device().Upload(bench.Whole(bench.source())));
  if (uploaded != nullptr) {
    ASSERT_OK(uploaded->Precede(nullptr));
  }
  ASSERT_OK(Await(bench.device().Mark(nullptr)));
  ASSERT_OK(Await(bench.device().Download(bench.Whole(bench.sink()))));
  EXPECT_TRUE(bench.SinkEqualsSource());
}

TEST_P(DeviceContract, CopyingNothingSucceeds) {
  CopyBench bench(Open(target().device));
  EXPECT_OK(Await(bench.device().Upload({})));
  EXPECT_OK(Await(bench.device().Download({})));
  EXPECT_FALSE(bench.device().ReachesPeers());
}

TEST_P(DeviceContract, ClosingWaitsForCopiesUnderWay) {
  const Arena host = Must(Arena::Map(2 * kSmallPool.page_layer_bytes()));
  const std::span<std::byte> source = host.bytes().first(kSmallPool.page_layer_bytes());
  std::fill(source.begin(), source.end(), std::byte{7});
  {
    const Devices devices = Open(target().device);
    ASSERT_OK(devices[0]->PinHost(host.bytes()));
    ASSERT_OK(Await(devices[0]->Upload({{{1, 1, source.data()}}})));
    ASSERT_OK(devices[0]->Download({{{1, 1, source.data() + source.size()}}}));
  }
  EXPECT_THAT(host.bytes().last(source.size()), testing::Each(std::byte{7}));
}

TEST_P(DeviceContract, APoolThatCannotFitIsRefused) {
  PoolShape huge = kSmallPool;
  huge.pages = 1 << 30;
  EXPECT_TRUE(Fails(OpenDevices(Must(ChooseDevice(target().device)), huge),
                    StatusCode::kResourceExhausted, "GiB"));
}

TEST_P(DeviceContract, PagesCrossBetweenGpusInBothDirections) {
  if (!HasTwoGpus()) GTEST_SKIP() << "this needs two GPUs";
  // 36 MiB, which is more than one message.
  const PoolShape large = {{.num_layers = 2, .num_heads = 4, .head_dim = 256}, 32, 144};
  const PoolShape& shape = target().seed == 0 ? large : kSmallPool;
  CopyBench bench(Open("cuda:1,0", shape), shape);
  ASSERT_TRUE(bench.device(1).ReachesPeers());
  ASSERT_OK(Await(bench.device(0).Upload(bench.Whole(bench.source()))));
  ASSERT_OK(Await(bench.device(1).CopyFromPeer(bench.device(0), bench.Across(1))));
  ASSERT_OK(Await(bench.device(0).CopyFromPeer(bench.device(1), bench.Across(2))));
  for (const auto& [index, shift] : {std::pair(1, 1), std::pair(0, 3)}) {
    std::fill(bench.sink().begin(), bench.sink().end(), std::byte{0});
    ASSERT_OK(Await(bench.device(index).Download(bench.Whole(bench.sink(), shift))));
    EXPECT_TRUE(bench.SinkEqualsSource()) << "on device " << index;
  }
}

INSTANTIATE_TEST_SUITE_P(On, DeviceContract, testing::ValuesIn(Targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace reckv
