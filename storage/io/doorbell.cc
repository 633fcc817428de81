#include "storage/io/doorbell.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>

#include "base/status.h"

namespace reckv {

Result<std::shared_ptr<Doorbell>> Doorbell::Create() {
  const int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (fd < 0) {
    return Unavailable("cannot create an eventfd: %s; raise the limit on open files",
                       ErrnoText(errno));
  }
  return std::make_shared<Doorbell>(fd);
}

void Doorbell::Ring() const { eventfd_write(fd(), 1); }

bool Doorbell::Wait(std::chrono::nanoseconds timeout) const {
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(timeout);
  const timespec wait = {.tv_sec = seconds.count(), .tv_nsec = (timeout - seconds).count()};
  pollfd bell = {.fd = fd(), .events = POLLIN, .revents = 0};
  eventfd_t rings = 0;
  return ppoll(&bell, 1, &wait, nullptr) > 0 && eventfd_read(fd(), &rings) == 0;
}

}  // namespace reckv
