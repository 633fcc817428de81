#include <cstring>

#include "base/float16.h"
#include "device/cpu/codec_kernels.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

// The format as device/codec.h words it.
float ValueOf(const EncodedLayer& layer, const std::vector<std::byte>& encoded, size_t row, int i) {
  RowRange range{};
  std::memcpy(&range, &encoded[row * sizeof(range)], sizeof(range));
  const auto byte = static_cast<int>(encoded[layer.CodesOffset(row) + i % layer.code_bytes()]);
  const int code = (i < layer.code_bytes() ? byte : byte >> 4) & layer.max_code();
  return Bf16ToFloat(range.offset) + static_cast<float>(code) * Bf16ToFloat(range.scale);
}

void CheckRoundTrip(const cpu::CodecKernels& kernels, const EncodedLayer& layer, DType dtype) {
  SCOPED_TRACE(testing::Message() << kernels.target << ", " << layer.max_code() << " codes, dtype "
                                  << static_cast<int>(dtype) << ", head_dim " << layer.head_dim);
  std::mt19937 random(layer.head_dim);
  std::normal_distribution<float> normal(0, 2);
  const size_t count = layer.rows * layer.head_dim;
  std::vector<std::byte> page(count * ElementBytes(dtype));
  for (size_t i = 0; i < count; ++i) {
    const float x =
        i < static_cast<size_t>(layer.head_dim) ? 1.5F : normal(random);  // One flat row.
    StoreElement(dtype, x / (1 + std::exp(-x)), page.data(), i);
  }
  std::vector<std::byte> encoded(layer.bytes());
  std::vector<std::byte> decoded(page.size());
  kernels.encode(layer, dtype, page.data(), encoded.data());
  kernels.decode(layer, dtype, encoded.data(), decoded.data());

  const float rounding = dtype == DType::kBf16 ? 0x1p-8F : dtype == DType::kFp16 ? 0x1p-11F : 1e-6F;
  for (size_t row = 0; row < layer.rows; ++row) {
    std::vector<float> values(layer.head_dim);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = LoadElement(dtype, page.data(), row * layer.head_dim + i);
    }
    const auto [low, high] = std::ranges::minmax(values);
    const float step =
        1.01F * (high - low + std::abs(low) / 128) / static_cast<float>(layer.max_code());
    for (int i = 0; i < layer.head_dim; ++i) {
      const float stored = ValueOf(layer, encoded, row, i);
      ASSERT_NEAR(stored, values[i], step / 2 + 1e-6);
      ASSERT_NEAR(LoadElement(dtype, decoded.data(), row * layer.head_dim + i), stored,
                  std::abs(stored) * rounding + 1e-6);
    }
  }
}

TEST(CodecKernelsTest, EveryTargetCopiesAnySizeToAnyAddress) {
  constexpr size_t kLarge = 64 * kKiB;
  std::vector<std::byte> from(kLarge + 64);
  std::ranges::generate(from, [random = std::mt19937(1)]() mutable { return std::byte(random()); });
  for (const cpu::CodecKernels* kernels : cpu::SupportedCodecKernels()) {
    for (const size_t bytes : {size_t{0}, size_t{100}, kLarge, kLarge + 2}) {
      // One of the offsets is aligned for every vector.
      for (size_t offset = 0; offset < 64; offset += 8) {
        std::vector<std::byte> to(kLarge + 128);
        std::vector<std::byte> expected = to;
        std::copy_n(&from[2], bytes, &expected[offset]);
        kernels->copy(&from[2], bytes, &to[offset]);
        ASSERT_TRUE(to == expected) << kernels->target << ", " << bytes << " bytes at " << offset;
      }
    }
  }
}

TEST(CodecKernelsTest, EveryTargetIsWithinHalfAStep) {
  for (const cpu::CodecKernels* kernels : cpu::SupportedCodecKernels()) {
    for (const OffloadCodec codec : {OffloadCodec::kInt8, OffloadCodec::kInt4}) {
      for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
        for (const int head_dim : {1, 2, 7, 16, 33, 50, 256}) {
          CheckRoundTrip(*kernels, {codec, 6, head_dim}, dtype);
        }
      }
    }
  }
}

