#include "tests/support/fake_machine.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/status.h"
#include "device/cpu/codec_kernels.h"
#include "storage/io/file.h"
#include "tests/support/status.h"

namespace reckv {

using std::chrono::microseconds;

namespace {

// `pending` maps times to requests; those that hang are at the end of time.
template <typename Pending>
void Postpone(Pending& pending, Duration duration) {
  for (auto& [due, request] : std::exchange(pending, {})) {
    pending.emplace(due == Time::max() ? due : due + duration, request);
  }
}

void RunOthers(std::function<void()>& hook) {
  if (auto others = std::exchange(hook, nullptr)) {
    others();
    hook = std::move(others);
  }
}

}  // namespace

// A round runs only when the doorbell rings or its rest is over, as the real thread's does, so a
// lost wake-up shows as a timeout. Jobs run between rounds, in the generator's order.
class FakeMachine::Clock final : public Scheduler {
 public:
  explicit Clock(FakeMachine& machine) : machine_(machine) {}

  Time Now() override { return machine_.Look(); }
  Status Start(Round round, const Threads& threads) override {
    has_device_threads_ = threads.device_nodes.size() > 1;
    round_ = std::move(round);
    due_ = machine_.now_;
    return {};
  }
  void Stop() override {
    round_ = nullptr;
    waiting_.clear();
    finished_.clear();
  }
  const std::shared_ptr<Doorbell>& doorbell() override { return doorbell_; }
  void Post(Job job) override { waiting_.push_back(std::move(job)); }
  std::list<Job> TakeFinished() override { return std::exchange(finished_, {}); }

  void Wait(FairMutex& mutex, Signal& /*signal*/, Time deadline) override {
    const Time before = machine_.now_;
    mutex.unlock();
    const bool idled = machine_.Tick(deadline);
    machine_.idle_ = idled ? machine_.idle_ + (machine_.now_ - before) : Duration();
    machine_.longest_idle = std::max(machine_.longest_idle, machine_.idle_);
    RunOthers(machine_.while_waiting);
    mutex.lock();
  }
  bool Yield(FairMutex& mutex) override {
    if (in_round_) return false;  // A call that waited here could never be served.
    mutex.unlock();
    machine_.Tick(machine_.now_);
    RunOthers(machine_.while_yielding);
    mutex.lock();
    return true;
  }
  uint32_t blocks_per_yield() const override { return machine_.blocks_per_yield; }

  // When the next round is due.
  Time Due() {
    if (!round_) return Time::max();
    if (doorbell_->Wait(Duration::zero())) due_ = machine_.now_;
    return due_;
  }
  void Turn() {
    in_round_ = true;
    const Duration rest = round_();
    in_round_ = false;
    due_ = machine_.now_ + rest;
    for (auto job = waiting_.begin(); job != waiting_.end();) {
      const auto next = job++;
      if (next->kind == Job::Kind::kInline ||
          (next->kind == Job::Kind::kDevice && !has_device_threads_))
        Run(next);
    }
  }
  // False if the workers have nothing to do.
  bool Work() {
    const bool busy = !waiting_.empty();
    while (!waiting_.empty() && machine_.Chance(0.6)) {
      const auto job =
          std::next(waiting_.begin(), static_cast<ptrdiff_t>(machine_.random_() % waiting_.size()));
      Run(std::find_if(waiting_.begin(), job, [&](const Job& earlier) {
        return job->kind == Job::Kind::kDevice && earlier.kind == job->kind &&
               earlier.device == job->device;
      }));
    }
    return busy;
  }

 private:
  void Run(std::list<Job>::iterator job) {
    job->run();
    if (job->done) doorbell_->Ring();
    finished_.splice(finished_.end(), waiting_, job);
  }

  FakeMachine& machine_;
  const std::shared_ptr<Doorbell> doorbell_ = Must(Doorbell::Create());
  Round round_;
  bool has_device_threads_ = false;
  bool in_round_ = false;
  Time due_;
  std::list<Job> waiting_;
  std::list<Job> finished_;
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
          FromSeconds(static_cast<double>(request.size()) / machine_.disk_bytes_per_second);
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

  // The engine's threads are stopped along with the process.
  void Delay(Duration duration) {
    busy_until_ += duration;
    Postpone(pending_, duration);
  }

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
    const auto size = static_cast<int64_t>(request.size());
    if (request.op == IoOp::kSync) return fault.kind == DiskFault::kError ? -fault.error : 0;
    File& buffered = buffered_[request.fd];
    if (!buffered.is_open()) {
      buffered = Must(File::Open("/proc/self/fd/" + std::to_string(request.fd), O_RDWR));
    }
    request.fd = buffered.fd();

