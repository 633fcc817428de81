#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>

#include "device/device.h"
#include "reckv/status.h"

namespace reckv::cuda {

// Moves pages between the GPUs of one cache. A GPU's rank is its place in the cache's list. The
// first failure of NCCL closes every link for good, and the cache goes on with its lower tiers.
class PeerLinks {
 public:
  struct Piece {
    std::byte* to;
    const std::byte* from;
  };

  virtual ~PeerLinks() = default;

  // Any thread may ask. It is also false for a moment after a long allocation.
  virtual bool is_open() const = 0;

  // The fence is reached, or fails, within the deadline.
  virtual Result<FencePtr> Copy(int from_rank, int to_rank, std::span<const Piece> pieces) = 0;

  // Abandons the copies under way. On return none of them touches memory.
  virtual void Close() = 0;
};

// Links every pair of `ordinals` over NCCL, for pieces of one layer of one page.
Result<std::unique_ptr<PeerLinks>> OpenNcclLinks(std::span<const int> ordinals,
                                                 const PoolShape& shape,
                                                 std::chrono::milliseconds deadline);

// Whether NCCL loads and has every function that the links call. Needs no GPU.
Status CheckNccl();

}  // namespace reckv::cuda
