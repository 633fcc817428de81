#include "storage/redis/byte_stream.h"

#include <sys/socket.h>

#include <cerrno>

#include "base/status.h"

namespace reckv {
namespace {

class SocketStream final : public ByteStream {
 public:
  explicit SocketStream(int socket) : socket_(socket) {}

  Result<size_t> Write(std::span<const iovec> pieces) override {
    const msghdr message = {.msg_iov = const_cast<iovec*>(pieces.data()),
                            .msg_iovlen = pieces.size()};
    return Moved(sendmsg(socket_, &message, MSG_NOSIGNAL));
  }

  Result<size_t> Read(std::span<const iovec> pieces) override {
    const ssize_t received = readv(socket_, pieces.data(), static_cast<int>(pieces.size()));
    if (received == 0) return ClosedByPeer();
    return Moved(received);
  }

 private:
  static Result<size_t> Moved(ssize_t bytes) {
    if (bytes >= 0) return static_cast<size_t>(bytes);
    if (errno == EAGAIN || errno == EINTR) return size_t{0};
    return errno == ECONNRESET ? ClosedByPeer() : Unavailable("%s", ErrnoText(errno));
  }

  const int socket_;
};

}  // namespace

std::unique_ptr<ByteStream> PlainStream(int socket) {
  return std::make_unique<SocketStream>(socket);
}

Status ClosedByPeer() { return Unavailable("it closed the connection"); }

}  // namespace reckv
