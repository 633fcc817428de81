#include "device/cuda/event_pool.h"

#include <atomic>
#include <memory>
#include <utility>

#include "base/log.h"

namespace reckv::cuda {
namespace {

// An error that has killed the context comes back from every later call too.
bool MeansContextIsGone(cudaError_t error) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  return error == cudaErrorContextIsDestroyed || error == cudaErrorInvalidResourceHandle ||
         cudaMemGetInfo(&free_bytes, &total_bytes) == error;
}

}  // namespace

class EventPool::EventFence final : public Fence {
 public:
  EventFence(EventPool& pool, OwnedEvent event) : pool_(pool), event_(std::move(event)) {}
  // Safe while streams still wait for the event: a wait binds to the record made before it.
  ~EventFence() override { pool_.Return(std::move(event_)); }

  Result<bool> Reached() override {
    if (reached_) return true;
    // If this fails, the query either works all the same, or tells whether the context is gone.
    const GpuScope scope(pool_.ordinal_);
    const cudaError_t result = cudaEventQuery(event_.get());
    if (result == cudaErrorNotReady) return false;
    if (result == cudaSuccess) {
      reached_ = true;
      return true;
    }
    // An error frees the memory of the work, so the work must have stopped for certain.
    if (MeansContextIsGone(result)) return Check(result, "work on the GPU");
    const Status failure = Check(result, "cudaEventQuery");
    if (!warned_.exchange(true)) LogWarning("%s; asking again", failure.message());
    return false;
  }

  Status Precede(Stream stream) override {
    if (reached_) return {};
    RECKV_ON_GPU(pool_.ordinal_);
    RECKV_CUDA_TRY(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), event_.get(), 0));
    return {};
  }

 private:
  EventPool& pool_;
  OwnedEvent event_;
  std::atomic<bool> reached_ = false;
  std::atomic<bool> warned_ = false;
};

Status EventPool::Reserve(int count) {
  for (int i = 0; i < count; ++i) {
    RECKV_ASSIGN_OR_RETURN(OwnedEvent event, MakeEvent(ordinal_));
    Return(std::move(event));
  }
  return {};
}

Result<FencePtr> EventPool::Record(cudaStream_t stream) {
  RECKV_ON_GPU(ordinal_);
  RECKV_ASSIGN_OR_RETURN(OwnedEvent event, Take());
  RECKV_CUDA_TRY(cudaEventRecord(event.get(), stream));
  return FencePtr(std::make_shared<EventFence>(*this, std::move(event)));
}

Result<OwnedEvent> EventPool::Take() {
  {
    const MutexLock lock(mutex_);
    if (!idle_.empty()) {
      OwnedEvent event = std::move(idle_.back());
      idle_.pop_back();
      return event;
    }
  }
  return MakeEvent(ordinal_);
}

void EventPool::Return(OwnedEvent event) {
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(event));
}

}  // namespace reckv::cuda
