// Peer copies over NCCL. Pieces are packed into a staging buffer, sent as one message and unpacked,
// because NCCL runs the messages to one peer one after another. The communicators are non-blocking,
// which is what makes it safe to abort them when a deadline passes.
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/units.h"
#include "device/cuda/api.h"
#include "device/cuda/copy_list.h"
#include "device/cuda/event_pool.h"
#include "device/cuda/peer_links.h"
#include "device/cuda/shared_library.h"

namespace reckv::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kStagingBytes = 32 * kMiB;
// NCCL explores the machine and loads its kernels, which takes seconds on a large one.
constexpr auto kSetUpTime = std::chrono::seconds(60);

#define RECKV_NCCL_FUNCTIONS(X) \
  X(ncclGetUniqueId)            \
  X(ncclCommInitRankConfig)     \
  X(ncclCommGetAsyncError)      \
  X(ncclCommAbort)              \
  X(ncclGroupStart)             \
  X(ncclGroupEnd)               \
  X(ncclSend)                   \
  X(ncclRecv)                   \
  X(ncclGetErrorString)

struct Nccl {
  RECKV_NCCL_FUNCTIONS(RECKV_DECLARE_FUNCTION)

  static Result<Nccl> Load() {
    RECKV_ASSIGN_OR_RETURN(const SharedLibrary library, SharedLibrary::Open("libnccl.so.2"));
    Nccl functions;
    RECKV_NCCL_FUNCTIONS(RECKV_FIND_FUNCTION)
    return functions;
  }

  Status Check(ncclResult_t result, const char* what) const {
    if (result == ncclSuccess || result == ncclInProgress) return {};
    return Unavailable("%s failed: %s", what, ncclGetErrorString(result));
  }
};

struct Rank {
  int ordinal = 0;
  ncclComm_t communicator = nullptr;
  OwnedStream stream;  // For sending and receiving alike, so they take turns in `staging`.
  DeviceMemory staging;
  std::unique_ptr<EventPool> events;
};

// A copy waits so long for allocations to end. Then blocks come from the lower tiers for a while.
constexpr auto kAllocatorWait = std::chrono::milliseconds(20);
constexpr auto kRestAfterAllocation = std::chrono::milliseconds(500);

class NcclLinks final : public PeerLinks {
 public:
  NcclLinks(const Nccl& nccl, const PoolShape& shape, std::chrono::milliseconds deadline)
      : nccl_(nccl),
        piece_bytes_(shape.page_layer_bytes()),
        message_pieces_(
            std::max<size_t>(1, std::min(kStagingBytes, shape.pool_bytes()) / piece_bytes_)),
        deadline_(deadline) {}
  ~NcclLinks() override { Close(); }

  Status Connect(std::span<const int> ordinals);

  bool is_open() const override { return open_ && Clock::now() >= resting_until_.load(); }

  Result<FencePtr> Copy(int from_rank, int to_rank, std::span<const Piece> pieces) override;

  void Close() override {
    const MutexLock lock(mutex_);
    Abort();
  }

 private:
  class CopyFence;

