#include "benchmarks/paced/paced_gpu.h"

#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "base/status.h"
#include "device/copy_planner.h"
#include "hstu/model.h"
#include "runtime/cache_core.h"

namespace reckv::bench {
namespace {

Time PacedNow() { return std::chrono::steady_clock::now(); }

void SleepUntil(Time time) {
  // The usual 50 µs of oversleeping would count as the host's.
  [[maybe_unused]] static thread_local const int slack = prctl(PR_SET_TIMERSLACK, 1);
  std::this_thread::sleep_until(time);
}

}  // namespace

// Kernels or copies, which a GPU does one at a time.
class Timeline {
 public:
  // Gives the time at which the work ends. It fills the gaps that earlier work has left.
  Time Book(Time earliest, double seconds) {
    const MutexLock lock(mutex_);
    booked_seconds_ += seconds;
    const Time now = PacedNow();
    busy_.erase(busy_.begin(), busy_.upper_bound(now));
    Time begin = std::max(earliest, now);
    Time end = begin + FromSeconds(seconds);
    for (auto next = busy_.upper_bound(begin); next != busy_.end() && next->second <= end;) {
      end += next->first - std::max(next->second, begin);
      begin = std::min(begin, next->second);
      next = busy_.erase(next);
    }
    busy_.emplace(end, begin);
    return end;
  }

  double booked_seconds() const {
    const MutexLock lock(mutex_);
    return booked_seconds_;
  }

 private:
  mutable Mutex mutex_;
  std::map<Time, Time> busy_ ABSL_GUARDED_BY(mutex_);  // Each stretch's start, by its end.
  double booked_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A Stream points to one of these, which holds the time at which its work so far ends. The null
// stream has no work, and waits for nothing.
using PacedStream = std::atomic<Time>;

class PacedGpu {
 public:
  explicit PacedGpu(const PacedCosts& paced) : costs(paced) {}

  // A stream stays valid as long as its backend, so passes take turns with these.
  PacedStream& NextStream() { return streams_[passes_++ % streams_.size()]; }

  const PacedCosts costs;
  Timeline kernels, uploads, downloads;
  std::atomic<uint64_t> upload_descriptors = 0;
  std::atomic<uint64_t> download_descriptors = 0;
  std::atomic<uint64_t> fence_polls = 0;

 private:
  std::array<PacedStream, 1024> streams_ = {};
  std::atomic<size_t> passes_ = 0;
};

namespace {

class PacedFence final : public Fence {
 public:
  PacedFence(PacedGpu& gpu, Time reached_at) : gpu_(gpu), reached_at_(reached_at) {}

  Result<bool> Reached() override {
    ++gpu_.fence_polls;
    return PacedNow() >= reached_at_;
  }
  Status Precede(Stream stream) override {
    if (stream == nullptr) return {};
    auto& ends = *static_cast<PacedStream*>(stream);
    ends = std::max(ends.load(), reached_at_);
    return {};
  }

 private:
  PacedGpu& gpu_;
  const Time reached_at_;
};

class PacedDevice final : public Device {
 public:
  // The devices of one cache share the starts of its pinned ranges, which come in ascending order.
  using Pinned = std::shared_ptr<std::vector<const std::byte*>>;

  PacedDevice(PacedGpu& gpu, int ordinal, const PoolShape& shape, Pinned pinned)
      : gpu_(gpu),
        shape_(shape),
        pool_({nullptr, 0, shape.pages, shape.page_size, ordinal}),
        planner_(shape, gpu.costs.max_pitch_bytes),
        pinned_(std::move(pinned)) {}

  const PagePool& pool() const override { return pool_; }
  Status PinHost(std::span<std::byte> memory) override {
    pinned_->push_back(memory.data());
    return {};
  }

  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    const size_t descriptors =
        CopyPlanner::CountCopies(planner_.Plan(/*up=*/true, copies, *pinned_));
    gpu_.upload_descriptors += descriptors;
    return Copy(gpu_.uploads, descriptors, copies.size() * shape_.host_layer_bytes());
  }
  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    const size_t descriptors =
        CopyPlanner::CountCopies(planner_.Plan(/*up=*/false, copies, *pinned_));
    gpu_.download_descriptors += descriptors;
    return Copy(gpu_.downloads, descriptors, copies.size() * shape_.host_layer_bytes());
  }

  // A peer's pages come over the bus, as they do on a machine without NVLink.
  bool ReachesPeers() const override { return true; }
  Result<FencePtr> CopyFromPeer(Device& /*peer*/, std::span<const PeerCopy> copies) override {
    return Copy(gpu_.uploads, copies.size(), copies.size() * shape_.page_layer_bytes());
  }

