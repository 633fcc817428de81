#include "tests/support/fake_machine.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/status.h"
#include "storage/file.h"
#include "tests/support/status.h"

namespace reckv {

using std::chrono::microseconds;

// The pump runs only when its doorbell rings or its rest is over, as the real thread's does, so a
// lost wake-up shows as a timeout.
class FakeMachine::Clock final : public Scheduler {
 public:
  explicit Clock(FakeMachine& machine) : machine_(machine), doorbell_(Must(Doorbell::Create())) {}

  Time Now() override { return machine_.now_; }
  Status Start(Pump pump) override {
    pump_ = std::move(pump);
    due_ = Now();
    return {};
  }
  void Stop() override { pump_ = nullptr; }
  const std::shared_ptr<Doorbell>& doorbell() override { return doorbell_; }
  void Wait(Mutex& mutex, CondVar& /*changed*/, Time deadline) override
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    mutex.Unlock();
    machine_.Tick(deadline);
    mutex.Lock();
  }

  // When the pump next wants a turn.
  Time Due() {
    if (!pump_) return Time::max();
    if (due_ > Now() && doorbell_->Wait(Duration::zero())) due_ = Now();
    return due_;
  }
  void Turn() { due_ = Now() + pump_(); }

 private:
  FakeMachine& machine_;
  const std::shared_ptr<Doorbell> doorbell_;
  Pump pump_;
  Time due_;
};

class FakeMachine::Disk final : public IoEngine {
 public:
  Disk(FakeMachine& machine, std::shared_ptr<Doorbell> doorbell)
      : machine_(machine),
        doorbell_(std::move(doorbell)),
        folder_(static_cast<int>(machine.disks_.size())) {
    machine.disks_.push_back(this);
  }
  ~Disk() override { std::erase(machine_.disks_, this); }

  std::string_view name() const override { return "fake"; }

  void Submit(std::span<const IoRequest> requests) override {
    for (const IoRequest& request : requests) {
      const DiskFault fault =
          machine_.disk_fault ? machine_.disk_fault(folder_, request) : DiskFault{};
      busy_until_ =
          std::max(busy_until_, machine_.now_) +
          FromSeconds(static_cast<double>(request.bytes.size()) / machine_.disk_bytes_per_second);
      const Time due = busy_until_ + microseconds(20 + machine_.random_() % 100);
      pending_.emplace(fault.kind == DiskFault::kHang ? Time::max() : due,
                       std::pair(request, fault));
    }
    if (machine_.crashed_) FailAll();
  }

  void Reap(std::vector<IoCompletion>& completions) override {
    completions.insert(completions.end(), completed_.begin(), completed_.end());
    completed_.clear();
  }

  Time Due() const { return pending_.empty() ? Time::max() : pending_.begin()->first; }

  void CompleteNext() {
    const auto [request, fault] = pending_.extract(pending_.begin()).mapped();
    completed_.push_back({request.tag, Perform(request, fault)});
    if (fault.kind == DiskFault::kRepeat) completed_.push_back(completed_.back());
    doorbell_->Ring();
  }

  void Unhang() {
    while (auto hung = pending_.extract(Time::max())) {
      hung.key() = machine_.now_;
      pending_.insert(std::move(hung));
    }
  }

  void Crash() {
    for (auto& [due, job] : pending_) Perform(job.first, {DiskFault::kError, EIO});
    FailAll();
  }

 private:
  void FailAll() {
    for (auto& [due, job] : pending_) completed_.push_back({job.first.tag, -EIO});
    pending_.clear();
    doorbell_->Ring();
  }

  int64_t Perform(IoRequest request, const DiskFault& fault) {
    const int64_t size = std::ssize(request.bytes);
    if (request.op == IoOp::kSync) return fault.kind == DiskFault::kError ? -fault.error : 0;
    File& buffered = buffered_[request.fd];
    if (!buffered.is_open()) {
      buffered = Must(File::Open("/proc/self/fd/" + std::to_string(request.fd), O_RDWR));
    }
    request.fd = buffered.fd();

    const bool torn = fault.kind == DiskFault::kTorn && request.op == IoOp::kWrite;
    if (torn || fault.kind == DiskFault::kError || fault.kind == DiskFault::kShort) {
      const size_t sectors = machine_.random_() % (size / kSectorBytes + 1);
      request.bytes = request.bytes.first(sectors * kSectorBytes);
    } else if (fault.kind == DiskFault::kMisdirect && request.op == IoOp::kRead) {
      request.offset = machine_.random_() % (request.offset / kSectorBytes + 1) * kSectorBytes;
    }
    const int64_t moved = RunBlocking(request);
    return fault.kind == DiskFault::kError ? -fault.error : torn ? size : moved;
  }

  FakeMachine& machine_;
  const std::shared_ptr<Doorbell> doorbell_;
  const int folder_;
  Time busy_until_;
  std::multimap<Time, std::pair<IoRequest, DiskFault>> pending_;
  std::vector<IoCompletion> completed_;
  std::map<int, File> buffered_;  // The same files without O_DIRECT, by descriptor.
};

