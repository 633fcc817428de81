#include "serving/server/erasure/forget_list.h"

#include <algorithm>
#include <charconv>

#include "base/format.h"
#include "base/hash.h"

namespace reckv::serving {
namespace {

constexpr std::string_view kMarkVersion = "v1 ";

std::span<const UserId> WholeEntries(const ForgetList& list) {
  return std::span(list.users).first(list.users.size() - (list.ends_open ? 1 : 0));
}

}  // namespace

std::vector<UserId> NewRequests(const ForgetList& before, const ForgetList& now) {
  const auto whole_end = before.users.begin() + std::ssize(WholeEntries(before));
  auto [old, next] =
      std::mismatch(before.users.begin(), whole_end, now.users.begin(), now.users.end());
  std::vector<UserId> added;
  for (; old != whole_end; ++next) {
    if (next == now.users.end()) return now.users;
    if (*next == *old) {
      ++old;
    } else {
      added.push_back(*next);
    }
  }
  if (before.ends_open && next != now.users.end() && *next == *old) ++next;
  added.insert(added.end(), next, now.users.end());
  return added;
}

bool IsCutShort(const ForgetList& before, const ForgetList& now) {
  const std::span<const UserId> start = WholeEntries(now);
  return start.size() < WholeEntries(before).size() &&
         std::equal(start.begin(), start.end(), before.users.begin());
}

std::string MarkOf(std::span<const UserId> applied) {
  const Digest hash = Hash128(std::as_bytes(applied));
  return Formatted("%s%d %016x%016x", std::string(kMarkVersion), applied.size(), hash.high,
                   hash.low);
}

size_t MarkedEntries(std::string_view mark, std::span<const UserId> users) {
  if (!mark.starts_with(kMarkVersion)) return 0;
  size_t entries = 0;
  std::from_chars(mark.data() + kMarkVersion.size(), mark.data() + mark.size(), entries);
  return entries <= users.size() && mark == MarkOf(users.first(entries)) ? entries : 0;
}

}  // namespace reckv::serving
