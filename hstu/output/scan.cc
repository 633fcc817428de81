// A scan goes in rounds. The pool's threads score some pieces of the catalogue, and sift them by
// what each shortlist held when the round began. The caller then adds what is left, in the order of
// the rows. So only the caller allocates, and a user has one shortlist however many threads work.
#include "hstu/output/scan.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace reckv {
namespace {

// A piece's scores for so many users stay in the processor's cache.
constexpr size_t kMaxScanUsers = 64;
constexpr size_t kPieceItems = Shortlist::kPieceItems;
constexpr size_t kScoreStride = cpu::Matrix::StrideFor(kPieceItems);

// Rounds start short, while most items still pass, and double until they take this long.
constexpr Duration kLongRound = std::chrono::milliseconds(1);
constexpr size_t kMinRoundPieces = 2;
constexpr size_t kMaxRoundPieces = 8192;  // A round's users share these.

// The room that a user adds for the items that pass in a round. The shortest round always fits.
size_t RoomFor(const RankingShape& shape) {
  return std::clamp<size_t>(std::min(4 * shape.kept, shape.offered), kMinRoundPieces * kPieceItems,
                            1 << 16);
}

// Writes to `out` the items of `scores` that are not under `floor`, and gives the end of those.
RankedItem* CopyNotUnder(float floor, std::span<const float> scores, int64_t first_row,
                         RankedItem* out) {
  constexpr size_t kGroup = 32;
  for (size_t begin = 0; begin < scores.size(); begin += kGroup) {
    const size_t end = std::min(begin + kGroup, scores.size());
    if (end - begin == kGroup) {
      // Nearly always all are under, which this loop finds out a vector at a time.
      uint32_t under = 0;
#pragma GCC unroll 1
      for (const float score : scores.subspan(begin).first<kGroup>())
        under += score < floor ? 1 : 0;
      if (under == kGroup) continue;
    }
    for (size_t i = begin; i < end; ++i) {
      *out = {first_row + static_cast<int64_t>(i), scores[i]};
      out += scores[i] < floor ? 0 : 1;
    }
  }
  return out;
}

struct ScanUser {
  // Applies the history to the scores of a piece, and sifts them into `out`. Its items are rows.
  Shortlist::Sifted Sift(size_t first_row, std::span<const float> scores, RankedItem* out) const {
    RankedItem* end = out;
    size_t done = 0;
    const auto copy_up_to = [&](size_t index) {
      end = CopyNotUnder(shortlist.floor(), scores.subspan(done, index - done), first_row + done,
                         end);
    };
    for (auto id = std::ranges::lower_bound(seen, first_row, {}, &Catalogue::Located::row);
         id != seen.end() && id->row < first_row + scores.size(); ++id) {
      const size_t index = id->row - first_row;
      copy_up_to(index);
      if (!request->given->exclude_seen)
        *end++ = {id->row, Penalized(scores[index], request->ranking)};
      done = index + 1;
    }
    copy_up_to(scores.size());
    return shortlist.Sift({out, end});
  }

  const PreparedRequest* request;
  std::vector<Catalogue::Located> seen;
  Shortlist shortlist;
};

class Scanner {
 public:
  Scanner(const Catalogue& catalogue, size_t first_row, size_t items, Pacer& pacer)
      : catalogue_(catalogue),
        next_row_(first_row),
        end_row_(first_row + items),
        pacer_(pacer),
        work_{.items = items} {}

