#include "base/config/folders.h"

#include <pwd.h>

#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

Result<std::string> Variable(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  if (value != nullptr && *value != 0) return std::string(value);
  return InvalidArgument(
      "ssd_cache_dir needs the variable %s, which is not set; set it, or write the folder out",
      Quote(name));
}

// "~" or "~user".
Result<std::string> HomeOf(const std::string& word) {
  if (word == "~") return Variable("HOME");
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer;
  getpwnam_r(word.c_str() + 1, &entry, buffer.data(), buffer.size(), &found);
  if (found != nullptr) return std::string(found->pw_dir);
  return InvalidArgument(
      "ssd_cache_dir starts with %s, but there is no such user; for a folder of that name, put ./ "
      "before it",
      Quote(word));
}

Status Expand(std::string& folder) {
  size_t done = 0;
  if (const size_t start = folder.find_first_not_of(' ');
      start != std::string::npos && folder[start] == '~') {
    const size_t length = std::min(folder.find('/'), folder.find_last_not_of(' ') + 1) - start;
    RECKV_ASSIGN_OR_RETURN(const std::string home, HomeOf(folder.substr(start, length)));
    folder.replace(start, length, home);
    done = start + home.size();
  }
  if (folder.size() > 1 && folder[0] == '$' && folder[1] != '{') {
    return InvalidArgument(
        "ssd_cache_dir is %s; write a variable as ${NAME}, or put ./ before a folder of that name",
        Quote(folder));
  }
  for (size_t at = 0; (at = folder.find("${", done)) != std::string::npos;) {
    const size_t end = folder.find('}', at);
    if (end == std::string::npos)
      return InvalidArgument("ssd_cache_dir is %s; close the ${ with }", Quote(folder));
    RECKV_ASSIGN_OR_RETURN(const std::string value, Variable(folder.substr(at + 2, end - at - 2)));
    folder.replace(at, end + 1 - at, value);
    done = at + value.size();
  }
  if (folder.find("://") == std::string::npos) return {};
  return InvalidArgument(
      "ssd_cache_dir is the URL %s; give a folder on a local disk (a Redis server goes in "
      "remote_url)",
      Quote(folder));
}

}  // namespace

std::vector<std::string> SplitFolders(const std::string& text) {
  std::vector<std::string> folders = absl::StrSplit(text, ';', absl::SkipWhitespace());
  for (std::string& folder : folders) absl::StripAsciiWhitespace(&folder);
  return folders;
}

Result<std::string> ExpandFolders(std::string_view text) {
  std::vector<std::string> folders = absl::StrSplit(std::string(text), ';');
  for (std::string& folder : folders) RECKV_RETURN_IF_ERROR(Expand(folder));
  return absl::StrJoin(folders, ";");
}

}  // namespace reckv
