// The bytes of one non-blocking socket, in the clear or through TLS.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>

#include "reckv/status.h"

namespace reckv {

// Used by one thread, and borrows its socket. An error is kUnavailable if the connection was lost,
// and kInvalidArgument if another attempt would end the same way.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // These move what the socket takes or has, without waiting, and give the number of bytes. The
  // next Write must start with the bytes that this one left.
  virtual Result<size_t> Write(std::span<const iovec> pieces) = 0;
  virtual Result<size_t> Read(std::span<const iovec> pieces) = 0;

  // Whether a Read may have something to give although the socket has not.
  virtual bool holds_input() const { return false; }
  // Whether a Write can do nothing before the peer has sent more.
  virtual bool awaits_peer() const { return false; }
};

std::unique_ptr<ByteStream> PlainStream(int socket);

// The error of a stream whose peer has closed it.
Status ClosedByPeer();

}  // namespace reckv
