// The controls of the simulated GPUs. docs/internals/cuda.md says what they do and do not prove.
//
// A misuse for which CUDA documents an error gets that error. One whose effect is undefined, or
// that would hang, aborts the program with a message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <typeinfo>
#include <vector>

namespace reckv::sim {

enum class NcclFault : uint8_t { kNone, kRefusesCalls, kFailsLater, kStalls };

// The defaults are two small GPUs with the least shared memory that RecKV supports.
struct Setup {
  // Chooses the order of streams, blocks, warps and lanes. With a multiple of 3, no work runs until
  // something waits for it. With other seeds, streams also run ahead at random.
  uint32_t seed = 0;
  int gpus = 2;
  int major = 8;
  int minor = 6;
  int multiprocessors = 6;
  int shared_bytes_per_block = 99 * 1024;
  size_t memory_bytes = size_t{1} << 30;
  size_t graph_bytes = 0;      // What each executable graph takes of that.
  int driver_version = 13000;  // 0 for none.
  bool has_batch_copies = true;
  int max_pitch = INT32_MAX;
  bool uses_host_pointers = true;  // False under WSL2, where a batch must not name host memory.
  bool loads_kernels = true;  // False for a GPU that gets only PTX, under a driver too old for it.
  bool has_cublas = true;
  std::vector<float> algorithm_ms = {1};  // What a product takes under each that cuBLASLt offers.
  bool has_nccl = true;
  bool wrong_mma = false;  // The tensor cores give wrong sums.
  bool frees_wait = true;  // For the GPU's work. CUDA says that they may, and promises nothing.
};

struct Counters {
  int64_t calls = 0;  // Those that FailCall can strike.
  int64_t allocations = 0;
  int64_t frees = 0;
  int64_t captures = 0;
  int64_t heuristics = 0;  // cuBLASLt's searches for an algorithm.
  int64_t device_synchronizations = 0;
  int64_t kernel_launches = 0;  // Made one by one; cuBLASLt's count too.
  int64_t graph_launches = 0;
  float product_ms = 0;  // Of those that have run. It is the clock, since nothing else takes time.
  int64_t single_copies = 0;
  int64_t batch_copies = 0;
  int64_t strided_copies = 0;  // Whether single or in a batch.
  int64_t nccl_messages = 0;
  int64_t live_resources = 0;  // Memory, streams, events, graphs, handles and descriptors.
};

// Starts afresh. Nothing made before may be used afterwards.
void Reset(const Setup& setup);

Counters ReadCounters();
bool HasContext(int ordinal);

// Makes one call to CUDA or cuBLASLt fail without effect, after `calls_before` more have succeeded.
void FailCall(int64_t calls_before);
// Makes every such call fail from now on, as after a kernel's illegal access.
void LoseContexts(bool lost = true);
void SetNcclFault(NcclFault fault);
// Calls `action` once: when NCCL has launched the next message's sender, but not its receiver.
void BetweenNcclLaunches(std::function<void()> action);

// Offered each launch, with its argument. What it returns, unless that is empty, runs on each
// thread in place of the kernel.
struct KernelLaunch {
  const std::type_info& argument_type;
  std::span<const std::byte> argument;
  unsigned grid_rows;
};
using KernelSubstitute = std::function<std::function<void()>(const KernelLaunch&)>;
void SubstituteKernels(KernelSubstitute substitute);

}  // namespace reckv::sim
