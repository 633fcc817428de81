#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/units.h"
#include "hstu/backend/cpu/kernels.h"

namespace reckv::cpu {

// Fetches the memory that is needed next, evenly over the work that comes before it. A burst of
// prefetches would fill the core's miss buffers, and stall that work.
class Lookahead {
 public:
  // So many pieces are fetched side by side, which is faster than one after another.
  static constexpr size_t kStreams = 8;

  // Fetches `pieces`, a multiple of kStreams, during `work`, which may be in any unit.
  Lookahead(std::span<const std::byte* const> pieces, size_t piece_bytes, size_t work)
      : next_(pieces.data()),
        end_(next_ + pieces.size()),
        piece_bytes_(piece_bytes),
        pace_(static_cast<int64_t>(DivCeil(
            pieces.size() / kStreams * DivCeil(piece_bytes, kCacheLineBytes) * kTurn, work))) {}

  // For a loop that does the same `work` each time round. It keeps the count in a register.
  class Metronome {
   public:
    Metronome(Lookahead& ahead, int work)
        : ahead_(ahead), pace_(work * ahead.pace_), owed_(ahead.owed_) {}
    Metronome(const Metronome&) = delete;
    ~Metronome() { ahead_.owed_ = owed_; }

    [[gnu::always_inline]] void Tick() {
      owed_ += pace_;
      while (__builtin_expect(owed_ > 0, false))
        owed_ -= ahead_.TakeTurn() ? kTurn : INT64_MAX;  // After the last, none is ever due.
    }

   private:
    Lookahead& ahead_;
    const int64_t pace_;
    int64_t owed_;
  };

  [[gnu::always_inline]] void Advance(int work) { Metronome(*this, work).Tick(); }

 private:
  // Turns are counted in fixed point.
  static constexpr int64_t kTurn = 1 << 24;

  // Fetches a line of each stream, if any is left.
  [[gnu::always_inline]] bool TakeTurn() {
    if (next_ == end_) return false;
    for (size_t stream = 0; stream < kStreams; ++stream)
      __builtin_prefetch(next_[stream] + offset_, /*rw=*/0, /*locality=*/2);
    offset_ += kCacheLineBytes;
    if (offset_ >= piece_bytes_) {
      offset_ = 0;
      next_ += kStreams;
    }
    return true;
  }

  const std::byte* const* next_;
  const std::byte* const* const end_;
  const size_t piece_bytes_;
  const int64_t pace_;
  size_t offset_ = 0;
  int64_t owed_ = 0;
};

}  // namespace reckv::cpu
