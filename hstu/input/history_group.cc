#include "hstu/input/history_group.h"

#include <tuple>

#include "absl/container/flat_hash_map.h"

namespace reckv {

size_t HistoryGroup::candidates() const {
  size_t count = 0;
  for (const Member& member : members) count += member.request->candidates.size();
  return count;
}

std::vector<HistoryGroup> GroupByHistory(std::span<const Request> batch, std::span<Answer> answers,
                                         std::span<const RequestVectors> vectors, bool by_user) {
  const auto member = [&](size_t i) {
    return HistoryGroup::Member{&batch[i], &answers[i], vectors.empty() ? nullptr : &vectors[i]};
  };
  if (batch.size() == 1) return {{{member(0)}}};
  using Ids = const std::vector<int64_t>&;
  using Key = std::tuple<UserId, Ids, Ids, Ids, Ids, bool, int64_t, const void*>;
  absl::flat_hash_map<Key, size_t> group_of;
  std::vector<HistoryGroup> groups;
  for (size_t i = 0; i < batch.size(); ++i) {
    const Request& request = batch[i];
    const auto [entry, is_new] = group_of.try_emplace(
        Key(by_user ? request.user : 0, request.context, request.items, request.actions,
            request.timestamps, request.time.has_value(), request.time.value_or(0),
            // A caller's keys may be wrong, and no audit would see that within a group.
            vectors.empty() ? nullptr : vectors[i].history.data),
        groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].members.push_back(member(i));
  }
  return groups;
}

}  // namespace reckv
