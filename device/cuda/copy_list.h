#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/cuda/api.h"

namespace reckv::cuda {

// Collects independent copies and queues them in as few calls as the driver allows: a batch of the
// plain ones and a batch of the strided ones from CUDA 12.8 on, else a call for each. For one
// thread.
class CopyList {
 public:
  enum class Route : uint8_t {
    kWithinGpu,
    kBus,
    // Where the GPU cannot use host addresses, as under WSL2, a batch of them kills the context.
    kBusOneByOne,
  };

  explicit CopyList(Route route) : route_(route), batches_(route != Route::kBusOneByOne) {}

  struct Rows {
    std::byte* to;
    size_t to_pitch;
    std::byte* from;
    size_t from_pitch;
    size_t row_bytes;
    size_t count;
  };

  // The copy joins the one before if it continues it on both sides.
  void Add(std::byte* to, const std::byte* from, size_t bytes);
  // This one joins no other. A single row needs no pitches.
  void Add(const Rows& rows);

  // Queues the copies on `stream` of the current GPU, and empties the list even if that fails.
  Status Submit(cudaStream_t stream);

 private:
  // Whether a batch was refused because the driver has no such call, which is then not tried again.
  bool FallsBack(cudaError_t result);
  Status QueuePlain(cudaStream_t stream);
  Status QueueStrided(cudaStream_t stream);
  cudaError_t QueuePlainBatch(cudaStream_t stream);
  cudaError_t QueueStridedBatch(cudaStream_t stream) const;

  const Route route_;
  std::vector<void*> to_;
  std::vector<void*> from_;  // Not const, because CUDA 12's signature is not.
  std::vector<size_t> bytes_;
  std::vector<Rows> strided_;
  bool batches_;  // Until the driver says otherwise.
};

}  // namespace reckv::cuda