// Each kind of copy has a queue of its own, which runs as late as the generator lets it.
class FakeMachine::Gpu final : public Device {
 public:
  Gpu(FakeMachine& machine, const PoolShape& shape, int ordinal)
      : machine_(machine),
        bytes_(shape.page_layer_bytes()),
        memory_(shape.pool_bytes()),
        pool_{memory_.data(), shape.layer_stride_bytes(), shape.pages, shape.page_size, ordinal} {
    machine.gpus_.push_back(this);
  }
  ~Gpu() override {
    for (Gpu* gpu : machine_.gpus_) {
      for (FakeStream& queue : gpu->queues) queue.Synchronize();
    }
    for (const auto& stream : machine_.streams_) stream->Synchronize();
    std::erase(machine_.gpus_, this);
  }

  const PagePool& pool() const override { return pool_; }
  Status PinHost(std::span<std::byte> memory) override {
    machine_.pinned_bytes.push_back(memory.size());
    return {};
  }

  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    return Copy(queues[0], copies, [this](const HostCopy& copy) {
      std::memcpy(Page(copy.page, copy.layer), copy.host, bytes_);
    });
  }
  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    return Copy(queues[1], copies, [this](const HostCopy& copy) {
      std::memcpy(copy.host, Page(copy.page, copy.layer), bytes_);
    });
  }
  bool ReachesPeers() const override { return true; }
  Result<FencePtr> CopyFromPeer(Device& peer, std::span<const PeerCopy> copies) override {
    const bool fails = machine_.Chance(machine_.peer_failure_chance);
    const auto copy_one = [this, fails, from = static_cast<Gpu*>(&peer)](const PeerCopy& copy) {
      std::memcpy(Page(copy.to_page, copy.layer), from->Page(copy.from_page, copy.layer),
                  fails ? bytes_ / 2 : bytes_);
    };
    return Copy(queues[2], copies, copy_one, fails);
  }
  Result<FencePtr> Mark(Stream stream) override {
    return stream == nullptr ? nullptr : Event::After(*static_cast<FakeStream*>(stream), false);
  }

  std::array<FakeStream, 3> queues;

 private:
  struct Event final : Fence, std::enable_shared_from_this<Event> {
    static FencePtr After(FakeStream& queue, bool fails) {
      auto event = std::make_shared<Event>();
      event->queue = &queue;
      event->fails = fails;
      queue.work.emplace_back([event] { event->reached = true; });
      return event;
    }
    Result<bool> Reached() override {
      if (reached && fails) return Unavailable("injected failure of a copy");
      return reached;
    }
    Status Precede(Stream stream) override {
      auto wait = [event = shared_from_this()] {
        while (!event->reached) event->queue->RunOne();
      };
      stream == nullptr ? wait() : static_cast<FakeStream*>(stream)->work.push_back(wait);
      return {};
    }

    FakeStream* queue = nullptr;
    bool reached = false;
    bool fails = false;
  };

  template <typename Copies, typename CopyOne>
  Result<FencePtr> Copy(FakeStream& queue, Copies copies, CopyOne copy_one, bool fails = false) {
    if (machine_.Chance(machine_.device_failure_chance)) return Unavailable("injected failure");
    queue.work.emplace_back([copy_one, all = std::vector(copies.begin(), copies.end())] {
      for (const auto& copy : all) copy_one(copy);
    });
    return Event::After(queue, fails);
  }

  std::byte* Page(int32_t page, int32_t layer) const { return pool_.layer(layer) + page * bytes_; }

  FakeMachine& machine_;
  const size_t bytes_;
  std::vector<std::byte> memory_;
  const PagePool pool_;
};

FakeMachine::FakeMachine(uint64_t seed, int gpus)
    : random_(seed), gpu_count_(gpus), clock_(std::make_shared<Clock>(*this)) {}

FakeMachine::~FakeMachine() = default;

Platform FakeMachine::platform() {
  const auto open_devices = [this](const PoolShape& shape) -> Result<Devices> {
    Devices devices;
    for (int i = 0; i < gpu_count_; ++i) devices.push_back(std::make_unique<Gpu>(*this, shape, i));
    return devices;
  };
  const auto open_io_engine = [this](const IoEngineSetup& setup) {
    return Result<std::unique_ptr<IoEngine>>(std::make_unique<Disk>(*this, setup.doorbell));
  };
  return {"fake", open_devices, open_io_engine, clock_};
}

FakeStream* FakeMachine::NewStream() {
  return streams_.emplace_back(std::make_unique<FakeStream>()).get();
}

void FakeMachine::Tick(Time limit) {
  bool busy = false;
  const auto run_some = [&](FakeStream& queue) {
    busy |= !queue.work.empty();
    while (!queue.work.empty() && Chance(0.6)) queue.RunOne();
  };
  for (const auto& stream : streams_) run_some(*stream);
  for (Gpu* gpu : gpus_) std::ranges::for_each(gpu->queues, run_some);

  for (Disk* disk : disks_) {
    while (disk->Due() <= now_) disk->CompleteNext();
  }
  if (clock_->Due() <= now_) {
    busy = true;
    if (Chance(0.8)) clock_->Turn();
  }

  Time next = std::min(limit, clock_->Due());
  for (const Disk* disk : disks_) next = std::min(next, disk->Due());
  now_ = busy ? now_ + microseconds(5) : std::max(next, now_);
}

void FakeMachine::Run(Duration duration) {
  for (const Time end = now_ + duration; now_ < end;) Tick(end);
}

void FakeMachine::Unhang() {
  for (Disk* disk : disks_) disk->Unhang();
}

void FakeMachine::Crash() {
  crashed_ = true;
  for (Disk* disk : disks_) disk->Crash();
}

void FakeMachine::Reboot() { crashed_ = false; }

}  // namespace reckv
