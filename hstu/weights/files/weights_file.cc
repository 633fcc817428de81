#include "hstu/weights/files/weights_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/status.h"

namespace reckv {
namespace {

constexpr int kMaxReadAttempts = 16;
constexpr const char* kOverwritten =
    "was overwritten after the model opened it; load the model again, and replace weights by "
    "renaming a new file over them";
constexpr const char* kTouched =
    "was written or touched, and its large tables have no hash to be compared with; load the model "
    "again, and replace weights by renaming a new file over them";
constexpr const char* kGone =
    "was replaced or removed on its file server, and the model still reads from it; load the model "
    "again, and put each release in a new folder";

Status CannotRead(int error) {
  return Unavailable("cannot be read (%s); check its disk", ErrnoText(error));
}

}  // namespace

void WeightsFile::Reader::Read(uint64_t offset, std::span<std::byte> into) {
  while (!into.empty()) {
    const ssize_t count = pread(fd_, into.data(), into.size(), static_cast<off_t>(offset));
    if (count > 0) {
      offset += count;
      into = into.subspan(count);
    } else if (count == 0 || errno != EINTR) {
      error_ = count == 0 ? ENODATA : errno;
      return;
    }
  }
}

void WeightsFile::Reader::ReadFloats(uint64_t offset, DType dtype, std::span<std::byte> into) {
  Read(offset, into);
  CheckFinite(offset, dtype, into);
}

void WeightsFile::Reader::ReadScattered(std::span<const Floats> parts, std::byte* into) {
  // Advice costs a system call a part, so it is given only once a part has missed the page cache.
  bool missed = false;
  for (; !parts.empty(); parts = parts.subspan(1)) {
    const auto& [range, dtype] = parts.front();
    const iovec place = {into, range.size_bytes};
    const ssize_t count = preadv2(fd_, &place, 1, static_cast<off_t>(range.offset), RWF_NOWAIT);
    if (count != static_cast<ssize_t>(range.size_bytes)) {
      missed = count >= 0 || errno == EAGAIN;  // Some file systems, such as tmpfs, refuse the flag.
      break;
    }
    CheckFinite(range.offset, dtype, {into, range.size_bytes});
    into += range.size_bytes;
  }
  if (missed) {
    for (const auto& [range, dtype] : parts) {
      posix_fadvise(fd_, static_cast<off_t>(range.offset), static_cast<off_t>(range.size_bytes),
                    POSIX_FADV_WILLNEED);
    }
  }
  for (const auto& [range, dtype] : parts) {
    ReadFloats(range.offset, dtype, {into, range.size_bytes});
    into += range.size_bytes;
  }
}

void WeightsFile::Reader::CheckFinite(uint64_t offset, DType dtype,
                                      std::span<const std::byte> bytes) {
  const std::optional<NonFinite> element = FindNonFinite(dtype, bytes, offset);
  if (element && !met_non_finite_.exchange(true)) non_finite_ = *element;
}

Result<std::shared_ptr<WeightsFile>> WeightsFile::Open(const std::filesystem::path& path) {
  std::shared_ptr<WeightsFile> file(new WeightsFile(path.native()));
  RECKV_RETURN_IF_ERROR(file->OpenAndStamp().At(path.native()));
  return file;
}

Status WeightsFile::OpenAndStamp() {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  fd_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd_ < 0) {
    return InvalidArgument("cannot be opened (%s); a model folder holds %s", ErrnoText(errno),
                           "config.json and model.safetensors");
  }
  if (struct stat facts{}; fstat(fd_, &facts) == 0 && !S_ISREG(facts.st_mode)) {
    return InvalidArgument("is not a regular file; put the file there");
  }
  const MutexLock lock(mutex_);
  trusted_ = FileStamp::Settled(fd_);
  if (trusted_.error != 0) return CannotRead(trusted_.error);
  RECKV_RETURN_IF_ERROR(CheckNoWriter(fd_));
  size_bytes_ = trusted_.size_bytes;
  if (size_bytes_ == 0) return InvalidArgument("is empty; copy or export the model again");
  return {};
}

WeightsFile::~WeightsFile() {
  if (fd_ >= 0) close(fd_);
}

Status WeightsFile::Copy(uint64_t offset, std::span<std::byte> into) {
  for (size_t done = 0; done < into.size(); done += kPieceBytes) {
    const std::span<std::byte> piece =
        into.subspan(done, std::min(into.size() - done, kPieceBytes));
    RECKV_RETURN_IF_ERROR(Checked([&](Reader& reader) { reader.Read(offset + done, piece); }));
    const MutexLock lock(mutex_);
    pieces_[offset + done] = {piece.size(), /*table=*/nullptr, Hash128(piece)};
  }
  return {};
}

void WeightsFile::LeaveInFile(const FloatRange& table) {
  const MutexLock lock(mutex_);
  if (!watch_) watch_.emplace(fd_);
  needed_ = true;
  const FloatRange* const kept = &tables_.emplace_back(table);
  const FileRange& range = table.range;
  for (size_t done = 0; done < range.size_bytes; done += kPieceBytes) {
    pieces_[range.offset + done] = {std::min(range.size_bytes - done, kPieceBytes), kept,
                                    std::nullopt};
  }
}

void WeightsFile::DoneWithTables() {
  const MutexLock lock(mutex_);
  needed_ = false;
}

