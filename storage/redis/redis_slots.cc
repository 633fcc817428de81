#include "storage/redis/redis_slots.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace reckv {
namespace {

// A node that gives no host is on the host that was asked.
Endpoint Resolve(absl::string_view host, int port, const Endpoint& asked) {
  if (!host.empty()) return {std::string(host), port};
  return asked.socket_path.empty() ? Endpoint{asked.host, port} : asked;
}

}  // namespace

// An entry is [first, last, [host, port, ...], replicas...].
std::vector<SlotRange> ParseSlotMap(const redisReply& reply, const Endpoint& asked) {
  std::vector<SlotRange> ranges;
  for (const redisReply* entry : std::span(reply.element, reply.elements)) {
    if (entry->elements < 3 || entry->element[2]->elements < 2) continue;
    const auto first = static_cast<size_t>(entry->element[0]->integer);
    const auto last = static_cast<size_t>(entry->element[1]->integer);
    if (first > last || last >= kRedisSlots) continue;
    const redisReply* const* const master = entry->element[2]->element;
    const absl::string_view host = TextOf(*master[0]);
    const auto port = static_cast<int>(master[1]->integer);
    // A node that has met no other gives an empty string as its host. It is the one that was asked,
    // and a proxy may have given it another port. A peer whose address was lost has port 0.
    const bool alone =
        reply.elements == 1 && master[0]->type == REDIS_REPLY_STRING && host.empty() && port != 0;
    ranges.push_back({first, last, alone ? asked : Resolve(host, port, asked)});
  }
  return ranges;
}

// "MOVED slot host:port", or the same with ASK.
std::optional<Redirection> ParseRedirection(absl::string_view error, const Endpoint& asked) {
  const bool moved = absl::StartsWith(error, "MOVED ");
  if (!moved && !absl::StartsWith(error, "ASK ")) return std::nullopt;
  const absl::string_view address = error.substr(error.rfind(' ') + 1);
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon == absl::string_view::npos || !absl::SimpleAtoi(address.substr(colon + 1), &port)) {
    return std::nullopt;
  }
  return Redirection{Resolve(address.substr(0, colon), port, asked), moved};
}

std::optional<SlotView> ParseSlotView(absl::string_view nodes) {
  constexpr size_t kId = 0;
  constexpr size_t kFlags = 2;
  constexpr size_t kEpoch = 6;
  constexpr size_t kFirstRange = 8;
  SlotView view;
  for (const absl::string_view line : absl::StrSplit(nodes, '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() <= kFirstRange) continue;
    const bool own = absl::StrContains(fields[kFlags], "myself");
    if (own) {
      view.id = std::string(fields[kId]);
      view.epoch = std::string(fields[kEpoch]);
    }
    for (const absl::string_view range : std::span(fields).subspan(kFirstRange)) {
      size_t first = 0;
      size_t last = 0;
      // "5" or "5-9". A slot on its way is in brackets.
      if (!absl::SimpleAtoi(range.substr(0, range.find('-')), &first) ||
          !absl::SimpleAtoi(range.substr(range.find('-') + 1), &last)) {
        return std::nullopt;
      }
      if (own) view.own_slots += last - first + 1;
      absl::StrAppend(&view.ranges_by_owner[std::string(fields[kId])], " ", range);
    }
  }
  return view;
}

}  // namespace reckv
