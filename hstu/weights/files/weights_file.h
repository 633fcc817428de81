#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/hash.h"
#include "base/mutex.h"
#include "base/units.h"
#include "hstu/weights/files/file_progress.h"
#include "hstu/weights/files/file_watch.h"
#include "hstu/weights/files/finite.h"
#include "reckv/status.h"

namespace reckv {

// A model's open weights file. It gives the bytes that the file had when it was opened, or fails.
// Any thread may use it, and its errors name the file.
//
// Every read is followed by an fstat. If that shows a change, the file is compared with the digests
// of what has been read, so that a chmod or a rename costs only the comparison. Once the contents
// have differed, every call fails.
//
// On NFS, a file that another machine replaces or removes is gone even for those who have it open.
// That fails only a model that has yet to read from it.
//
// The file is never mapped. Touching the mapping of a truncated file raises SIGBUS, and a library
// cannot rely on a handler, which the application may replace or block.
class WeightsFile {
 public:
  // A range has a digest for each piece of this size. The keys of earlier releases depend on it.
  static constexpr size_t kPieceBytes = 16 * kMiB;

  // A part of a table that was left in the file.
  struct Floats {
    FileRange range;
    DType dtype;
  };

  // Reads for Checked. Several threads may share one.
  class Reader {
   public:
    explicit Reader(int fd = -1) : fd_(fd) {}
    // Allocates nothing, and leaves a failure for Checked to report.
    void Read(uint64_t offset, std::span<std::byte> into);
    // Reads from a table that was left in the file. An element that is not finite is a failure.
    void ReadFloats(uint64_t offset, DType dtype, std::span<std::byte> into);
    // Does so for each of `parts`, and lays them end to end from `into`. The disk is asked at once
    // for all that the page cache lacks.
    void ReadScattered(std::span<const Floats> parts, std::byte* into);

   private:
    friend class WeightsFile;
    void CheckFinite(uint64_t offset, DType dtype, std::span<const std::byte> bytes);

    const int fd_;
    std::atomic<int> error_ = 0;
    std::atomic<bool> met_non_finite_ = false;
    NonFinite non_finite_;  // Written by the thread that set `met_non_finite_`.
  };

  // Refuses a file that a process has open for writing.
  static Result<std::shared_ptr<WeightsFile>> Open(const std::filesystem::path& path);
  WeightsFile(const WeightsFile&) = delete;
  WeightsFile& operator=(const WeightsFile&) = delete;
  ~WeightsFile();

  uint64_t size_bytes() const { return size_bytes_; }
  // For asking the file system about the file. Its bytes are read through Copy and Checked.
  int fd() const { return fd_; }

  // Loading does one of these with each range that the model uses. No two start at one offset.
  Status Copy(uint64_t offset, std::span<std::byte> into);
  void LeaveInFile(const FloatRange& table);
  // Says that no request will read the tables that were left, since its device has its own copies.
  void DoneWithTables();

  // Runs `reads`, and succeeds only if they got the original bytes. It may run them again.
  Status Checked(absl::FunctionRef<void(Reader&)> reads);
  Status Check() {
    return Checked([](Reader&) {});
  }

  // Reads a table that was left in the file, and gives `take` each piece in order. A failure makes
  // all later calls fail. A table that is not finite is such a failure.
  Status Scan(FileRange table, absl::FunctionRef<void(std::span<const std::byte>)> take);
  // Gives the digest of each piece of a range that has been copied or scanned.
  std::vector<Digest> Digests(FileRange range);

 private:
  struct Piece {
    size_t size_bytes = 0;
    const FloatRange* table = nullptr;  // Null for a piece that was copied.
    std::optional<Digest> digest;  // Unknown for a piece left in the file, until it is scanned.
  };

  explicit WeightsFile(std::string path) : path_(std::move(path)) {}
  Status OpenAndStamp();
  Status ScanPiece(uint64_t offset, std::span<std::byte> into);
  // Trusts the file's present stamp, or fails.
  Status Reexamine() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Fail(const char* what) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the errno of a call on the file. It succeeds if the file is gone and is not needed.
  Status Unreadable(int error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status ErrorOf(const NonFinite& element, StatusCode code) ABSL_LOCKS_EXCLUDED(mutex_);

  // Unchanged after Open.
  const std::string path_;
  int fd_ = -1;
  uint64_t size_bytes_ = 0;

  Mutex mutex_;
  FileStamp trusted_ ABSL_GUARDED_BY(mutex_);
  Status failure_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Piece> pieces_ ABSL_GUARDED_BY(mutex_);  // By offset.
  std::list<FloatRange> tables_ ABSL_GUARDED_BY(mutex_);      // Those left in the file.
  std::optional<WriteWatch> watch_ ABSL_GUARDED_BY(mutex_);   // If anything was left in the file.
  bool written_ ABSL_GUARDED_BY(mutex_) = false;              // Heard of, and not yet compared.
  bool needed_ ABSL_GUARDED_BY(mutex_) = false;               // Requests read from it.
  bool gone_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace reckv
