// The bytes of a load: what a worker does with no lock held.
#pragma once

#include <vector>

#include "runtime/tiers/tiers.h"
#include "runtime/transfer/upload.h"

namespace reckv {

// Some layers of one block, to verify, to copy into a pool, or both.
struct LoadPiece {
  FetchPtr verified;  // Null if they are known to be sound.
  UploadPtr copied;   // Null if they stay on the host.
  int first_layer = 0;
  int end_layer = 0;

  // A worker reads no index, so it is given these.
  BlockKey key;  // As stored.
  std::byte* image = nullptr;
  Device* device = nullptr;
  int32_t page = 0;

  // The worker's result: the layers before this one are done, and any other failed.
  int reached = 0;
  Status copy_failure;
};

// Each layer is copied straight after its checksum, while it is in the processor's cache. The
// devices must copy with the CPU.
void RunLoadPieces(const ImageLayout& layout, std::vector<LoadPiece>& pieces);

}  // namespace reckv
