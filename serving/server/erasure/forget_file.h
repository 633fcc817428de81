// Follows the file of --forget-file, however it is changed.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/hash.h"
#include "base/time.h"
#include "base/units.h"
#include "reckv/status.h"
#include "serving/server/erasure/forget_list.h"

namespace reckv::serving {

// One thread at a time uses it.
class ForgetFile {
 public:
  static constexpr size_t kMaxBytes = 256 * kMiB;

  explicit ForgetFile(std::string path) : path_(std::move(path)) {}

  // Reads the file if it has changed, and logs the lines that are no id. After a failure the list
  // is as it was.
  Status Poll(Time now);

  // It points to another list only if the entries have changed.
  const std::shared_ptr<const ForgetList>& list() const { return list_; }
  // Whether the file has only the start of the list, as while a script writes it again in place.
  // The list stays as it was, unless the file then stands still for a second.
  bool is_cut_short() const { return cut_short_; }
  size_t bad_lines() const { return all_.bad_lines; }

 private:
  // What the text has up to some place.
  struct Counts {
    size_t lines = 0;
    size_t users = 0;
    size_t bad_lines = 0;
  };

  void Parse(std::string_view text, bool stood_still);
  // Appends the ids of `text`, which follows what `counts` are of.
  void ParseLines(std::string_view text, Counts& counts, ForgetList& list);
  void LogBadLine(size_t number, std::string_view line);

  const std::string path_;
  std::array<int64_t, 7> stamp_ = {};
  Time reread_at_ = Time::max();  // Even if the stamp stays the same.

  std::shared_ptr<const ForgetList> list_ = std::make_shared<const ForgetList>();
  bool cut_short_ = false;
  Counts all_;
  // These are of the text up to its last newline, which an append need not parse again.
  Counts whole_;
  size_t whole_bytes_ = 0;
  Digest whole_hash_;

  size_t last_bad_line_ = 0;
  size_t warnings_ = 0;  // Of the present reading.
};

}  // namespace reckv::serving
