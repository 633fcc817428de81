#include "serving/server/erasure/forget_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/log.h"
#include "base/parse.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"
#include "storage/io/file.h"

namespace reckv::serving {
namespace {

// A file system's clock may tick so seldom, and two writes within a tick can leave one stamp.
constexpr auto kCoarsestTick = std::chrono::seconds(1);
constexpr size_t kMaxLineWarnings = 5;

// Leaves out a comment, and what editors and spreadsheets put around a value.
std::string_view ValueOfLine(std::string_view line) {
  constexpr std::string_view kPadding = " \t\"',;";
  if (line.starts_with(kUtf8Mark)) line.remove_prefix(kUtf8Mark.size());
  line = line.substr(0, line.find('#'));
  line = line.substr(0, line.find_last_not_of(kPadding) + 1);
  return line.substr(std::min(line.size(), line.find_first_not_of(kPadding)));
}

std::optional<UserId> IdOfValue(std::string_view value) {
  return ParseId(value.substr(value.starts_with('+') && !value.starts_with("+-") ? 1 : 0));
}

// Any other word might be a user's name, and must not be passed over in silence.
bool IsColumnName(std::string_view value) {
  std::string name(value.substr(0, 16));
  absl::AsciiStrToLower(&name);
  std::erase_if(name, [](char letter) { return letter == '_' || letter == '-' || letter == ' '; });
  if (name.ends_with('s')) name.pop_back();
  return name == "user" || name == "userid" || name == "id" || name == "uid";
}

Digest HashText(std::string_view text) { return Hash128(std::as_bytes(std::span(text))); }

}  // namespace

Status ForgetFile::Poll(Time now) {
  // Only opening a file makes NFS look at it afresh. O_NONBLOCK keeps a FIFO from hanging.
  const int fd = open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0) {
    return InvalidArgument(
        "cannot read --forget-file %s: %s; check the path, or create it empty to list nobody",
        path_, ErrnoText(errno));
  }
  const File file(fd);
  struct stat info {};
  if (fstat(fd, &info) != 0 || !S_ISREG(info.st_mode))
    return InvalidArgument("--forget-file %s is not a regular file; name one", path_);
  if (std::cmp_greater(info.st_size, kMaxBytes)) {
    return InvalidArgument(
        "--forget-file %s is over the limit of %d MiB; remove the lines that every replica has "
        "applied",
        path_, kMaxBytes / kMiB);
  }
  const std::array<int64_t, 7> stamp = {static_cast<int64_t>(info.st_dev),
                                        static_cast<int64_t>(info.st_ino),
                                        info.st_size,
                                        info.st_mtim.tv_sec,
                                        info.st_mtim.tv_nsec,
                                        info.st_ctim.tv_sec,
                                        info.st_ctim.tv_nsec};
  if (stamp == stamp_ && now < reread_at_) return {};

  // Nothing short of reading it all tells an append from a rewrite.
  std::string bytes(info.st_size, '\0');
  if (!file.Read(0, std::as_writable_bytes(std::span(bytes))).ok())
    return Unavailable("cannot read --forget-file %s; check its disk", path_);
  TextDecoder decoder;
  const Result<std::string_view> text = decoder.Decode(bytes);
  if (!text.ok()) return text.status().At("--forget-file " + path_);
  Parse(*text, /*stood_still=*/stamp == stamp_);
  reread_at_ = std::exchange(stamp_, stamp) == stamp ? Time::max() : now + kCoarsestTick;
  return {};
}

void ForgetFile::Parse(std::string_view text, bool stood_still) {
  const bool appended = HashText(text.substr(0, whole_bytes_)) == whole_hash_;
  Counts whole = appended ? whole_ : Counts();
  const size_t begin = appended ? whole_bytes_ : 0;
  const size_t end = text.rfind('\n') + 1;
  if (!appended) last_bad_line_ = 0;
  warnings_ = 0;

  ForgetList list = {{list_->users.begin(), list_->users.begin() + whole.users}};
  ParseLines(text.substr(begin, end - begin), whole, list);
  Counts all = whole;
  ParseLines(text.substr(end), all, list);
  if (warnings_ > kMaxLineWarnings)
    LogWarning("%s has %d more lines that are no user id", path_, warnings_ - kMaxLineWarnings);

  cut_short_ = !stood_still && IsCutShort(*list_, list);
  if (cut_short_) return;
  if (list != *list_) list_ = std::make_shared<const ForgetList>(std::move(list));
  all_ = all;
  whole_ = whole;
  whole_bytes_ = end;
  whole_hash_ = HashText(text.substr(0, end));
}

void ForgetFile::ParseLines(std::string_view text, Counts& counts, ForgetList& list) {
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of("\r\n"), text.size());
    const std::string_view value = ValueOfLine(text.substr(0, length));
    ++counts.lines;
    if (const std::optional<UserId> user = IdOfValue(value)) {
      list.users.push_back(*user);
      list.ends_open = length == text.size();
    } else if (!value.empty() && !IsColumnName(value)) {
      ++counts.bad_lines;
      LogBadLine(counts.lines, value);
    }
    text.remove_prefix(length);
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
  }
  counts.users = list.users.size();
}

void ForgetFile::LogBadLine(size_t number, std::string_view line) {
  if (number <= last_bad_line_) return;
  last_bad_line_ = number;
  if (++warnings_ > kMaxLineWarnings) return;
  // Other text may be a name or an address, which a log would keep.
  const bool numeric = line.find_first_not_of("0123456789+-.,; Ee") == std::string_view::npos;
  LogWarning(
      "line %d of %s%s is no user id, so nobody is erased for it; write one integer of at most 64 "
      "bits, in plain digits, or start the line with #",
      number, path_, numeric ? ", " + Quote(line.substr(0, 32)) + "," : "");
}

}  // namespace reckv::serving
