// Measures what bounds RecKV on GPU 0: the bus and the linears. The status is 3 if no GPU works.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/float16.h"
#include "base/units.h"
#include "device/cuda/gpus.h"
#include "hstu/backend/cuda/linears.h"
#include "storage/arena.h"

namespace reckv::cuda {
namespace {

double SecondsSince(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The median seconds of `work`, which waits for its own completion.
Result<double> Time(absl::FunctionRef<Status()> work) {
  std::vector<double> samples;
  for (int i = 0; i < 11; ++i) {
    const auto start = std::chrono::steady_clock::now();
    RECKV_RETURN_IF_ERROR(work());
    samples.push_back(SecondsSince(start));
  }
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

// 64 MiB in 8 layers, as the default model's history of 1,024 events takes, in scattered pieces of
// 4 KiB for each token of a page. The default page of 32 tokens makes them 128 KiB.
Status MeasureBus(int page_size) {
  const PoolShape shape = {
      {.num_layers = 8, .num_heads = 4, .head_dim = 256}, page_size, 2048 / page_size};
  RECKV_ASSIGN_OR_RETURN(const Arena host, Arena::Map(shape.pool_bytes()));
  RECKV_ASSIGN_OR_RETURN(const Devices devices, OpenGpus({{0}}, shape));
  Device& device = *devices[0];
  RECKV_RETURN_IF_ERROR(device.PinHost(host.bytes()));

  std::vector<HostCopy> copies;
  for (int i = 0; i < shape.pages * shape.layout.num_layers; ++i) {
    copies.push_back(
        {i * 7 % shape.pages, i / shape.pages, host.data() + i * shape.page_layer_bytes()});
  }
  for (const bool up : {true, false}) {
    const auto direction = up ? &Device::Upload : &Device::Download;
    double queueing_seconds = 0;
    const auto move_all = [&]() -> Status {
      const auto start = std::chrono::steady_clock::now();
      FencePtr last;
      for (size_t first = 0; first < copies.size(); first += shape.pages) {
        RECKV_ASSIGN_OR_RETURN(last,
                               (device.*direction)(std::span(copies).subspan(first, shape.pages)));
      }
      queueing_seconds = SecondsSince(start);
      for (bool reached = false; !reached;) {
        RECKV_ASSIGN_OR_RETURN(reached, last->Reached());
      }
      return {};
    };
    RECKV_ASSIGN_OR_RETURN(const double seconds, Time(move_all));
    std::printf("%-8s 64 MiB in pieces of %4zu KiB: %7.3f ms, %5.1f GB/s, %5.2f us to queue each\n",
                up ? "upload" : "download", shape.page_layer_bytes() / kKiB, seconds * 1e3,
                static_cast<double>(shape.pool_bytes()) / seconds * 1e-9,
                queueing_seconds * 1e6 / static_cast<double>(copies.size()));
  }
  return {};
}

// The default model's uvqk linear, for a hit, for no cache, and for enough rows to reach the peak.
Status MeasureLinears(int most_rows, int inputs, int outputs) {
  RECKV_ON_GPU(0);
  RECKV_ASSIGN_OR_RETURN(const GpuTraits gpu, ReadTraits(0));
  RECKV_ASSIGN_OR_RETURN(const OwnedStream stream, MakeStream(0));
  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<Linears> linears,
                         Linears::Open(gpu, Linears::AdvisedWorkspaceBytes(gpu)));
  // Not zeros, which a GPU multiplies faster because they draw less power.
  std::vector<uint16_t> values(static_cast<size_t>(std::max(most_rows, outputs)) * inputs);
  for (size_t i = 0; i < values.size(); ++i) values[i] = FloatToBf16(i * 37 % 201 / 100.0F - 1);
  RECKV_ASSIGN_OR_RETURN(const DeviceMemory operand,
                         CopyToDevice(0, std::as_bytes(std::span(values)), stream.get()));
  RECKV_ASSIGN_OR_RETURN(const DeviceMemory y, AllocateDevice(0, size_t{2} * most_rows * outputs));

  constexpr int kRepeats = 20;
  for (const int rows : {most_rows / 64, most_rows * 9 / 64, most_rows}) {
    const auto repeat = [&]() -> Status {
      for (int i = 0; i < kRepeats; ++i) {
        RECKV_RETURN_IF_ERROR(linears->Run({DType::kBf16, DType::kBf16, rows, inputs, outputs,
                                            outputs, operand.get(), operand.get(), y.get()},
                                           stream.get()));
      }
      return Check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
    };
    RECKV_ASSIGN_OR_RETURN(const double seconds, Time(repeat));
    std::printf("bf16 linear %5d x %d x %d: %8.1f us, %6.1f TFLOP/s\n", rows, inputs, outputs,
                seconds / kRepeats * 1e6,
                2.0 * rows * inputs * outputs * kRepeats / seconds * 1e-12);
  }
  return {};
}

// As the tests do before they run.
Status FindGpu() {
  RECKV_RETURN_IF_ERROR(CountGpus().status());
  return CheckGpu(0);
}

Status Measure() {
  for (const int page_size : {4, 8, 16, 32, 128, 2048})
    RECKV_RETURN_IF_ERROR(MeasureBus(page_size));
  return MeasureLinears(16384, 1024, 4096);
}

}  // namespace
}  // namespace reckv::cuda

int main() {  // NOLINT(bugprone-exception-escape)
  const reckv::Status gpu = reckv::cuda::FindGpu();
  const reckv::Status status = gpu.ok() ? reckv::cuda::Measure() : gpu;
  if (!status.ok()) std::fprintf(stderr, "cuda_ceilings: %s\n", status.message().c_str());
  if (!gpu.ok()) return 3;
  return status.ok() ? 0 : 1;
}
