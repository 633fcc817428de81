// In the manual's terms, a lane is thread t = lane % 4 of group g = lane / 4, and 16-bit element i
// of a fragment sits in register i / 2, in the low half if i is even.
#include "tests/cuda/sim/warp_instructions.h"

#include <bit>
#include <cstring>
#include <vector>

#include "base/float16.h"

namespace reckv::sim {
namespace {

uint16_t Element(const uint32_t* registers, int i) { return registers[i / 2] >> (i % 2 * 16); }

// The float that each bit pattern stands for.
std::vector<float> ValueTable(float (*widen)(uint16_t)) {
  std::vector<float> table(1 << 16);
  for (size_t bits = 0; bits < table.size(); ++bits) table[bits] = widen(bits);
  return table;
}

}  // namespace

void WarpOperands::ShuffleXor() {
  for (int lane = 0; lane < kWarpLanes; ++lane) shuffled[lane] = values[lane ^ distance];
}

void WarpOperands::LoadMatrices(bool transposed) {
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    std::memcpy(matrices[lane / 8][lane % 8], rows[lane], sizeof(matrices[0][0]));
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const int g = lane / 4;
    const int t = lane % 4;
    for (int j = 0; j < 4; ++j) {
      const uint32_t low = transposed ? matrices[j][2 * t][g] : matrices[j][g][2 * t];
      const uint32_t high = transposed ? matrices[j][2 * t + 1][g] : matrices[j][g][2 * t + 1];
      loaded[lane][j] = low | high << 16;
    }
  }
}

void WarpOperands::Mma(DType dtype) {
  static const std::vector<float> bf16_values = ValueTable(Bf16ToFloat);
  static const std::vector<float> fp16_values = ValueTable(Fp16ToFloat);
  const float* value = (dtype == DType::kBf16 ? bf16_values : fp16_values).data();

  float a_matrix[16][16];
  float b_matrix[16][8];
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const int g = lane / 4;
    const int t = lane % 4;
    for (int i = 0; i < 8; ++i) {
      a_matrix[g + 8 * (i / 2 % 2)][2 * t + i % 2 + 8 * (i / 4)] = value[Element(a[lane], i)];
    }
    for (int i = 0; i < 4; ++i) {
      b_matrix[2 * t + i % 2 + 8 * (i / 2)][g] = value[Element(b[lane], i)];
    }
  }
  using Quad = float __attribute__((vector_size(16)));  // Left to itself, GCC stays scalar here.
  Quad b_rows[16][2];
  std::memcpy(b_rows, b_matrix, sizeof(b_rows));
  float product[16][8];
  for (int m = 0; m < 16; ++m) {
    Quad row[2] = {};
    for (int k = 0; k < 16; ++k) {
      row[0] += a_matrix[m][k] * b_rows[k][0];
      row[1] += a_matrix[m][k] * b_rows[k][1];
    }
    std::memcpy(product[m], row, sizeof(row));
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      sums[lane][i] = product[lane / 4 + 8 * (i / 2)][2 * (lane % 4) + i % 2];
    }
  }
}

void WarpOperands::MmaTf32() {
  const auto value = [](uint32_t bits) { return std::bit_cast<float>(bits & 0xFFFFE000); };
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int column = 2 * (lane % 4) + i % 2;
      sums[lane][i] = 0;
      for (int k = 0; k < 8; ++k) {
        sums[lane][i] +=
            value(a[lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2]) * value(b[column * 4 + k % 4][k / 4]);
      }
    }
  }
}

}  // namespace reckv::sim