  Status AddUser(const PreparedRequest& request) {
    const auto shape = RankingShape::Of(*request.given, request.ranking, work_.items);
    RECKV_ASSIGN_OR_RETURN(
        auto seen, catalogue_.Locate(std::span(request.given->items).first(shape.history), pacer_));
    size_t distinct = 0;
    uint32_t last_row = UINT32_MAX;
    RECKV_RETURN_IF_ERROR(pacer_.For(seen.size(), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        const Catalogue::Located id = seen[distinct] = seen[i];
        distinct += id.row != std::exchange(last_row, id.row) ? 1 : 0;
      }
    }));
    seen.resize(distinct);
    users_.push_back({&request, std::move(seen), Shortlist(shape, request.ranking)});
    states_.insert(states_.end(), request.outputs.begin(), request.outputs.end());
    room_ += RoomFor(shape);
    ++work_.users;
    work_.softmax_users += shape.needs_softmax ? 1 : 0;
    work_.singled_out += distinct;
    return {};
  }

  Result<Scanned> Run() {
    const size_t threads = catalogue_.pool().threads();
    RECKV_RETURN_IF_ERROR(pacer_.Resize(scores_, threads * users_.size() * kScoreStride));
    RECKV_RETURN_IF_ERROR(pacer_.Resize(pieces_, threads * kPieceItems));
    RECKV_RETURN_IF_ERROR(pacer_.Resize(passed_, room_));
    while (next_row_ < end_row_) {
      RECKV_RETURN_IF_ERROR(Round());
      RECKV_RETURN_IF_ERROR(pacer_.Check());
    }
    Scanned scanned = {.ranked = {}, .work = work_};
    for (ScanUser& user : users_) {
      RECKV_ASSIGN_OR_RETURN(auto ranked, std::move(user.shortlist).Finish(pacer_));
      RECKV_RETURN_IF_ERROR(pacer_.For(ranked.size(), [&](size_t begin, size_t end) {
        for (size_t i = begin; i < end; ++i)
          ranked[i].item = catalogue_.ids().IdOfRow(ranked[i].item);
      }));
      scanned.ranked.push_back(std::move(ranked));
    }
    return scanned;
  }

 private:
  Status Round() {
    const size_t items = std::min(round_pieces_ * kPieceItems, end_row_ - next_row_);
    const size_t pieces = DivCeil(items, kPieceItems);
    sifted_.resize(pieces * users_.size());
    passed_count_ = 0;
    const Time start = Time::clock::now();
    catalogue_.pool().For(pieces, catalogue_.PoolCost(items * users_.size()),
                          [&](int64_t piece, int thread_index) { ScanPiece(piece, thread_index); });
    const Duration took = Time::clock::now() - start;
    work_.seconds += ToSeconds(took);
    work_.singled_out += passed_count_;

    if (passed_count_ > room_) {  // The scores have risen. These rows are done again.
      round_pieces_ = std::max(round_pieces_ / 4, kMinRoundPieces);
      return {};
    }
    if (passed_count_ <= room_ / 3 && took < kLongRound)
      round_pieces_ = std::min(2 * round_pieces_, kMaxRoundPieces / users_.size());
    next_row_ += items;
    for (size_t user = 0; user < users_.size(); ++user) {
      for (size_t i = user; i < sifted_.size(); i += users_.size())
        RECKV_RETURN_IF_ERROR(users_[user].shortlist.Add(sifted_[i], pacer_));
    }
    return {};
  }

  // This runs on the pool's threads.
  void ScanPiece(size_t piece, size_t thread_index) {
    const cpu::Matrix scores = {&scores_[thread_index * users_.size() * kScoreStride],
                                kScoreStride};
    const size_t first_row = next_row_ + piece * kPieceItems;
    const size_t items = std::min(kPieceItems, end_row_ - first_row);
    const size_t panel_items = catalogue_.panel_items();
    const size_t panels = DivCeil(items, panel_items);
    for (size_t turn = 0; turn < panels; ++turn) {
      // From both halves in turn, since a core reads two streams faster than one.
      const size_t panel = turn / 2 + turn % 2 * DivCeil<size_t>(panels, 2);
      catalogue_.ScorePanel(first_row / panel_items + panel, {states_.data(), catalogue_.width()},
                            users_.size(), scores.From(0, panel * panel_items),
                            /*read_ahead=*/true);
    }
    for (size_t user = 0; user < users_.size(); ++user) {
      Shortlist::Sifted& sifted = sifted_[piece * users_.size() + user];
      sifted = users_[user].Sift(first_row, {scores.row(user), items},
                                 &pieces_[thread_index * kPieceItems]);
      const size_t count = sifted.items.size();
      if (count == 0) continue;
      const size_t place = passed_count_.fetch_add(count, std::memory_order_relaxed);
      if (place + count > room_) return;
      std::ranges::copy(sifted.items, &passed_[place]);
      sifted.items = {&passed_[place], count};
    }
  }

  const Catalogue& catalogue_;
  size_t next_row_;
  const size_t end_row_;
  Pacer& pacer_;
  ScanWork work_;
  std::vector<ScanUser> users_;
  std::vector<float> states_;       // [user][width]
  std::vector<float> scores_;       // [thread][user][kScoreStride]
  std::vector<RankedItem> pieces_;  // [thread][kPieceItems]

  size_t round_pieces_ = kMinRoundPieces;
  std::vector<Shortlist::Sifted> sifted_;  // [piece of the round][user], with items in `passed_`.
  std::vector<RankedItem> passed_;
  size_t room_ = 0;
  alignas(cpu::kCacheLineBytes) std::atomic<size_t> passed_count_ = 0;
};

}  // namespace

size_t ScanGroupSize(const Catalogue& catalogue, std::span<const PreparedRequest* const> requests) {
  // This bounds the shortlists' memory. Sorting so many takes longer than another scan does.
  const size_t most_kept = std::max<size_t>(4 * catalogue.items(), 1 << 20);
  size_t size = 0;
  for (size_t kept = 0; size < std::min(requests.size(), kMaxScanUsers); ++size) {
    const PreparedRequest& request = *requests[size];
    kept += RankingShape::Of(*request.given, request.ranking, catalogue.items()).kept;
    if (kept > most_kept) break;
  }
  return size;
}

Result<Scanned> Scan(const Catalogue& catalogue, std::span<const PreparedRequest* const> requests,
                     size_t first_row, size_t items, Pacer& pacer) {
  Scanner scanner(catalogue, first_row, items, pacer);
  for (const PreparedRequest* const request : requests)
    RECKV_RETURN_IF_ERROR(scanner.AddUser(*request));
  return scanner.Run();
}

uint64_t ScanPeakBytes(const RankingShape& shape) {
  return 2 * shape.history * sizeof(Catalogue::Located) + RoomFor(shape) * sizeof(RankedItem) +
         Shortlist::PeakBytes(shape);
}

}  // namespace reckv
