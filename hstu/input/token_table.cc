#include "hstu/input/token_table.h"

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/numeric/int128.h"
#include "base/hash.h"
#include "base/status.h"
#include "hstu/weights/row_digests.h"

namespace reckv {
namespace {

// A large table is in no cache, so its lines are asked for so many ids before they are read.
constexpr size_t kIdsAhead = 64;
constexpr size_t kIdsAtOnce = 1024;

// Calls use(i, locate(i)) for each i below `count`. `locate` gives a pointer.
template <typename Locate, typename Use>
void ForEachPrefetched(size_t count, Locate locate, Use use) {
  for (size_t i = 0; i < std::min(count, kIdsAhead); ++i) __builtin_prefetch(locate(i));
  for (size_t i = 0; i < count; ++i) {
    if (i + kIdsAhead < count) __builtin_prefetch(locate(i + kIdsAhead));
    use(i, locate(i));
  }
}

}  // namespace

// One cache line. It fills from the front, and overflows into the next. A free place has the name
// of a row of zeros, which is also the answer for an id that is not listed.
struct TokenTable::Bucket {
  static constexpr size_t kPlaces = 4;
  static_assert(kZeroRowDigest == 0);

  static Bucket* HomeOf(int64_t id, std::span<Bucket> all) {
    return &all[absl::Uint128High64(absl::uint128(absl::HashOf(id)) * all.size())];
  }
  Bucket* Next(std::span<Bucket> all) { return this == &all.back() ? all.data() : this + 1; }
  bool full() const { return names.back() != kZeroRowDigest; }

  // It takes no branch, since the place of an id cannot be predicted.
  uint64_t Find(int64_t id) const {
    uint64_t name = kZeroRowDigest;
    for (size_t i = 0; i < kPlaces; ++i) name |= names[i] & -static_cast<uint64_t>(ids[i] == id);
    return name;
  }

  std::array<int64_t, kPlaces> ids;
  std::array<uint64_t, kPlaces> names;
};

Result<TokenTable> TokenTable::Make(const Weights& weights, size_t table,
                                    std::string_view version) {
  const Tensor& rows = weights.embeddings[table];
  const IdTable& ids = weights.id_tables[table];
  const bool listed = !ids.listed_ids().empty();
  if (rows.only_in_file() && !version.empty()) {
    const std::string identity = Formatted("%s\n%s\n%s", version, ids.name(), NameOf(rows.dtype));
    const uint64_t salt = Hash64(std::as_bytes(std::span(identity)), 0);
    if (!listed) return TokenTable(salt);
    return ByListedId(ids, [&](int64_t row) { return salt + ids.IdOfRow(row); });
  }

  TokenTable names;
  RECKV_ASSIGN_OR_RETURN(names.by_row_, Arena::Map(rows.rows * sizeof(uint64_t)));
  const std::span digests = names.by_row_.array<uint64_t>();
  RECKV_RETURN_IF_ERROR(DigestTable(weights, rows, digests));
  if (!listed) return names;
  return ByListedId(ids, [&](int64_t row) { return digests[row]; });
}

TokenTable TokenTable::Unique() {
  std::random_device random;
  return TokenTable(std::uniform_int_distribution<uint64_t>()(random));
}

Result<TokenTable> TokenTable::ByListedId(const IdTable& ids,
                                          absl::FunctionRef<uint64_t(int64_t row)> by_row) {
  TokenTable table;
  const size_t places = ids.rows() * 3 / 2;
  RECKV_ASSIGN_OR_RETURN(table.by_id_, Arena::Map((places / Bucket::kPlaces + 1) * sizeof(Bucket)));
  const std::span all = table.by_id_.array<Bucket>();
  const auto id_at = [&](size_t row) { return ids.IdOfRow(static_cast<int64_t>(row)); };
  ForEachPrefetched(
      ids.rows(), [&](size_t row) { return Bucket::HomeOf(id_at(row), all); },
      [&](size_t row, Bucket* bucket) {
        while (bucket->full()) bucket = bucket->Next(all);
        const size_t place = Bucket::kPlaces - std::ranges::count(bucket->names, kZeroRowDigest);
        bucket->ids[place] = id_at(row);
        bucket->names[place] = by_row(static_cast<int64_t>(row));
      });
  return table;
}

// Each round reads one bucket for every id that is still sought. An id that has overflowed thus
// waits for its next bucket along with the others, and no branch has to foresee it.
void TokenTable::NameListed(std::span<const int64_t> ids, uint64_t* tokens, size_t stride) const {
  struct Search {
    size_t index;
    Bucket* bucket;
  };
  const std::span all = by_id_.array<Bucket>();
  std::array<Search, kIdsAtOnce> searches;
  for (size_t i = 0; i < ids.size(); ++i) searches[i] = {i, Bucket::HomeOf(ids[i], all)};
  for (size_t sought = ids.size(); sought > 0;) {
    ForEachPrefetched(
        std::exchange(sought, 0), [&](size_t i) { return searches[i].bucket; },
        [&](size_t i, Bucket* bucket) {
          const size_t index = searches[i].index;
          const uint64_t name = bucket->Find(ids[index]);
          const size_t goes_on = size_t{name == kZeroRowDigest} & size_t{bucket->full()};
          tokens[index * stride] = name;
          searches[sought] = {index, bucket->Next(all)};
          sought += goes_on;
        });
  }
}

void TokenTable::Name(std::span<const int64_t> ids, uint64_t* tokens, size_t stride) const {
  if (const std::span digests = by_row_.array<uint64_t>(); !digests.empty()) {
    ForEachPrefetched(
        ids.size(), [&](size_t i) { return &digests[ids[i]]; },
        [&](size_t i, const uint64_t* digest) { tokens[i * stride] = *digest; });
  } else if (by_id_.size() > 0) {
    for (size_t first = 0; first < ids.size(); first += kIdsAtOnce) {
      NameListed(ids.subspan(first, std::min(kIdsAtOnce, ids.size() - first)),
                 tokens + first * stride, stride);
    }
  } else {
    for (size_t i = 0; i < ids.size(); ++i) tokens[i * stride] = salt_ + ids[i];
  }
}

}  // namespace reckv
