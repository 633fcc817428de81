#include <liburing.h>

#include <algorithm>
#include <cerrno>
#include <functional>

#include "base/log.h"
#include "base/status.h"
#include "storage/io_engine.h"

namespace reckv {
namespace {

class UringEngine final : public IoEngine {
 public:
  ~UringEngine() override {
    if (has_ring_) io_uring_queue_exit(&ring_);
  }

  Status Open(const IoEngineSetup& setup) {
    int result = io_uring_queue_init(kDepth, &ring_, 0);
    has_ring_ = result == 0;
    if (result == 0) result = Probe();
    if (result == 0) result = io_uring_register_eventfd(&ring_, setup.doorbell->fd());
    if (result != 0) return Unavailable("the kernel refuses io_uring (%s)", ErrnoText(-result));
    Register(setup.buffers);
    return {};
  }

  std::string_view name() const override { return "io_uring"; }
  bool has_registered_buffers() const override { return !buffers_.empty(); }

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

  void Register(std::vector<std::span<std::byte>> buffers) {
    if (buffers.empty()) return;
    std::ranges::sort(buffers, std::less(), &std::span<std::byte>::data);
    std::vector<iovec> pieces;
    pieces.reserve(buffers.size());
    for (std::span<std::byte> buffer : buffers) pieces.push_back({buffer.data(), buffer.size()});
    const int result = io_uring_register_buffers(&ring_, pieces.data(), pieces.size());
    if (result == 0) {
      buffers_ = std::move(buffers);
      return;
    }
    LogInfo(
        "io_uring cannot register the host tier (%s), so each SSD transfer costs a little more "
        "CPU; raise the memlock limit to allow it",
        ErrnoText(-result));
  }

  // The registered buffer that holds `bytes`, or -1.
  int BufferOf(std::span<std::byte> bytes) const {
    const auto after =
        std::ranges::upper_bound(buffers_, bytes.data(), std::less(), &std::span<std::byte>::data);
    if (after == buffers_.begin()) return -1;
    const auto buffer = std::prev(after);
    const bool inside =
        std::less_equal()(bytes.data() + bytes.size(), buffer->data() + buffer->size());
    return inside ? static_cast<int>(buffer - buffers_.begin()) : -1;
  }

  void Prepare(const IoRequest& request, io_uring_sqe* entry) const {
    std::byte* const data = request.bytes.data();
    const auto size = static_cast<unsigned>(request.bytes.size());
    const int buffer = BufferOf(request.bytes);
    if (request.op == IoOp::kSync) {
      io_uring_prep_fsync(entry, request.fd, IORING_FSYNC_DATASYNC);
    } else if (request.op == IoOp::kRead && buffer >= 0) {
      io_uring_prep_read_fixed(entry, request.fd, data, size, request.offset, buffer);
    } else if (request.op == IoOp::kRead) {
      io_uring_prep_read(entry, request.fd, data, size, request.offset);
    } else if (buffer >= 0) {
      io_uring_prep_write_fixed(entry, request.fd, data, size, request.offset, buffer);
    } else {
      io_uring_prep_write(entry, request.fd, data, size, request.offset);
    }
    entry->user_data = request.tag;
  }

  io_uring ring_{};
  bool has_ring_ = false;
  std::vector<std::span<std::byte>> buffers_;  // In address order; empty if not registered.
};

}  // namespace

Result<std::unique_ptr<IoEngine>> OpenUringEngine(const IoEngineSetup& setup) {
  auto engine = std::make_unique<UringEngine>();
  RECKV_RETURN_IF_ERROR(engine->Open(setup));
  return {std::move(engine)};
}

}  // namespace reckv
