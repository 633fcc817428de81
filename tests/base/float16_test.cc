#include "base/float16.h"

#include <gtest/gtest.h>

namespace reckv {
namespace {

// Every finite value converts back to itself, and a midpoint goes to its even neighbour.
void ExpectRoundsToNearestEven(float (*widen)(uint16_t), uint16_t (*narrow)(float),
                               uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(bits);
    const float middle = low + (widen(bits + 1) - low) / 2;
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(-low), bits | 0x8000);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(NAN))));
}

TEST(Float16Test, Bf16RoundsToNearestEven) {
  EXPECT_EQ(Bf16ToFloat(0x3FC0), 1.5F);
  ExpectRoundsToNearestEven(Bf16ToFloat, FloatToBf16, 0x7F80);
}

TEST(Float16Test, Fp16RoundsToNearestEven) {
  EXPECT_EQ(Fp16ToFloat(0x3E00), 1.5F);
  EXPECT_EQ(Fp16ToFloat(0x0001), 0x1p-24F);
  EXPECT_EQ(FloatToFp16(65520.0F), 0x7C00);
  ExpectRoundsToNearestEven(Fp16ToFloat, FloatToFp16, 0x7C00);
}

}  // namespace
}  // namespace reckv
