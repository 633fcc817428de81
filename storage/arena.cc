#include "storage/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>

#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"

namespace reckv {
namespace {

constexpr size_t kHugePageBytes = 2 * kMiB;
// Asking what is available costs several file reads, which a small arena is not worth.
constexpr size_t kUncheckedBytes = 16 * kMiB;

size_t PageBytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

Result<Arena> Arena::MapUntouched(size_t size_bytes) {
  if (size_bytes == 0) return Arena();
  if (size_bytes > kUncheckedBytes) {
    if (const uint64_t available = AvailableMemoryBytes(); size_bytes > available) {
      return ResourceExhausted("needs %.2f GiB of memory, but %.2f GiB is available",
                               ToGiB(size_bytes), ToGiB(available));
    }
  }

  // Huge pages need an aligned address: map a huge page too much, and trim both ends.
  const size_t kept_bytes = RoundUp(size_bytes, PageBytes());
  void* const mapping = mmap(nullptr, kept_bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    return ResourceExhausted("cannot map %.2f GiB of memory (%s)", ToGiB(size_bytes),
                             ErrnoText(errno));
  }
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const size_t head_bytes = RoundUp(address, uintptr_t{kHugePageBytes}) - address;
  std::byte* const start = static_cast<std::byte*>(mapping) + head_bytes;
  if (head_bytes > 0) munmap(mapping, head_bytes);
  munmap(start + kept_bytes, kHugePageBytes - head_bytes);
  madvise(start, kept_bytes, MADV_HUGEPAGE);
  return Arena({start, size_bytes});
}

Result<Arena> Arena::Map(size_t size_bytes, const Prepare& prepare) {
  RECKV_ASSIGN_OR_RETURN(Arena arena, MapUntouched(size_bytes));
  if (prepare && size_bytes > 0) prepare(arena.bytes());
  std::byte* const start = arena.data();
  const size_t kept_bytes = RoundUp(size_bytes, PageBytes());
  // A huge page at a time, since the call keeps every other thread from mapping memory.
  for (size_t done = 0; done < kept_bytes; done += kHugePageBytes) {
    const size_t end = std::min(done + kHugePageBytes, kept_bytes);
    if (madvise(start + done, end - done, MADV_POPULATE_WRITE) == 0) continue;
    // Linux before 5.14 lacks it.
    for (size_t offset = done; offset < end; offset += PageBytes()) start[offset] = {};
  }
  return arena;
}

// MADV_DONTFORK would leave the child a hole, to crash on or to unmap once something else is there.
Result<Arena> Arena::MapForBlocks(size_t size_bytes, const Prepare& prepare) {
  RECKV_ASSIGN_OR_RETURN(Arena arena, Map(size_bytes, prepare));
  madvise(arena.data(), arena.size(), MADV_WIPEONFORK);  // Linux before 4.14 goes on copying.
  madvise(arena.data(), arena.size(), MADV_DONTDUMP);
  return arena;
}

Arena::~Arena() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace reckv
