// Every instruction that the kernels need beyond plain CUDA C++, each behind a thin wrapper. The
// simulator in tests/cuda has a header of the same name, and compiles all else as it is.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

namespace reckv::cuda {

struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};
struct Tf32 {};  // A float whose last 13 bits do not count.

__device__ inline float Widen(Bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
__device__ inline float Widen(Fp16 value) { return __half2float(__ushort_as_half(value.bits)); }

__device__ inline void Narrow(float value, Bf16& to) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
__device__ inline void Narrow(float value, Fp16& to) {
  to.bits = __half_as_ushort(__float2half_rn(value));
}

// Two elements in one register. The instruction names the high half first.
__device__ inline uint32_t PackPair(Bf16 /*type*/, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ inline uint32_t PackPair(Fp16 /*type*/, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The block's dynamic shared memory. The kernels have no other.
__device__ inline std::byte* SharedMemory() {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return shared_memory;
}

__device__ inline uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Starts a copy of 16 aligned bytes, or of 16 zeros if not `present`; `global` is then not read.
__device__ inline void CopyAsync(void* shared, const void* global, bool present) {
  // A source size of 0 would do the same, in more instructions.
  asm volatile(
      "{\n.reg .pred absent;\nsetp.eq.u32 absent, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, absent;\n\t}"
      :
      : "r"(SharedAddress(shared)), "l"(__cvta_generic_to_global(global)), "r"(present ? 1 : 0)
      : "memory");
}

// Waits for this thread's copies. Other threads see them only after a barrier.
__device__ inline void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
__device__ inline void LoadMatrices(uint32_t (&to)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(SharedAddress(shared_row))
               : "memory");
}
__device__ inline void LoadMatricesTransposed(uint32_t (&to)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(SharedAddress(shared_row))
               : "memory");
}

// sum[16x8] += a[16x16] b[16x8], each spread over the warp.
__device__ inline void Mma(Bf16 /*type*/, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                           uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
__device__ inline void Mma(Fp16 /*type*/, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                           uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sum[16x8] += a[16x8] b[8x8]
__device__ inline void Mma(Tf32 /*type*/, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                           uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// x / (1 + e^-x) on the special function unit, within a few float roundings. Dividing that by
// `divisor` takes no further instruction.
__device__ inline float Silu(float x, float divisor = 1) {
  constexpr float kLog2E = 1.44269504F;
  float power;
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(fmaf(power, divisor, divisor)));
  return x * sigmoid;
}

}  // namespace reckv::cuda
