// The items of a retrieval model, scored against users' states. It runs on the CPU on any device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hstu/backend/cpu/linear.h"
#include "hstu/output/pacer.h"
#include "hstu/weights/weights.h"

namespace reckv {

// Any number of threads may share it.
class Catalogue {
 public:
  // One of a list of ids. A catalogue has at most 2³⁰ rows.
  struct Located {
    uint32_t row;
    uint32_t index;  // In the list.
  };

  // Borrows the item table's ids.
  static Result<std::unique_ptr<Catalogue>> Open(const Weights& weights, int threads);

  const IdTable& ids() const { return ids_; }
  size_t items() const { return packed_.linears.front().outputs; }
  size_t width() const { return packed_.linears.front().inputs; }
  // Items are stored, and so scored, in panels of consecutive rows.
  size_t panel_items() const { return kernels_.panel_columns; }
  size_t panel_bytes() const { return packed_.linears.front().panel_bytes; }
  cpu::ThreadPool& pool() const { return *pool_; }
  // The cost, for the pool, of scoring so many items for one user.
  double PoolCost(size_t items) const { return 8.0 * static_cast<double>(items * width()); }

  // Gives those of `ids` that are listed, by row.
  Result<std::vector<Located>> Locate(std::span<const int64_t> ids, Pacer& pacer) const;

  // Gives the same bits as a scan does. An id that is not listed scores 0.
  Result<std::vector<float>> Score(std::span<float> state, std::span<const int64_t> ids,
                                   Pacer& pacer) const;
  // The most memory that Score holds for so many ids, with its result.
  static uint64_t ScorePeakBytes(size_t ids) { return ids * (2 * sizeof(Located) + sizeof(float)); }

  // Writes the scores of one panel, for each of so many `users` of `states`.
  void ScorePanel(size_t panel, cpu::Matrix states, size_t users, cpu::Matrix scores,
                  bool read_ahead) const;

 private:
  explicit Catalogue(const IdTable& ids) : ids_(ids) {}

  const IdTable& ids_;
  const cpu::Kernels& kernels_ = *cpu::SupportedKernels(CpuMath::kFp32).front();
  std::unique_ptr<cpu::ThreadPool> pool_;
  cpu::PackedLinears packed_;
};

}  // namespace reckv
