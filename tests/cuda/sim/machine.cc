#include "tests/cuda/sim/machine.h"

#include <chrono>
#include <utility>

namespace reckv::sim {
namespace {

std::mutex mutex;
std::unique_ptr<Machine> instance;

}  // namespace

Machine& machine() {
  if (instance == nullptr) instance = std::make_unique<Machine>(Setup());
  return *instance;
}

Call::Call() : lock_(mutex) {}

Call::~Call() {
  for (Gpu& gpu : machine().gpus) gpu.memory.Close();
}

Machine::Machine(const Setup& chosen) : setup(chosen), random(chosen.seed + 1) {
  for (int gpu = 0; gpu < setup.gpus; ++gpu) {
    gpus.emplace_back(setup.memory_bytes).default_stream = AddStream(gpu);
  }
}

int Machine::CurrentGpu() {
  gpus.at(current_gpu).has_context = true;
  return current_gpu;
}

CUstream_st* Machine::AddStream(int gpu) {
  streams_.emplace_back().gpu = gpu;
  return &streams_.back();
}

CUstream_st& Machine::Resolve(cudaStream_t stream) {
  const int gpu = CurrentGpu();
  if (stream == nullptr) return *gpus[gpu].default_stream;
  Require(!stream->destroyed, "a stream was used after it was destroyed");
  return *stream;
}

void Machine::Queue(CUstream_st& stream, Operation operation) {
  Require(!stream.capture, "only kernels belong in RecKV's graphs");
  stream.queue.push_back(std::move(operation));
  MaybeRunAhead();
}

cudaError_t Machine::Launch(cudaStream_t stream, std::function<void()> kernel) {
  CUstream_st& target = Resolve(stream);
  if (target.gpu != CurrentGpu()) return cudaErrorInvalidResourceHandle;
  Operation operation{[this, own = target.gpu, kernel = std::move(kernel)] {
    for (int gpu = 0; gpu < setup.gpus; ++gpu) {
      if (gpu != own) gpus[gpu].memory.Close();
    }
    gpus[own].memory.Open();
    kernel();
  }};
  if (target.capture) {
    if (target.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    target.capture->operations.push_back(std::move(operation));
  } else {
    ++counters.kernel_launches;
    Queue(target, std::move(operation));
  }
  return cudaSuccess;
}

bool Machine::Passed(Point point) {
  return point.stream == nullptr || point.stream->finished >= point.count;
}

bool Machine::Advance(CUstream_st& stream) {
  Require(!stream.advancing, "streams wait for each other in a circle");
  stream.advancing = true;
  const Operation& next = stream.queue.front();
  bool ready = !(next.stuck && next.stuck());
  while (ready && !Passed(next.after)) ready = Advance(*next.after.stream);
  if (ready) {
    if (next.run) next.run();
    stream.queue.pop_front();
    ++stream.finished;
  }
  stream.advancing = false;
  return ready;
}

void Machine::MaybeRunAhead() {
  const int eagerness = static_cast<int>(setup.seed % 3);
  if (eagerness == 0 || Below(eagerness == 1 ? 8 : 2) != 0) return;
  std::vector<CUstream_st*> busy;
  for (CUstream_st& stream : streams_) {
    if (!stream.queue.empty()) busy.push_back(&stream);
  }
  if (busy.empty()) return;
  CUstream_st& stream = *busy[Below(static_cast<int>(busy.size()))];
  for (int burst = 1 + Below(8); burst > 0 && !stream.queue.empty(); --burst) Advance(stream);
}

bool Machine::RunUntil(Point point) {
  for (MaybeRunAhead(); !Passed(point); MaybeRunAhead()) {
    if (!Advance(*point.stream)) return false;
  }
  return true;
}

void Machine::WaitFor(Point point) {
  Require(RunUntil(point), "the host waits for work that will never finish");
}

void Machine::SynchronizeGpu(int gpu) {
  ++counters.device_synchronizations;
  for (CUstream_st& stream : streams_) {
    if (stream.gpu == gpu) WaitFor(stream.End());
  }
}

void Machine::BeforeFree() {
  ++counters.frees;
  if (setup.frees_wait) SynchronizeGpu(CurrentGpu());
}

bool Machine::BreaksCapture(CUstream_st& stream) {
  if (stream.capture) stream.capture->invalidated = true;
  return stream.capture.has_value();
}

bool Machine::BreaksCapturesOn(int gpu) {
  bool breaks = false;
  for (CUstream_st& stream : streams_) breaks |= stream.gpu == gpu && BreaksCapture(stream);
  return breaks;
}

bool Machine::BreaksAnyCapture() {
  bool breaks = false;
  for (CUstream_st& stream : streams_) {
    if (!stream.capture || capture_mode == cudaStreamCaptureModeRelaxed) continue;
    const cudaStreamCaptureMode begun = stream.capture->mode;
    if (stream.capture->thread == std::this_thread::get_id()
            ? begun != cudaStreamCaptureModeRelaxed
            : begun == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal) {
      breaks = BreaksCapture(stream);
    }
  }
  return breaks;
}

void BlockUntil(const std::function<bool()>& done, const char* otherwise) {
  const auto locked = [&] {
    const Call call;
    return done();
  };
  for (int waited_ms = 0; !locked(); ++waited_ms) {
    Require(waited_ms < 10'000, otherwise);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void EnterAllocator() {
  std::shared_ptr<bool> aborted;
  {
    const Call call;
    aborted = call->lone_nccl_kernel;
    if (aborted == nullptr) return;
    ++call->allocators_behind_nccl;
  }
  BlockUntil([&] { return *aborted; }, "an allocation waits for an NCCL kernel that waits for it");
  --Call()->allocators_behind_nccl;
}

void Reset(const Setup& setup) {
  const Call call;
  instance = std::make_unique<Machine>(setup);
  current_gpu = 0;
}

Counters ReadCounters() { return Call()->counters; }

bool HasContext(int ordinal) { return Call()->gpus.at(ordinal).has_context; }

void FailCall(int64_t calls_before) {
  const Call call;
  call->failing_call = call->counters.calls + calls_before;
}

void LoseContexts(bool lost) { Call()->lost = lost; }

void SetNcclFault(NcclFault fault) { Call()->nccl_fault = fault; }

void BetweenNcclLaunches(std::function<void()> action) {
  Call()->between_nccl_launches = std::move(action);
}

void SubstituteKernels(KernelSubstitute substitute) { Call()->substitute = std::move(substitute); }

}  // namespace reckv::sim
