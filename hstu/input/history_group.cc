#include "hstu/input/history_group.h"

#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"

namespace reckv {
namespace {

// Gives all that the history's K and V depend on. Vectors go by their address, since a caller's
// keys may be wrong, and no audit would see that within a group.
auto IdentityOf(const PreparedRequest& request, bool by_user) {
  const auto* const given_ids = std::get_if<IdInputs>(&request.inputs);
  const IdInputs ids = given_ids ? *given_ids : IdInputs();
  const VectorInputs vectors = given_ids ? VectorInputs() : std::get<VectorInputs>(request.inputs);
  using absl::MakeConstSpan;
  return std::tuple(by_user ? request.user : 0, request.history_tokens,
                    MakeConstSpan(request.cache_tokens), MakeConstSpan(request.timestamps),
                    request.now, MakeConstSpan(ids.context), MakeConstSpan(ids.items),
                    MakeConstSpan(ids.actions), vectors.history.data, vectors.history.dtype,
                    vectors.scaling_seqlen);
}

}  // namespace

size_t HistoryGroup::candidates() const {
  size_t count = 0;
  for (const PreparedRequest* const member : members) count += member->candidates;
  return count;
}

std::vector<HistoryGroup> GroupByHistory(std::span<PreparedRequest> batch, const KvCache* cache) {
  if (batch.size() == 1) return {{{&batch.front()}}};
  const bool by_user = cache != nullptr && !cache->shares_prefixes();
  absl::flat_hash_map<decltype(IdentityOf({}, false)), size_t> group_of;
  std::vector<HistoryGroup> groups;
  for (PreparedRequest& request : batch) {
    const auto [entry, is_new] = group_of.try_emplace(IdentityOf(request, by_user), groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].members.push_back(&request);
  }
  return groups;
}

}  // namespace reckv
