#include "hstu/output/catalogue.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "hstu/output/ranking.h"

namespace reckv {
namespace {

// A scan's scores stay in the processor's cache: those of so many users, for so many items at a
// time.
constexpr size_t kMaxScanUsers = 64;
constexpr int kPieceItems = 512;
constexpr int64_t kMaxSharedRetrieve = 1 << 14;

struct Scored {
  int64_t row;
  float score;
};

// The best rows that it has been offered, other than those `seen`. Of equal scores, the first rows
// win.
class BestRows {
 public:
  BestRows(size_t count, const absl::flat_hash_set<int64_t>& seen) : count_(count), seen_(&seen) {}

  // After this, Offer allocates nothing.
  void Reserve() { best_.reserve(count_ + 1); }

  void Offer(int64_t first_row, std::span<const float> scores) {
    // Nearly always none is good enough, which this loop finds out a vector at a time.
    const float worst = worst_;
    int good = 0;
    for (const float score : scores) good |= score < worst ? 0 : 1;
    for (size_t i = 0; good != 0 && i < scores.size(); ++i) {
      if (!(scores[i] < worst_)) Offer({first_row + static_cast<int64_t>(i), scores[i]});
    }
  }

  void Offer(Scored item) {
    if (seen_->contains(item.row)) return;
    best_.push_back(item);
    std::ranges::push_heap(best_, IsBetter);
    if (best_.size() > count_) {
      std::ranges::pop_heap(best_, IsBetter);
      best_.pop_back();
    }
    if (best_.size() == count_) worst_ = best_.front().score;
  }

  std::vector<Scored>& rows() { return best_; }

 private:
  static bool IsBetter(const Scored& one, const Scored& other) {
    if (std::isnan(one.score) != std::isnan(other.score)) return std::isnan(other.score);
    return one.score > other.score || (!(one.score < other.score) && one.row < other.row);
  }

