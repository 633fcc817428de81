#include "storage/io/io_engine.h"

#include <unistd.h>

#include <cerrno>

#include "base/log.h"
#include "base/status.h"

namespace reckv {

Result<std::unique_ptr<IoEngine>> OpenIoEngine(IoEngineKind kind, const IoEngineSetup& setup) {
  if (kind == IoEngineKind::kThreads) return OpenThreadEngine(setup);
  Result<std::unique_ptr<IoEngine>> engine = OpenUringEngine(setup);
  if (engine.ok()) return engine;
  if (kind == IoEngineKind::kIoUring) {
    return InvalidArgument("io_engine is io_uring, but %s; allow it, or set io_engine to auto",
                           engine.status().message());
  }
  LogWarning("%s; using a thread pool for SSD I/O", engine.status().message());
  return OpenThreadEngine(setup);
}

int64_t RunBlocking(const IoRequest& request) {
  const auto offset = static_cast<off_t>(request.offset);
  int64_t result = 0;
  switch (request.op) {
    case IoOp::kRead:
      result = !request.scattered.empty()
                   ? preadv(request.fd, request.scattered.data(),
                            static_cast<int>(request.scattered.size()), offset)
                   : pread(request.fd, request.bytes.data(), request.bytes.size(), offset);
      break;
    case IoOp::kWrite:
      result = pwrite(request.fd, request.bytes.data(), request.bytes.size(), offset);
      break;
    case IoOp::kSync:
      result = fdatasync(request.fd);
      break;
  }
  return result < 0 ? -errno : result;
}

}  // namespace reckv
