#include <liburing.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/status.h"
#include "storage/io/close_on_fork.h"
#include "storage/io/io_engine.h"
#include "storage/io/registered_buffers.h"

namespace reckv {
namespace {

class UringBufferTable final : public BufferTable {
 public:
  explicit UringBufferTable(io_uring& ring) : ring_(ring) {}

  int Create(std::span<const Buffer> buffers) override {
    std::vector<iovec> slots;
    slots.reserve(buffers.size());
    for (const Buffer buffer : buffers) slots.push_back({buffer.data(), buffer.size()});
    return -io_uring_register_buffers(&ring_, slots.data(), slots.size());
  }
  int Fill(size_t slot, Buffer buffer) override {
    const iovec piece = {buffer.data(), buffer.size()};
    return -std::min(io_uring_register_buffers_update_tag(&ring_, slot, &piece, nullptr, 1), 0);
  }
  void Destroy() override { io_uring_unregister_buffers(&ring_); }
  std::chrono::nanoseconds Now() override {
    return std::chrono::steady_clock::now().time_since_epoch();
  }

 private:
  io_uring& ring_;
};

class UringEngine final : public IoEngine {
 public:
  ~UringEngine() override {
    // In a forked child the ring is not mapped, and its addresses may be something else's.
    if (!has_ring_ || getpid() != owner_) return;
    CancelCloseOnFork(ring_.ring_fd);
    io_uring_queue_exit(&ring_);
  }

  Status Open(const IoEngineSetup& setup) {
    int result = io_uring_queue_init(kDepth, &ring_, 0);
    has_ring_ = result == 0;
    if (has_ring_) {
      // Either the descriptor or a mapping would let a child keep the registered memory pinned.
      CloseOnFork(ring_.ring_fd);
      io_uring_ring_dontfork(&ring_);
      result = Probe();
    }
    if (result == 0) result = io_uring_register_eventfd(&ring_, setup.doorbell->fd());
    if (result != 0) return Unavailable("the kernel refuses io_uring (%s)", ErrnoText(-result));
    UringBufferTable table(ring_);
    buffers_ = RegisteredBuffers::Register(setup.buffers, setup.registration_budget, table);
    return {};
  }

  std::string_view name() const override { return "io_uring"; }
  bool has_registered_buffers() const override { return buffers_.complete(); }

  void Submit(std::span<const IoRequest> requests) override {
    for (const IoRequest& request : requests) Prepare(request, io_uring_get_sqe(&ring_));
    // What the kernel has no room for stays in the ring, and the next call submits it.
    if (io_uring_sq_ready(&ring_) > 0) io_uring_submit(&ring_);
  }

  void Reap(std::vector<IoCompletion>& completions) override {
    for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0;) {
      completions.push_back({.tag = entry->user_data, .result = entry->res});
      io_uring_cqe_seen(&ring_, entry);
    }
  }

 private:
  // A sandbox may allow creating a ring but not entering it, and Linux before 5.6 lacks plain
  // reads.
  int Probe() {
    io_uring_prep_read(io_uring_get_sqe(&ring_), -1, nullptr, 0, 0);
    if (const int submitted = io_uring_submit(&ring_); submitted < 0) return submitted;
    io_uring_cqe* entry = nullptr;
    if (const int waited = io_uring_wait_cqe(&ring_, &entry); waited < 0) return waited;
    const int result = entry->res;
    io_uring_cqe_seen(&ring_, entry);
    return result == -EBADF ? 0 : -EOPNOTSUPP;
  }

  void Prepare(const IoRequest& request, io_uring_sqe* entry) const {
    std::byte* const data = request.bytes.data();
    const auto size = static_cast<unsigned>(request.bytes.size());
    const std::optional<int> slot = buffers_.SlotOf(request.bytes);
    if (request.op == IoOp::kSync) {
      io_uring_prep_fsync(entry, request.fd, IORING_FSYNC_DATASYNC);
    } else if (!request.scattered.empty()) {
      io_uring_prep_readv(entry, request.fd, request.scattered.data(), request.scattered.size(),
                          request.offset);
    } else if (request.op == IoOp::kRead && slot) {
      io_uring_prep_read_fixed(entry, request.fd, data, size, request.offset, *slot);
    } else if (request.op == IoOp::kRead) {
      io_uring_prep_read(entry, request.fd, data, size, request.offset);
    } else if (slot) {
      io_uring_prep_write_fixed(entry, request.fd, data, size, request.offset, *slot);
    } else {
      io_uring_prep_write(entry, request.fd, data, size, request.offset);
    }
    entry->user_data = request.tag;
  }

  io_uring ring_{};
  bool has_ring_ = false;
  const pid_t owner_ = getpid();
  RegisteredBuffers buffers_;
};

}  // namespace

Result<std::unique_ptr<IoEngine>> OpenUringEngine(const IoEngineSetup& setup) {
  auto engine = std::make_unique<UringEngine>();
  RECKV_RETURN_IF_ERROR(engine->Open(setup));
  return {std::move(engine)};
}

}  // namespace reckv