  size_t count_;
  const absl::flat_hash_set<int64_t>* seen_;
  std::vector<Scored> best_;  // A heap, with its worst in front.
  float worst_ = NAN;         // That one's score, once the heap is full.
};

}  // namespace

Result<std::unique_ptr<Catalogue>> Catalogue::Open(const Weights& weights, int threads) {
  std::unique_ptr<Catalogue> catalogue(new Catalogue(weights.item_ids()));
  RECKV_ASSIGN_OR_RETURN(catalogue->pool_, cpu::ThreadPool::Start(threads));
  const cpu::LinearSource source = {weights.catalogue};
  RECKV_ASSIGN_OR_RETURN(catalogue->packed_,
                         PackLinears(catalogue->kernels_, *catalogue->pool_, {&source, 1}));
  return catalogue;
}

void Catalogue::Complete(std::span<PreparedRequest> batch, std::span<Answer> answers) const {
  std::vector<size_t> scanning;
  for (size_t i = 0; i < batch.size(); ++i) {
    const Request& request = *batch[i].given;
    Answer& answer = answers[i];
    answer.logits = Score(batch[i].outputs, request.candidates);
    answer.ranked = Rank(request, answer.logits, 1, batch[i].ranking);
    if (request.user_vector) answer.user_vector = batch[i].outputs;
    if (request.retrieve == 0) continue;
    // A request that keeps much of the catalogue goes alone, which bounds the memory.
    if (batch[i].ranking.top_p != 1 || request.retrieve > kMaxSharedRetrieve) {
      Scan({&i, 1}, batch, answers);
    } else {
      scanning.push_back(i);
    }
  }
  for (std::span<const size_t> rest = scanning; !rest.empty();) {
    const size_t count = std::min(kMaxScanUsers, rest.size());
    Scan(rest.first(count), batch, answers);
    rest = rest.subspan(count);
  }
}

std::vector<float> Catalogue::Score(std::vector<float>& state,
                                    std::span<const int64_t> items) const {
  std::vector<float> logits;
  logits.reserve(items.size());
  const int columns = kernels_.panel_columns;
  for (const int64_t item : items) {
    const int64_t row = ids_.RowOfId(item);
    float scores[cpu::Matrix::StrideFor(1)] = {};
    if (row != IdTable::kUnlisted)
      ScorePanel(row / columns, {state.data(), state.size()}, 1, {scores, 0}, /*read_ahead=*/false);
    logits.push_back(scores[std::max<int64_t>(row, 0) % columns]);
  }
  return logits;
}

void Catalogue::ScorePanel(int64_t panel, cpu::Matrix states, int rows, cpu::Matrix scores,
                           bool read_ahead) const {
  cpu::PackedLinear items = packed_.linears.front();
  items.panels += panel * items.panel_bytes;
  if (!read_ahead) items.prefetch_end = items.panels + items.panel_bytes;
  items.bias += panel * kernels_.panel_columns;
  items.outputs = kernels_.panel_columns;
  kernels_.linear({&items, {states}, cpu::Finish::kStore, scores}, 0, 0, rows);
}

// Penalties move only the history's items, so those and the best of the others are all that can
// come first. But probabilities are shares of the whole catalogue.
void Catalogue::Scan(std::span<const size_t> chosen, std::span<PreparedRequest> batch,
                     std::span<Answer> answers) const {
  const int64_t items = packed_.linears.front().outputs;
  const size_t width = packed_.linears.front().inputs;
  const size_t users = chosen.size();
  std::vector<float> states;
  std::vector<absl::flat_hash_set<int64_t>> seen(users);
  std::vector<BestRows> empty;
  for (size_t user = 0; user < users; ++user) {
    const PreparedRequest& request = batch[chosen[user]];
    states.insert(states.end(), request.outputs.begin(), request.outputs.end());
    for (const int64_t item : request.given->items) seen[user].insert(ids_.RowOfId(item));
    seen[user].erase(IdTable::kUnlisted);
    const int64_t kept = request.ranking.top_p == 1 ? request.given->retrieve : items;
    empty.emplace_back(std::min(kept, items), seen[user]);
  }
  std::vector best(pool_->threads(), empty);  // Indexed by thread, and then by user.
  for (std::vector<BestRows>& own : best) {
    for (BestRows& rows : own) rows.Reserve();
  }
  constexpr size_t kStride = cpu::Matrix::StrideFor(kPieceItems);
  std::vector<float> scratch(best.size() * users * kStride);
  const double cost = 8.0 * static_cast<double>(items * width * users);
  pool_->For(DivCeil<int64_t>(items, kPieceItems), cost, [&](int64_t piece, int thread_index) {
    const cpu::Matrix scores = {&scratch[thread_index * users * kStride], kStride};
    const int64_t first = piece * kPieceItems;
    const size_t count = std::min<int64_t>(kPieceItems, items - first);
    const size_t panels = DivCeil<size_t>(count, kernels_.panel_columns);
    for (size_t turn = 0; turn < panels; ++turn) {
      // From both halves in turn, since a core reads two streams faster than one.
      const size_t column =
          (turn / 2 + turn % 2 * DivCeil<size_t>(panels, 2)) * kernels_.panel_columns;
      ScorePanel(static_cast<int64_t>(first + column) / kernels_.panel_columns,
                 {states.data(), width}, static_cast<int>(users), scores.From(0, column),
                 /*read_ahead=*/true);
    }
    for (size_t user = 0; user < users; ++user)
      best[thread_index][user].Offer(first, {scores.row(user), count});
  });

  for (size_t user = 0; user < users; ++user) {
    PreparedRequest& prepared = batch[chosen[user]];
    const Request& request = *prepared.given;
    Answer& answer = answers[chosen[user]];
    for (size_t thread_index = 1; thread_index < best.size(); ++thread_index) {
      for (const Scored& item : best[thread_index][user].rows()) best[0][user].Offer(item);
    }
    std::vector<Scored> kept = std::move(best[0][user].rows());
    for (const int64_t row : seen[user]) {
      const int64_t id = ids_.IdOfRow(row);
      if (!request.exclude_seen) kept.push_back({row, Score(prepared.outputs, {&id, 1})[0]});
    }
    std::ranges::sort(kept, {}, &Scored::row);
    Request shortlist = {.items = request.items};
    std::vector<float> logits;
    for (const auto& [row, score] : kept) {
      shortlist.candidates.push_back(ids_.IdOfRow(row));
      logits.push_back(score);
    }
    answer.ranked = Rank(shortlist, logits, 1, prepared.ranking);
    answer.ranked.resize(std::min<size_t>(answer.ranked.size(), request.retrieve));
  }
}

}  // namespace reckv
