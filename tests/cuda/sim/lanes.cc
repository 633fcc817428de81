#include "tests/cuda/sim/lanes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "tests/cuda/sim/fiber.h"
#include "tests/cuda/sim/machine.h"
#include "tests/cuda/sim/warp_instructions.h"

namespace reckv::sim {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kSharedCapacity = size_t{228} << 10;
constexpr size_t kCopyBytes = 16;

// What a lane is waiting for.
enum class Stop : uint8_t {
  kExit,
  kBlockBarrier,
  kWarpBarrier,
  kShuffle,
  kLoadMatrices,
  kLoadMatricesTransposed,
  kMmaBf16,
  kMmaFp16,
  kMmaTf32,
};

struct PendingCopy {
  void* to;
  const void* from;  // Null for zeros.
};

void LaneMain();

struct Lane {
  Fiber fiber{LaneMain};
  Stop stop = Stop::kExit;
  std::vector<PendingCopy> copies;
};

// The block that is running.
struct Block {
  int gpu = 0;
  const std::function<void()>* body = nullptr;
  size_t shared_bytes = 0;
  int lane_order = 0;  // The lane whose turn is t is t ^ lane_order.
  int turn = 0;
  bool vote_at_next_barrier = false;
  bool vote_at_last_barrier = false;
  Fiber scheduler;
  WarpOperands operands;
  std::array<Lane, kMaxThreads> lanes;
  alignas(128) std::array<std::byte, kSharedCapacity + kGuardBytes> shared;
};
Block block;

int LaneIndex() { return threadIdx.x % kWarpLanes; }

// Hands over to the next lane of the warp, or after the last to the scheduler.
void Wait(Stop stop) {
  Lane& lane = block.lanes[threadIdx.x];
  lane.stop = stop;
  if (++block.turn == kWarpLanes) {
    lane.fiber.SwitchTo(block.scheduler);
    return;
  }
  threadIdx.x += (block.turn ^ block.lane_order) - LaneIndex();
  lane.fiber.SwitchTo(block.lanes[threadIdx.x].fiber);
}

void LaneMain() {
  for (;;) {
    (*block.body)();
    Require(block.lanes[threadIdx.x].copies.empty(), "a thread ended with cp.async under way");
    Wait(Stop::kExit);
  }
}

// Runs a warp until it exits or is at a block barrier, and says which.
Stop RunWarp(int warp) {
  const Lane* lanes = &block.lanes[warp * kWarpLanes];
  for (;;) {
    block.turn = 0;
    threadIdx.x = warp * kWarpLanes + block.lane_order;
    block.scheduler.SwitchTo(block.lanes[threadIdx.x].fiber);
    const Stop stop = lanes[0].stop;
    Require(std::all_of(lanes, lanes + kWarpLanes, [&](const Lane& l) { return l.stop == stop; }),
            "the lanes of a warp diverged at an instruction that needs them all");
    switch (stop) {
      case Stop::kExit:
      case Stop::kBlockBarrier:
        return stop;
      case Stop::kWarpBarrier:
        break;
      case Stop::kShuffle:
        block.operands.ShuffleXor();
        break;
      case Stop::kLoadMatrices:
      case Stop::kLoadMatricesTransposed:
        block.operands.LoadMatrices(stop == Stop::kLoadMatricesTransposed);
        break;
      case Stop::kMmaBf16:
      case Stop::kMmaFp16:
        block.operands.Mma(stop == Stop::kMmaBf16 ? DType::kBf16 : DType::kFp16);
        break;
      case Stop::kMmaTf32:
        block.operands.MmaTf32();
        break;
    }
  }
}

void RunBlock(std::vector<int>& warps) {
  std::fill_n(block.shared.begin(), block.shared_bytes + kGuardBytes, kPoison);
  for (Stop stop = Stop::kBlockBarrier; stop != Stop::kExit;) {
    std::shuffle(warps.begin(), warps.end(), machine().random);
    block.lane_order = machine().Below(kWarpLanes);
    stop = RunWarp(warps[0]);
    for (size_t i = 1; i < warps.size(); ++i) {
      Require(RunWarp(warps[i]) == stop, "only some warps of a block reached __syncthreads");
    }
    block.vote_at_last_barrier = std::exchange(block.vote_at_next_barrier, false);
  }
  Require(IsPoison(&block.shared[block.shared_bytes], kGuardBytes),
          "a kernel wrote past its shared memory");
}

}  // namespace