  Result<FencePtr> Mark(Stream stream) override {
    if (stream == nullptr) return FencePtr();
    return {std::make_shared<PacedFence>(gpu_, static_cast<PacedStream*>(stream)->load())};
  }

 private:
  FencePtr Copy(Timeline& bus, size_t descriptors, size_t bytes) {
    const Time queued =
        PacedNow() + FromSeconds(gpu_.costs.descriptor_seconds * static_cast<double>(descriptors));
    while (PacedNow() < queued) {
    }
    const double seconds = static_cast<double>(bytes) / gpu_.costs.bus_bytes_per_second;
    return std::make_shared<PacedFence>(gpu_, bus.Book(queued, seconds));
  }

  PacedGpu& gpu_;
  const PoolShape shape_;
  const PagePool pool_;
  const CopyPlanner planner_;
  const Pinned pinned_;
};

class PacedPass final : public Pass {
 public:
  PacedPass(PacedGpu& gpu, int layers) : gpu_(gpu), layers_(layers), ends_(gpu.NextStream()) {}

  Stream stream() override { return &ends_; }

  Result<PagePool> ScratchPool(int32_t pages, int32_t page_size, int /*layers*/) override {
    return PagePool{.pages = pages, .page_size = page_size};
  }

  Status Prepare(const PassPlan& plan, const PagePool& /*pool*/) override {
    const PacedCosts& costs = gpu_.costs;
    layer_seconds_ = (costs.pass_seconds + costs.candidate_seconds * plan.candidate_rows() +
                      costs.history_seconds * plan.history_rows) /
                     layers_;
    return {};
  }

  // The first segment and the last each hold half a layer.
  Status RunSegments(int first, int end) override {
    const double layers = std::min<double>(end - 0.5, layers_) - std::max(first - 0.5, 0.0);
    ends_ = gpu_.kernels.Book(ends_, layers * layer_seconds_);
    return {};
  }

  Status Restore(int /*layer*/) override {
    return InvalidArgument("a paced GPU has no cost for layer inputs; use another offload_codec");
  }

  Status Throttle() override {
    SleepUntil(std::exchange(throttled_, ends_));
    return {};
  }

  Status ReadOutputs(std::span<float> outputs) override {
    SleepUntil(ends_);
    std::ranges::fill(outputs, 0);
    return {};
  }

 private:
  PacedGpu& gpu_;
  const int layers_;
  PacedStream& ends_;
  Time throttled_ = {};
  double layer_seconds_ = 0;
};

class PacedBackend final : public Backend {
 public:
  PacedBackend(PacedGpu& gpu, int layers) : gpu_(gpu), layers_(layers) {}

  Result<std::unique_ptr<Pass>> StartPass() override {
    return {std::make_unique<PacedPass>(gpu_, layers_)};
  }

 private:
  PacedGpu& gpu_;
  const int layers_;
};

}  // namespace

PacedMachine::PacedMachine(int gpus, const PacedCosts& costs) {
  while (std::ssize(gpus_) < gpus) gpus_.push_back(std::make_unique<PacedGpu>(costs));
}

PacedMachine::~PacedMachine() = default;

Result<Model> PacedMachine::OpenModel(Weights weights, const Options& options) const {
  Backends backends;
  for (const std::unique_ptr<PacedGpu>& gpu : gpus_)
    backends.push_back(std::make_unique<PacedBackend>(*gpu, weights.config.num_layers));
  return ModelCore::Open(std::move(weights), options, {}, {.gpus = std::move(backends)});
}

Result<KvCache> PacedMachine::OpenCache(const Options& options, const KvLayout& layout) const {
  RECKV_ASSIGN_OR_RETURN(Platform platform, Platform::For({.device = "cpu"}));
  platform.device_name = DeviceChoice::FirstGpus(gpus_.size()).name();
  platform.open_devices = [this](const PoolShape& shape) -> Result<Devices> {
    const auto pinned = std::make_shared<std::vector<const std::byte*>>();
    Devices devices;
    for (const std::unique_ptr<PacedGpu>& gpu : gpus_)
      devices.push_back(std::make_unique<PacedDevice>(*gpu, std::ssize(devices), shape, pinned));
    return devices;
  };
  return CacheCore::Open(options, layout, std::move(platform));
}

PacedCounts PacedMachine::Counts() const {
  PacedCounts counts;
  for (const std::unique_ptr<PacedGpu>& gpu : gpus_) {
    counts.busy_seconds += gpu->kernels.booked_seconds();
    counts.upload_descriptors += gpu->upload_descriptors;
    counts.download_descriptors += gpu->download_descriptors;
    counts.fence_polls += gpu->fence_polls;
  }
  return counts;
}

}  // namespace reckv::bench