constexpr int kOddWidth = 19;

// Sets one element of the middle of three rows of ones, and gives all three after a round trip.
std::vector<float> RoundTripWith(const cpu::CodecKernels& kernels, OffloadCodec codec, DType dtype,
                                 int column, float value) {
  const EncodedLayer layer = {codec, 3, kOddWidth};
  std::vector<float> values(layer.rows * layer.head_dim, 1);
  values[layer.head_dim + column] = value;
  std::vector<std::byte> page(values.size() * ElementBytes(dtype));
  for (size_t i = 0; i < values.size(); ++i) StoreElement(dtype, values[i], page.data(), i);
  std::vector<std::byte> encoded(layer.bytes());
  kernels.encode(layer, dtype, page.data(), encoded.data());
  kernels.decode(layer, dtype, encoded.data(), page.data());
  for (size_t i = 0; i < values.size(); ++i) values[i] = LoadElement(dtype, page.data(), i);
  return values;
}

TEST(CodecKernelsTest, EveryTargetKeepsWhatIsNotFiniteInItsRow) {
  for (const cpu::CodecKernels* kernels : cpu::SupportedCodecKernels()) {
    for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
      for (const float poison : {NAN, INFINITY, -INFINITY}) {
        for (const int column : {0, 5, kOddWidth - 1}) {
          const std::vector<float> values =
              RoundTripWith(*kernels, OffloadCodec::kInt4, dtype, column, poison);
          for (size_t i = 0; i < values.size(); ++i) {
            ASSERT_TRUE(i / kOddWidth == 1 ? std::isnan(values[i]) : values[i] == 1)
                << kernels->target << ": " << poison << " at " << column << " gave " << values[i]
                << " at " << i;
          }
        }
      }
    }
  }
}

TEST(CodecKernelsTest, EveryTargetKeepsTheLargestFp16Finite) {
  for (const cpu::CodecKernels* kernels : cpu::SupportedCodecKernels()) {
    for (const float value : {kLargestFp16, -kLargestFp16}) {
      EXPECT_NEAR(RoundTripWith(*kernels, OffloadCodec::kInt8, DType::kFp16, 0, value)[kOddWidth],
                  value, 256)
          << kernels->target;
    }
  }
}

class CodecTest : public CacheTest {
 protected:
  CodecTest() { options.offload_codec = OffloadCodec::kInt8; }

  // The toy model would object to the loss, so this only leases, waits and commits.
  TokenCounts ServeUnchecked() {
    ToyPass pass = Begin({HistoryOf(1, 256)});
    for (int layer = 0; layer < layout.num_layers; ++layer) Must(pass.step().WaitLayer(layer));
    Must(pass.step().Commit());
    Must(cache().Flush());
    return pass.tokens();
  }
};

TEST_F(CodecTest, DefaultModelsBlocksShrinkAsPromised) {
  layout = {8, 4, 256, DType::kBf16, "default"};
  EXPECT_LE(image().image_bytes() * 1.85, kMiB);
  options.offload_codec = OffloadCodec::kInt4;
  EXPECT_LE(image().image_bytes() * 3.5, kMiB);
}

TEST_F(CodecTest, BlockIsEncodedOnce) {
  ServeUnchecked();
  ASSERT_OK(cache().Evict(Tier::kGpu));
  EXPECT_EQ(ServeUnchecked(), (TokenCounts{.cpu = 256}));
  ASSERT_OK(cache().Evict(Tier::kCpu));
  EXPECT_EQ(ServeUnchecked(), (TokenCounts{.gpu = 256}));
  EXPECT_EQ(stats().blocks.cpu, 0);
}

TEST_F(CodecTest, ExactCacheRefusesALossyFolder) {
  ServeUnchecked();
  Close();
  options.offload_codec = OffloadCodec::kNone;
  EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "offload_codec=int8"));
}

}  // namespace
}  // namespace reckv