void RunKernel(int gpu, const cudaLaunchConfig_t& config,
               const std::function<void()>& thread_body) {
  Require(config.blockDim.x % kWarpLanes == 0 && config.blockDim.y * config.blockDim.z == 1 &&
              config.gridDim.z == 1,
          "only whole warps in one dimension, and grids in two, are simulated");
  block.gpu = gpu;
  block.body = &thread_body;
  block.shared_bytes = config.dynamicSmemBytes;
  blockDim = config.blockDim;
  gridDim = config.gridDim;
  std::vector<int> warps(blockDim.x / kWarpLanes);
  std::iota(warps.begin(), warps.end(), 0);
  std::vector<unsigned> blocks(size_t{config.gridDim.x} * config.gridDim.y);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), machine().random);
  for (const unsigned index : blocks) {
    blockIdx = {index % config.gridDim.x, index / config.gridDim.x, 0};
    RunBlock(warps);
  }
}

std::byte* SharedMemory() { return block.shared.data(); }

void RequireShared(const void* address, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(block.shared.data());
  Require(offset < block.shared_bytes && offset + bytes <= block.shared_bytes,
          "an address lies outside the block's shared memory");
  Require(offset % bytes == 0, "an address in shared memory is misaligned");
}

void RequireGlobal(const void* address, size_t bytes) {
  Require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "a global address is misaligned");
  Require(machine().gpus[block.gpu].memory.Holds(address, bytes),
          "a global address lies outside the GPU's allocations");
}

bool SyncBlock(bool vote) {
  block.vote_at_next_barrier |= vote;
  Wait(Stop::kBlockBarrier);
  return block.vote_at_last_barrier;
}

void SyncWarp() { Wait(Stop::kWarpBarrier); }

float ShuffleXor(unsigned lanes, float value, int distance) {
  Require(lanes == 0xFFFFFFFF, "only shuffles of a whole warp are simulated");
  const int lane = LaneIndex();
  block.operands.values[lane] = value;
  block.operands.distance = distance;
  Wait(Stop::kShuffle);
  return block.operands.shuffled[lane];
}

void CopyAsync(void* shared, const void* global, bool present) {
  RequireShared(shared, kCopyBytes);
  if (present) RequireGlobal(global, kCopyBytes);
  std::fill_n(static_cast<std::byte*>(shared), kCopyBytes, kPoison);
  block.lanes[threadIdx.x].copies.push_back({shared, present ? global : nullptr});
}

void WaitForCopies() {
  static constexpr std::array<std::byte, kCopyBytes> kZeros = {};
  std::vector<PendingCopy>& copies = block.lanes[threadIdx.x].copies;
  for (const auto& [to, from] : copies) {
    std::memcpy(to, from != nullptr ? from : kZeros.data(), kCopyBytes);
  }
  copies.clear();
}

void LoadMatrices(bool transposed, uint32_t (&to)[4], const void* shared_row) {
  RequireShared(shared_row, kCopyBytes);
  const int lane = LaneIndex();
  block.operands.rows[lane] = shared_row;
  Wait(transposed ? Stop::kLoadMatricesTransposed : Stop::kLoadMatrices);
  std::memcpy(to, block.operands.loaded[lane], sizeof(to));
}

void Mma(DType dtype, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const int lane = LaneIndex();
  std::memcpy(block.operands.a[lane], a, sizeof(a));
  block.operands.b[lane][0] = b0;
  block.operands.b[lane][1] = b1;
  const Stop narrow = dtype == DType::kBf16 ? Stop::kMmaBf16 : Stop::kMmaFp16;
  Wait(dtype == DType::kFp32 ? Stop::kMmaTf32 : narrow);
  for (int i = 0; i < 4; ++i) {
    // Tensor cores add with truncation, here by dropping the bits that a float lacks.
    const double exact = double{sum[i]} + block.operands.sums[lane][i];
    sum[i] = static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(exact) >> 29 << 29));
  }
  if (machine().setup.wrong_mma && lane == 5) sum[1] += 1;
}

}  // namespace reckv::sim