  Status InitCommunicators(Clock::time_point deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<FencePtr> Queue(int from_rank, int to_rank, std::span<const Piece> pieces,
                         Clock::time_point deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sends the first `bytes` of one staging buffer to another. Hold AllocatorLock alone.
  Status Send(int from_rank, int to_rank, size_t bytes, Clock::time_point deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes `calls` as one group and waits until NCCL has queued them on their streams.
  Status Group(absl::FunctionRef<Status()> calls, Clock::time_point deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether no communicator is still busy with a call. Fails if one has met an error.
  Result<bool> Settled() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<bool> Poll(Fence& arrival, Clock::time_point deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status GiveUp(Status cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Abort() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  static Status Late() { return Unavailable("NCCL did not finish in time"); }
  static Status Closed() { return Unavailable("the links between the GPUs are closed"); }

  const Nccl nccl_;
  const size_t piece_bytes_;
  const size_t message_pieces_;
  const std::chrono::milliseconds deadline_;
  std::atomic<bool> open_ = true;
  std::atomic<Clock::time_point> resting_until_{};

  Mutex mutex_;  // NCCL allows one thread at a time in a communicator.
  std::vector<Rank> ranks_ ABSL_GUARDED_BY(mutex_);
  CopyList copies_ ABSL_GUARDED_BY(mutex_){CopyList::Route::kWithinGpu};
};

// An aborted receive also lets its event fire, so the event alone proves nothing.
class NcclLinks::CopyFence final : public Fence {
 public:
  CopyFence(NcclLinks& links, FencePtr arrival, Clock::time_point deadline)
      : links_(links), arrival_(std::move(arrival)), deadline_(deadline) {}

  Result<bool> Reached() override {
    if (reached_) return true;
    const MutexLock lock(links_.mutex_);
    if (!links_.open_) return Closed();
    const Result<bool> reached = links_.Poll(*arrival_, deadline_);
    if (!reached.ok()) return links_.GiveUp(reached.status());
    if (*reached) reached_ = true;
    return *reached;
  }

  Status Precede(Stream stream) override { return arrival_->Precede(stream); }

 private:
  NcclLinks& links_;
  const FencePtr arrival_;
  const Clock::time_point deadline_;
  std::atomic<bool> reached_ = false;
};

Status NcclLinks::Connect(std::span<const int> ordinals) {
  const MutexLock lock(mutex_);
  for (const int ordinal : ordinals) {
    Rank rank{.ordinal = ordinal, .events = std::make_unique<EventPool>(ordinal)};
    RECKV_ASSIGN_OR_RETURN(rank.stream, MakeStream(ordinal));
    RECKV_ASSIGN_OR_RETURN(rank.staging, AllocateDevice(ordinal, message_pieces_ * piece_bytes_));
    RECKV_RETURN_IF_ERROR(rank.events->Reserve(64));
    ranks_.push_back(std::move(rank));
  }
  const Clock::time_point deadline = Clock::now() + kSetUpTime;
  RECKV_RETURN_IF_ERROR(InitCommunicators(deadline));

  // NCCL connects a pair, allocating as it does, on its first message. No request should be that.
  const int count = static_cast<int>(ranks_.size());
  for (int from = 0; from < count; ++from) {
    for (int to = 0; to < count; ++to) {
      if (from == to) continue;
      const std::unique_lock no_allocations(AllocatorLock(), deadline);
      if (!no_allocations.owns_lock()) return Late();
      RECKV_RETURN_IF_ERROR(Send(from, to, message_pieces_ * piece_bytes_, deadline));
      RECKV_ASSIGN_OR_RETURN(const FencePtr arrival,
                             ranks_[to].events->Record(ranks_[to].stream.get()));
      for (bool arrived = false; !arrived; std::this_thread::yield()) {
        RECKV_ASSIGN_OR_RETURN(arrived, Poll(*arrival, deadline));
      }
    }
  }
  return {};
}

Status NcclLinks::InitCommunicators(Clock::time_point deadline) {
  RECKV_ON_GPU(ranks_.front().ordinal);
  ncclUniqueId id;
  RECKV_RETURN_IF_ERROR(nccl_.Check(nccl_.ncclGetUniqueId(&id), "ncclGetUniqueId"));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const std::span<Rank> ranks = ranks_;
  const auto init_all = [&]() -> Status {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      RECKV_ON_GPU(ranks[rank].ordinal);
      const ncclResult_t result = nccl_.ncclCommInitRankConfig(
          &ranks[rank].communicator, static_cast<int>(ranks.size()), id, rank, &config);
      RECKV_RETURN_IF_ERROR(nccl_.Check(result, "ncclCommInitRankConfig"));
    }
    return {};
  };
  return Group(init_all, deadline);
}

Result<FencePtr> NcclLinks::Copy(int from_rank, int to_rank, std::span<const Piece> pieces) {
  const MutexLock lock(mutex_);
  if (!open_) return Closed();
  // Pinning another cache's host tier takes seconds, and says nothing against the links.
  const std::unique_lock no_allocations(AllocatorLock(), kAllocatorWait);
  if (!no_allocations.owns_lock()) {
    resting_until_ = Clock::now() + kRestAfterAllocation;
    return Unavailable("an allocation held up a copy between GPUs");
  }
  const Clock::time_point deadline = Clock::now() + deadline_;
  Result<FencePtr> arrival = Queue(from_rank, to_rank, pieces, deadline);
  if (!arrival.ok()) return GiveUp(arrival.status());
  return FencePtr(std::make_shared<CopyFence>(*this, *std::move(arrival), deadline));
}

Result<FencePtr> NcclLinks::Queue(int from_rank, int to_rank, std::span<const Piece> pieces,
                                  Clock::time_point deadline) {
  const Rank& from = ranks_[from_rank];
  const Rank& to = ranks_[to_rank];
  while (!pieces.empty()) {
    const size_t count = std::min(pieces.size(), message_pieces_);
    {
      RECKV_ON_GPU(from.ordinal);
      for (size_t i = 0; i < count; ++i) {
        copies_.Add(from.staging.get() + i * piece_bytes_, pieces[i].from, piece_bytes_);
      }
      RECKV_RETURN_IF_ERROR(copies_.Submit(from.stream.get()));
    }
    RECKV_RETURN_IF_ERROR(Send(from_rank, to_rank, count * piece_bytes_, deadline));
    RECKV_ON_GPU(to.ordinal);
    for (size_t i = 0; i < count; ++i) {
      copies_.Add(pieces[i].to, to.staging.get() + i * piece_bytes_, piece_bytes_);
    }
    RECKV_RETURN_IF_ERROR(copies_.Submit(to.stream.get()));
    pieces = pieces.subspan(count);
  }
  return to.events->Record(to.stream.get());
}

Status NcclLinks::Send(int from_rank, int to_rank, size_t bytes, Clock::time_point deadline) {
  const Rank& from = ranks_[from_rank];
  const Rank& to = ranks_[to_rank];
  RECKV_ON_GPU(from.ordinal);
  return Group(
      [&]() -> Status {
        RECKV_RETURN_IF_ERROR(
            nccl_.Check(nccl_.ncclSend(from.staging.get(), bytes, ncclUint8, to_rank,
                                       from.communicator, from.stream.get()),
                        "ncclSend"));
        RECKV_ON_GPU(to.ordinal);
        return nccl_.Check(nccl_.ncclRecv(to.staging.get(), bytes, ncclUint8, from_rank,
                                          to.communicator, to.stream.get()),
                           "ncclRecv");
      },
      deadline);
}

Status NcclLinks::Group(absl::FunctionRef<Status()> calls, Clock::time_point deadline) {
  RECKV_RETURN_IF_ERROR(nccl_.Check(nccl_.ncclGroupStart(), "ncclGroupStart"));
  const Status made = calls();
  const Status ended = nccl_.Check(nccl_.ncclGroupEnd(), "ncclGroupEnd");
  RECKV_RETURN_IF_ERROR(made);
  RECKV_RETURN_IF_ERROR(ended);
  for (;; std::this_thread::yield()) {
    RECKV_ASSIGN_OR_RETURN(const bool settled, Settled());
    if (settled) return {};
    if (Clock::now() > deadline) return Late();
  }
}

Result<bool> NcclLinks::Settled() {
  bool settled = true;
  for (const Rank& rank : ranks_) {
    ncclResult_t state = ncclSuccess;
    RECKV_RETURN_IF_ERROR(nccl_.Check(nccl_.ncclCommGetAsyncError(rank.communicator, &state),
                                      "ncclCommGetAsyncError"));
    RECKV_RETURN_IF_ERROR(nccl_.Check(state, "NCCL"));
    settled = settled && state == ncclSuccess;
  }
  return settled;
}

Result<bool> NcclLinks::Poll(Fence& arrival, Clock::time_point deadline) {
  RECKV_ASSIGN_OR_RETURN(const bool arrived, arrival.Reached());
  RECKV_RETURN_IF_ERROR(Settled().status());
  if (!arrived && Clock::now() > deadline) return Late();
  return arrived;
}

Status NcclLinks::GiveUp(Status cause) {
  LogWarning("%s; blocks on another GPU now come from the lower tiers (NCCL_DEBUG=WARN tells more)",
             cause.message());
  Abort();
  return cause;
}

void NcclLinks::Abort() {
  if (!open_.exchange(false) || ranks_.empty()) return;
  const auto abort = [this](int ordinal, ncclComm_t communicator) {
    const GpuScope scope(ordinal);
    const Status status = nccl_.Check(nccl_.ncclCommAbort(communicator), "closing NCCL");
    if (!status.ok()) Log(LogLevel::kWarning, status.message());
  };
  // All at once. Even within a group, an abort stops only its own rank's kernels before it waits
  // for NCCL's launching thread, which another rank's kernel may be holding up.
  std::vector<std::jthread> threads;
  for (Rank& rank : ranks_) {
    ncclComm_t communicator = std::exchange(rank.communicator, nullptr);
    if (communicator == nullptr) continue;
    try {
      threads.emplace_back(abort, rank.ordinal, communicator);
    } catch (const std::exception&) {
      abort(rank.ordinal, communicator);
    }
  }
  threads.clear();
  // The unpacking that was queued behind an aborted receive still runs.
  for (const Rank& rank : ranks_) Drain(rank.stream);
}

}  // namespace

Status CheckNccl() { return Nccl::Load().status(); }

Result<std::unique_ptr<PeerLinks>> OpenNcclLinks(std::span<const int> ordinals,
                                                 const PoolShape& shape,
                                                 std::chrono::milliseconds deadline) {
  RECKV_ASSIGN_OR_RETURN(const Nccl nccl, Nccl::Load());
  auto links = std::make_unique<NcclLinks>(nccl, shape, deadline);
  RECKV_RETURN_IF_ERROR(links->Connect(ordinals));
  return std::unique_ptr<PeerLinks>(std::move(links));
}

}  // namespace reckv::cuda