    std::vector<iovec> scattered(request.scattered.begin(), request.scattered.end());
    request.scattered = scattered;
    const bool torn = fault.kind == DiskFault::kTorn && request.op == IoOp::kWrite;
    if (torn || fault.kind == DiskFault::kError || fault.kind == DiskFault::kShort) {
      size_t left = machine_.random_() % (size / kSectorBytes + 1) * kSectorBytes;
      if (scattered.empty()) request.bytes = request.bytes.first(left);
      for (iovec& part : scattered) left -= part.iov_len = std::min(part.iov_len, left);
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

// One server. Requests end in order, but for those that hang: they end when it gives up on them.
class FakeMachine::Store final : public RemoteStore {
 public:
  Store(FakeMachine& machine, RemoteSetup setup) : machine_(machine), setup_(std::move(setup)) {
    machine.store_ = this;
  }
  ~Store() override { machine_.store_ = nullptr; }

  void Submit(std::span<const RemoteRequest> requests) override {
    for (const RemoteRequest& request : requests) {
      const DiskFault fault = machine_.remote_fault ? machine_.remote_fault(request) : DiskFault{};
      busy_until_ =
          std::max(busy_until_, machine_.now_) +
          FromSeconds(static_cast<double>(request.bytes.size()) / machine_.remote_bytes_per_second);
      const Duration delay =
          fault.kind == DiskFault::kHang ? Duration(setup_.timeout) : microseconds(100);
      pending_.emplace(busy_until_ + delay, std::pair(request, fault));
    }
  }
  void Reap(std::vector<RemoteCompletion>& completions) override {
    completions.insert(completions.end(), completed_.begin(), completed_.end());
    completed_.clear();
  }

  bool Reaches(const BlockKey& /*key*/) const override { return nodes_down() == 0; }
  bool Accepts(const BlockKey& key) const override { return Reaches(key); }
  void ReportTimeout(const BlockKey& /*key*/) override {
    if (nodes_down() > 0) return;
    down_until_ = machine_.now_ + std::chrono::milliseconds(250);
    ++outages_;
  }
  size_t nodes_down() const override { return machine_.now_ < down_until_ ? 1 : 0; }
  uint64_t outages() const override { return outages_; }

  Status EraseIf(size_t head_bytes, const HeadTest& doomed) override {
    if (machine_.remote_fault && machine_.Chance(0.1)) return Unavailable("injected failure");
    machine_.Run(microseconds(200));
    std::erase_if(machine_.remote_values, [&](const auto& value) {
      return doomed(std::span(value.second).first(std::min(head_bytes, value.second.size())));
    });
    machine_.Run(microseconds(200));
    return {};
  }

  Time Due() const { return pending_.empty() ? Time::max() : pending_.begin()->first; }
  void Delay(Duration duration) {
    busy_until_ += duration;
    Postpone(pending_, duration);
  }
  void CompleteNext() {
    const auto [request, fault] = pending_.extract(pending_.begin()).mapped();
    completed_.push_back({request.tag, Perform(request, fault.kind)});
    setup_.doorbell->Ring();
  }

 private:
  RemoteOutcome Perform(const RemoteRequest& request, DiskFault::Kind fault) {
    if (fault == DiskFault::kHang || machine_.crashed_) return RemoteOutcome::kUnreachable;
    if (fault == DiskFault::kError) return RemoteOutcome::kRefused;
    auto& values = machine_.remote_values;
    const std::pair key(request.key.high, request.key.low);
    if (request.op == RemoteRequest::Op::kErase) {
      values.erase(key);
    } else if (request.op == RemoteRequest::Op::kWrite) {
      const size_t kept = request.bytes.size() / (fault == DiskFault::kTorn ? 2 : 1);
      values[key].assign(request.bytes.begin(), request.bytes.begin() + kept);
    } else {
      if (fault == DiskFault::kShort) values.erase(key);  // Evicted.
      const auto found = fault == DiskFault::kMisdirect ? values.begin() : values.find(key);
      if (found == values.end() || found->second.size() <= request.offset) {
        return RemoteOutcome::kAbsent;
      }
      if (found->second.size() < request.offset + request.bytes.size()) {
        return RemoteOutcome::kDamaged;
      }
      std::memcpy(request.bytes.data(), &found->second[request.offset], request.bytes.size());
    }
    return RemoteOutcome::kDone;
  }

  FakeMachine& machine_;
  const RemoteSetup setup_;
  Time busy_until_;
  Time down_until_;
  uint64_t outages_ = 0;
  std::multimap<Time, std::pair<RemoteRequest, DiskFault>> pending_;
  std::vector<RemoteCompletion> completed_;
};

// Each kind of copy has a queue of its own, which runs as late as the generator lets it.
class FakeMachine::Gpu final : public Device {
 public:
  Gpu(FakeMachine& machine, const PoolShape& shape, int ordinal)
      : machine_(machine),
        shape_(shape),
        bytes_(shape.page_layer_bytes()),
        memory_(shape.device_bytes()),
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
  int numa_node() const override { return pool_.cuda_device; }
  Status PinHost(std::span<std::byte> memory) override {
    machine_.pinned_bytes.push_back(memory.size());
    return {};
  }

  bool copies_with_cpu() const override { return with_cpu_; }
  Result<FencePtr> Upload(std::span<const HostCopy> copies) override {
    if (machine_.on_copy) machine_.on_copy(/*up=*/true, copies);
    return Copy(queues[0], copies, [this](const HostCopy& copy) {
      std::byte* const page = shape_.UploadTarget(pool_, copy);
      if (!shape_.encodes_kv()) return codec_.copy(copy.host, shape_.host_layer_bytes(), page);
      codec_.decode(shape_.encoded(), shape_.layout.dtype, copy.host, page);
    });
  }
  Result<FencePtr> Download(std::span<const HostCopy> copies) override {
    if (machine_.on_copy) machine_.on_copy(/*up=*/false, copies);
    return Copy(queues[1], copies, [this](const HostCopy& copy) {
      const std::byte* const page = shape_.DownloadSource(pool_, copy);
      if (!shape_.encodes_kv()) return codec_.copy(page, shape_.host_layer_bytes(), copy.host);
      codec_.encode(shape_.encoded(), shape_.layout.dtype, page, copy.host);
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
    RunOthers(machine_.in_driver);
    return stream == nullptr ? nullptr
                             : Event::After(machine_, *static_cast<FakeStream*>(stream), false);
  }

  std::array<FakeStream, 3> queues;

 private:
  struct Event final : Fence, std::enable_shared_from_this<Event> {
    static FencePtr After(FakeMachine& machine, FakeStream& queue, bool fails) {
      auto event = std::make_shared<Event>();
      event->machine = &machine;
      event->queue = &queue;
      event->fails = fails;
      queue.work.emplace_back([event] { event->reached = true; });
      return event;
    }
    Result<bool> Reached() override {
      RunOthers(machine->in_driver);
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

    FakeMachine* machine = nullptr;
    FakeStream* queue = nullptr;
    bool reached = false;
    bool fails = false;
  };

  template <typename Copies, typename CopyOne>
  Result<FencePtr> Copy(FakeStream& queue, Copies copies, CopyOne copy_one, bool fails = false) {
    if (machine_.Chance(machine_.device_failure_chance)) return Unavailable("injected failure");
    if (with_cpu_ && &queue != &queues[2]) {
      for (const auto& copy : copies) copy_one(copy);
      return FencePtr();
    }
    queue.work.emplace_back([copy_one, all = std::vector(copies.begin(), copies.end())] {
      for (const auto& copy : all) copy_one(copy);
    });
    return Event::After(machine_, queue, fails);
  }

  std::byte* Page(int32_t page, int32_t layer) const { return pool_.layer(layer) + page * bytes_; }

  FakeMachine& machine_;
  const bool with_cpu_ = machine_.copies_with_cpu;
  const PoolShape shape_;
  const cpu::CodecKernels& codec_ = *cpu::SupportedCodecKernels().front();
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
  const auto open_remote_store = [this](const RemoteSetup& setup) {
    return Result<std::unique_ptr<RemoteStore>>(std::make_unique<Store>(*this, setup));
  };
  return {"fake", open_devices, open_io_engine, clock_, open_remote_store, {}, topology};
}

FakeStream* FakeMachine::NewStream() {
  return streams_.emplace_back(std::make_unique<FakeStream>()).get();
}

Time FakeMachine::Look() {
  now_ +=
      Duration(1 + random_() % (Chance(0.02) ? longest_look : Duration(microseconds(1))).count());
  if (stop_ > Duration::zero() && looks_until_stop_-- == 0) {
    const Duration stop = std::exchange(stop_, {});
    now_ += stop;
    stopped += stop;
    for (Disk* disk : disks_) disk->Delay(stop);
    if (store_ != nullptr) store_->Delay(stop);
  }
  return now_;
}

void FakeMachine::StopProcess(Duration duration, int looks) {
  stop_ = duration;
  looks_until_stop_ = looks;
}

bool FakeMachine::Tick(Time limit) {
  bool busy = false;
  const auto run_some = [&](FakeStream& queue) {
    busy |= !queue.work.empty();
    while (!queue.work.empty() && Chance(0.6)) queue.RunOne();
  };
  for (const auto& stream : streams_) run_some(*stream);
  for (Gpu* gpu : gpus_)
    std::ranges::for_each(std::span(gpu->queues).subspan(uploads_hang ? 1 : 0), run_some);

  for (Disk* disk : disks_) {
    while (disk->Due() <= now_) disk->CompleteNext();
  }
  while (store_ != nullptr && store_->Due() <= now_) store_->CompleteNext();
  const bool starving = now_ < threads_starve_until;
  busy |= starving || clock_->Work();
  if (!starving && clock_->Due() <= now_) {
    busy = true;
    if (Chance(0.8)) clock_->Turn();
  }

  Time next = store_ != nullptr ? store_->Due() : Time::max();
  for (const Disk* disk : disks_) next = std::min(next, disk->Due());
  now_ = busy ? now_ + microseconds(5) : std::max(std::min({next, limit, clock_->Due()}), now_);
  return !busy && next == Time::max();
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
