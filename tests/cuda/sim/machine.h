// The state behind the simulated libraries, and the scheduler of their streams.
//
// Nothing runs in the background. Queued work runs inside later calls: what the caller waits for,
// and as much else as the seed decides. So a run with one thread repeats exactly.
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "tests/cuda/sim/gpu_memory.h"
#include "tests/cuda/sim/simulator.h"

namespace reckv::sim {

// The moment at which a stream has finished its first `count` operations.
struct Point {
  CUstream_st* stream = nullptr;  // Null for a moment that has always passed.
  uint64_t count = 0;
};

struct Operation {
  std::function<void()> run;
  Point after;
  std::function<bool()> stuck;  // While this is true the operation does not end.
};

struct Capture {
  std::thread::id thread;
  cudaStreamCaptureMode mode;
  bool invalidated = false;
  std::vector<Operation> operations;
};

}  // namespace reckv::sim

struct CUstream_st {
  reckv::sim::Point End() { return {this, finished + queue.size()}; }

  int gpu = 0;
  bool destroyed = false;
  bool advancing = false;
  uint64_t finished = 0;
  std::deque<reckv::sim::Operation> queue;
  std::optional<reckv::sim::Capture> capture;
};

namespace reckv::sim {

struct Gpu {
  explicit Gpu(size_t memory_bytes) : memory(memory_bytes) {}

  GpuMemory memory;
  bool has_context = false;
  CUstream_st* default_stream = nullptr;
  std::map<const void*, size_t> shared_bytes_allowed;  // By kernel, where above the default.
};

class Machine {
 public:
  explicit Machine(const Setup& chosen);

  int Below(int bound) { return static_cast<int>(random() % bound); }

  // The calling thread's GPU. Using it creates its context, as in CUDA.
  int CurrentGpu();
  CUstream_st* AddStream(int gpu);
  // Null is the default stream of the current GPU.
  CUstream_st& Resolve(cudaStream_t stream);

  void Queue(CUstream_st& stream, Operation operation);
  // Queues a kernel of the current GPU, or records it if the stream is capturing.
  cudaError_t Launch(cudaStream_t stream, std::function<void()> kernel);

  static bool Passed(Point point);
  // Runs what `point` depends on. False if some of that is stuck.
  bool RunUntil(Point point);
  void WaitFor(Point point);
  void SynchronizeGpu(int gpu);
  void BeforeFree();

  // For calls that capture forbids. If they say yes, they have also spoiled the capture.
  static bool BreaksCapture(CUstream_st& stream);
  bool BreaksAnyCapture();
  bool BreaksCapturesOn(int gpu);  // Whatever their mode.

  const Setup setup;
  std::minstd_rand random;
  Counters counters;
  int64_t failing_call = -1;
  bool lost = false;
  NcclFault nccl_fault = NcclFault::kNone;
  std::function<void()> between_nccl_launches;
  // While an NCCL kernel spins for a peer that is yet to be launched: whether it has been aborted.
  std::shared_ptr<bool> lone_nccl_kernel;
  int allocators_behind_nccl = 0;  // They hold the driver's lock, so that peer cannot be launched.
  KernelSubstitute substitute;
  std::deque<Gpu> gpus;
  std::map<const std::byte*, size_t> pinned;  // Start to size.

 private:
  // Finishes the stream's next operation, unless that is stuck.
  bool Advance(CUstream_st& stream);
  void MaybeRunAhead();

  std::deque<CUstream_st> streams_;
};

// Only while a Call is alive.
Machine& machine();

// Held for the length of every simulated call. Device memory closes when it ends.
class Call {
 public:
  Call();
  ~Call();

  Machine* operator->() const { return &machine(); }
  // Whether this is the call that FailCall chose. Calls that release something never ask.
  bool Fails() const {
    return machine().counters.calls++ == machine().failing_call || machine().lost;
  }

 private:
  std::lock_guard<std::mutex> lock_;
};

// For what another thread must end. These two are called without a Call.
void BlockUntil(const std::function<bool()>& done, const char* otherwise);
// An allocation or a free may wait for the running kernels, and keeps others from being launched.
void EnterAllocator();

inline thread_local int current_gpu = 0;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

}  // namespace reckv::sim
