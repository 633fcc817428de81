// A list of users to forget, and how much of it is news to whoever has applied an earlier one.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/types.h"

namespace reckv::serving {

// Each entry is a request of its own, so a user may be listed several times.
struct ForgetList {
  std::vector<UserId> users;
  bool ends_open = false;  // The last id has no line end, and so may be the start of another.

  bool operator==(const ForgetList&) const = default;
};

// The entries that were added, if `now` has all of `before` in order. Otherwise it is the whole of
// `now`: a list that lost entries may have been emptied and then given the same user again.
std::vector<UserId> NewRequests(const ForgetList& before, const ForgetList& now);

// Whether `now` is what a reader would see of a file that is half-way through being given the
// entries of `before` again.
bool IsCutShort(const ForgetList& before, const ForgetList& now);

// A mark stands for the start of a list, and holds no id. docs/internals/formats.md has its form.
std::string MarkOf(std::span<const UserId> applied);
// The number of entries at the start of `users` that `mark` stands for. It is 0 for a mark that is
// damaged, of another version, or of another list.
size_t MarkedEntries(std::string_view mark, std::span<const UserId> users);

}  // namespace reckv::serving
