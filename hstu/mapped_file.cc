#include "hstu/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"

namespace reckv {

Result<std::shared_ptr<const MappedFile>> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    return InvalidArgument("cannot be opened (%s); a model folder holds %s", ErrnoText(errno),
                           "config.json and model.safetensors");
  }
  const absl::Cleanup close_descriptor = [descriptor] { close(descriptor); };
  struct stat facts {};
  if (fstat(descriptor, &facts) != 0) return Unavailable("cannot be read (%s)", ErrnoText(errno));
  if (!S_ISREG(facts.st_mode)) return InvalidArgument("is not a regular file; put the file there");
  if (facts.st_size == 0) return InvalidArgument("is empty; copy or export the model again");

  const auto size_bytes = static_cast<size_t>(facts.st_size);
  void* const mapping = mmap(nullptr, size_bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (mapping == MAP_FAILED) {
    return Unavailable("cannot map its %d bytes (%s)", size_bytes, ErrnoText(errno));
  }
  return std::make_shared<const MappedFile>(
      std::span(static_cast<std::byte*>(mapping), size_bytes));
}

MappedFile::~MappedFile() { munmap(bytes_.data(), bytes_.size()); }

void MappedFile::Release(std::span<const std::byte> part) const {
  if (part.empty()) return;
  const auto offset = static_cast<size_t>(part.data() - bytes_.data());
  const size_t slack = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  madvise(bytes_.data() + offset - slack, part.size() + slack, MADV_DONTNEED);
}

}  // namespace reckv
