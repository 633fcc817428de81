// The thinnest layer over the kernel's asynchronous I/O. IoQueue builds the guarantees on top.
#pragma once

#include <sys/uio.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "reckv/options.h"
#include "reckv/status.h"
#include "storage/io/doorbell.h"

namespace reckv {

enum class IoOp : uint8_t { kRead, kWrite, kSync };

struct IoRequest {
  size_t size() const {
    size_t size = bytes.size();
    for (const iovec& part : scattered) size += part.iov_len;
    return size;
  }

  IoOp op = IoOp::kRead;
  int fd = -1;
  uint64_t offset = 0;
  std::span<std::byte> bytes;  // The kernel may use them until the completion is reaped.
  // A read may fill these in turn instead. The list, too, must last until then.
  std::span<const iovec> scattered;
  uint64_t tag = 0;
};

struct IoCompletion {
  uint64_t tag;
  int64_t result;  // Bytes moved, which may be fewer than asked, or -errno.
};

// One thread at a time may submit, while one other reaps. Every request yields exactly one
// completion, in any order, unless it hangs.
class IoEngine {
 public:
  // The most requests that may be submitted and not yet reaped.
  static constexpr size_t kDepth = 256;

  virtual ~IoEngine() = default;

  virtual std::string_view name() const = 0;
  // Whether all of IoEngineSetup::buffers are registered with the kernel.
  virtual bool has_registered_buffers() const { return false; }

  virtual void Submit(std::span<const IoRequest> requests) = 0;
  // Appends what has completed. Never blocks.
  virtual void Reap(std::vector<IoCompletion>& completions) = 0;
};

struct IoEngineSetup {
  // Rung when there is something to reap.
  std::shared_ptr<Doorbell> doorbell;
  // Memory that most requests will use. Requests may also lie across its parts, or outside it.
  std::vector<std::span<std::byte>> buffers;
  // How long opening may spend on registering `buffers`. The engines of one cache divide it.
  std::chrono::nanoseconds registration_budget = std::chrono::seconds(2);
};

Result<std::unique_ptr<IoEngine>> OpenUringEngine(const IoEngineSetup& setup);
Result<std::unique_ptr<IoEngine>> OpenThreadEngine(const IoEngineSetup& setup);

// kAuto takes io_uring, or threads and a log line where the kernel refuses it.
Result<std::unique_ptr<IoEngine>> OpenIoEngine(IoEngineKind kind, const IoEngineSetup& setup);

// Does `request` now, on this thread, and gives its IoCompletion::result.
int64_t RunBlocking(const IoRequest& request);

}  // namespace reckv