// Reads count only if the file had one trusted stamp from before them until after them. Comparing
// afterwards would not do: the old bytes may have come back in between.
Status WeightsFile::Checked(absl::FunctionRef<void(Reader&)> reads) {
  for (int attempt = 0; attempt < kMaxReadAttempts; ++attempt) {
    std::optional<FileStamp> before;  // It is unset if the file is gone.
    {
      const MutexLock lock(mutex_);
      RECKV_RETURN_IF_ERROR(failure_);
      if (attempt > 0 && !gone_) RECKV_RETURN_IF_ERROR(Reexamine());
      if (!gone_) before = trusted_;
    }
    Reader reader(before ? fd_ : -1);
    reads(reader);
    if (!before) {
      const MutexLock lock(mutex_);
      return reader.error_ == 0 ? Status() : Fail(kGone);
    }
    if (FileStamp::Of(fd_) != *before) continue;
    if (reader.error_ != 0) {
      const MutexLock lock(mutex_);
      RECKV_RETURN_IF_ERROR(Unreadable(reader.error_));
      continue;
    }
    // The fault is the server's and not the request's, so the code is not kInvalidArgument.
    return reader.met_non_finite_ ? ErrorOf(reader.non_finite_, StatusCode::kUnavailable)
                                  : Status();
  }
  return Unavailable("%s: changed during each of %d reads; stop what is changing it", path_,
                     kMaxReadAttempts);
}

Status WeightsFile::Scan(FileRange table,
                         absl::FunctionRef<void(std::span<const std::byte>)> take) {
  const auto memory =
      std::make_unique_for_overwrite<std::byte[]>(std::min(table.size_bytes, kPieceBytes));
  for (size_t done = 0; done < table.size_bytes; done += kPieceBytes) {
    const std::span piece(memory.get(), std::min(table.size_bytes - done, kPieceBytes));
    if (const Status status = ScanPiece(table.offset + done, piece); !status.ok()) {
      const MutexLock lock(mutex_);
      return failure_ = status;
    }
    take(piece);
  }
  return {};
}

Status WeightsFile::ScanPiece(uint64_t offset, std::span<std::byte> into) {
  DType dtype{};
  {
    const MutexLock lock(mutex_);
    dtype = pieces_[offset].table->dtype;
  }
  RECKV_RETURN_IF_ERROR(Checked([&](Reader& reader) { reader.Read(offset, into); }));
  if (const std::optional<NonFinite> element = FindNonFinite(dtype, into, offset))
    return ErrorOf(*element, StatusCode::kInvalidArgument);
  const Digest digest = Hash128(into);
  const MutexLock lock(mutex_);
  pieces_[offset].digest = digest;
  return {};
}

std::vector<Digest> WeightsFile::Digests(FileRange range) {
  const MutexLock lock(mutex_);
  std::vector<Digest> digests;
  for (size_t done = 0; done < range.size_bytes; done += kPieceBytes)
    digests.push_back(pieces_[range.offset + done].digest.value_or(Digest()));
  return digests;
}

Status WeightsFile::Reexamine() {
  const FileStamp now = FileStamp::Settled(fd_);
  if (now.error != 0) return Unreadable(now.error);
  if (now == trusted_) return {};  // Another thread has done it.
  if (now.size_bytes != size_bytes_) return Fail(kOverwritten);
  // A writer that stays can go on changing large tables without moving the file's times.
  if (watch_) RECKV_RETURN_IF_ERROR(CheckNoWriter(fd_).At(path_));

  // Tables left in the file may be huge, and requests are waiting. They are compared only if a
  // write is possible, so replacing the file by a rename does not read them.
  written_ |= now.modified != trusted_.modified || (watch_ && watch_->TakeWrites());
  const bool compare_all = written_ || (watch_ && !watch_->active());
  std::vector<std::byte> bytes;
  for (const auto& [offset, piece] : pieces_) {
    if (!piece.digest && written_) return Fail(kTouched);
    if (!piece.digest || (piece.table != nullptr && !compare_all)) continue;
    bytes.resize(piece.size_bytes);
    Reader reader(fd_);
    reader.Read(offset, bytes);
    if (reader.error_ != 0 && reader.error_ != ENODATA) return Unreadable(reader.error_);
    if (reader.error_ == ENODATA || Hash128(bytes) != *piece.digest) return Fail(kOverwritten);
  }
  // If the file changed again meanwhile, it no longer has this stamp, and no read will count.
  trusted_ = now;
  written_ = false;
  return {};
}

Status WeightsFile::Fail(const char* what) { return failure_ = Unavailable("%s: %s", path_, what); }

// NFS says ESTALE of a file that is gone, and SMB and FUSE mounts may say ENOENT. It is never read
// again, since a handle that came back to life could lead to another file.
Status WeightsFile::Unreadable(int error) {
  if (error != ESTALE && error != ENOENT) return CannotRead(error).At(path_);
  gone_ = true;
  return needed_ ? Fail(kGone) : Status();
}

Status WeightsFile::ErrorOf(const NonFinite& element, StatusCode code) {
  const MutexLock lock(mutex_);
  const Piece& piece = std::prev(pieces_.upper_bound(element.file_offset))->second;
  return Status(code, piece.table->Describe(element)).At(path_);
}

}  // namespace reckv
