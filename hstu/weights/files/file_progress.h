// What Linux can tell of a file whose writing has not finished.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "reckv/status.h"

namespace reckv {

struct FileRange {
  uint64_t end() const { return offset + size_bytes; }

  uint64_t offset = 0;
  size_t size_bytes = 0;
};

// Fails with kUnavailable if a process has the file open, or mapped, for writing. The file's owner
// learns of every such process on the machine. Another user, or any on a network file system,
// learns of those whose files /proc shows. `fd` must be open only for reading.
Status CheckNoWriter(int fd);

// The first `most` holes in `range`. Preallocated space counts only until it has been read.
std::vector<FileRange> FindHoles(int fd, FileRange range, size_t most);

// Whether part of `range` is a hole, or was preallocated and never written. This may have to flush
// the file's dirty pages.
bool HasUnwrittenPart(int fd, FileRange range);

}  // namespace reckv
