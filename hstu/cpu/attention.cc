#include "hstu/cpu/attention.h"

#include <algorithm>

namespace reckv::cpu {
namespace {

// More rows in a task share the cost of widening K and V; fewer give idle threads something to do.
constexpr int kMaxTaskRows = 256;
constexpr int kMinTaskRows = 32;
constexpr size_t kTasksPerThread = 4;
// Reading and widening a key costs about as much as this many more rows.
constexpr int kKeyCostRows = 8;

}  // namespace

int KeyParts(int history_tokens) {
  return std::min(DivCeil(history_tokens, 4 * kKeyBlock), kMaxKeyParts);
}

Attention::Attention(const ModelConfig& config, const PassPlan& plan, const PagePool& pages,
                     int threads)
    : config_(config), plan_(plan), pages_(pages), threads_(threads) {
  int most_rows = kMaxTaskRows;
  CutPieces(most_rows);
  while (threads > 1 && most_rows > kMinTaskRows &&
         pieces_.size() * config.num_heads < kTasksPerThread * threads) {
    CutPieces(most_rows /= 2);
  }
  seat_floats_ = AttentionTask::ScratchFloats(most_rows, config.head_dim);
}

void Attention::CutPieces(int most_rows) {
  pieces_.clear();
  for (size_t index = plan_.runs.size(); index-- > 0;) {
    const RowRun& run = plan_.runs[index];
    const int64_t cuts = DivCeil(run.rows, most_rows);
    for (int64_t cut = cuts; cut-- > 0;) {
      const auto begin = static_cast<int>(run.rows * cut / cuts);
      const auto end = static_cast<int>(run.rows * (cut + 1) / cuts);
      if (!run.candidates) {
        pieces_.push_back({&run, begin, end - begin, 0, 0, run.first_position + end});
        continue;
      }
      const int keys = run.first_position;
      const int parts = KeyParts(keys);
      const int blocks = DivCeil(keys, kKeyBlock);
      for (int part = 0; part < parts; ++part) {
        pieces_.push_back({&run, begin, end - begin, part, blocks * part / parts * kKeyBlock,
                           std::min(keys, blocks * (part + 1) / parts * kKeyBlock)});
      }
      candidate_pieces_ = pieces_.size();
      part_rows_ = std::max(part_rows_, static_cast<size_t>(parts) * plan_.candidate_rows());
    }
  }
}

PagedKv Attention::KvOf(const RowRun& run, int layer) const {
  return {.layer = pages_.layer(layer),
          .pages = plan_.pages.data() + run.first_page,
          .page_size = pages_.page_size,
          .dtype = config_.dtype,
          .token_bytes = config_.attention_width() * ElementBytes(config_.dtype)};
}

void Attention::Run(const Kernels& kernels, ThreadPool& pool, int layer, bool with_history,
                    const AttentionBuffers& buffers) const {
  const std::span pieces(pieces_.data(), with_history ? pieces_.size() : candidate_pieces_);
  double pairs = 0;
  for (const Piece& piece : pieces) {
    pairs += 1.0 * (piece.rows + kKeyCostRows) * (piece.key_end - piece.key_begin);
  }

  const auto attend = [&](int64_t task, int seat) {
    const Piece& piece = pieces[task % pieces.size()];
    const auto head = static_cast<int>(task / pieces.size());
    const RowRun& run = *piece.run;
    const size_t row = run.first_row + piece.offset;
    const size_t column = head * config_.head_dim;
    const size_t part_row =
        static_cast<size_t>(piece.part) * plan_.candidate_rows() + row - plan_.history_rows;
    kernels.attend({.kv = KvOf(run, layer),
                    .head = head,
                    .head_dim = config_.head_dim,
                    .queries = buffers.queries.From(row, column),
                    .output = run.candidates ? buffers.parts.From(part_row, column)
                                             : buffers.output.From(row, column),
                    .rows = piece.rows,
                    .first_position = run.first_position + (run.candidates ? 0 : piece.offset),
                    .key_begin = piece.key_begin,
                    .key_end = piece.key_end},
                   buffers.scratch + seat * seat_floats_);
  };
  pool.For(std::ssize(pieces) * config_.num_heads, 2 * pairs * config_.attention_width(), attend);
}

}  // namespace reckv::cpu
