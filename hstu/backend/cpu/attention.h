// One layer's attention over the pages, cut into tasks for all threads.
#pragma once

#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/backend/cpu/kernels.h"
#include "hstu/backend/cpu/thread_pool.h"
#include "hstu/weights/weights.h"

namespace reckv::cpu {

// Candidates are few and their history is long, so its keys are shared out in up to this many
// parts. How many depends on the history's length alone, because it sets the order of a sum.
inline constexpr int kMaxKeyParts = 4;
// 0 for an empty history.
int KeyParts(const ModelConfig& config, int history_tokens);

struct AttentionBuffers {
  Matrix queries;  // A row for each row of the plan.
  Matrix output;   // Likewise, but only history rows are written.
  Matrix parts;    // Part p of candidate c, counted through the plan, is row p · candidates + c.
  float* scratch = nullptr;
  const PairBias* bias = nullptr;
  ChannelGains gains = {};
};

// The tasks of one plan. The arguments must outlive it.
class Attention {
 public:
  Attention(const Kernels& kernels, const ModelConfig& config, const PassPlan& plan,
            const PagePool& pages, int threads);

  size_t part_rows() const { return part_rows_; }
  size_t scratch_floats() const { return floats_per_thread_ * threads_; }
  PagedKv KvOf(const int32_t* page_table, int layer) const;

  // The sums leave out a candidate's own K and V, and the division by scaling_seqlen.
  void Run(ThreadPool& pool, int layer, bool with_history, const AttentionBuffers& buffers) const;

 private:
  // Some rows of a run against some of its keys, for some heads.
  struct Task {
    const RowRun* run;
    int offset;  // Within the run.
    int rows;
    int part;
    int key_begin;
    int key_end;
    int first_head = 0;
    int heads = 0;

    bool HasQueriesOf(const Task& other) const {
      return run == other.run && offset == other.offset && first_head == other.first_head;
    }
  };

  // A task has at most `score_rows` rows times heads.
  void CutTasks(int score_rows);

  const Kernels& kernels_;
  const ModelConfig& config_;
  const PassPlan& plan_;
  PagePool pages_;
  int threads_;
  std::vector<Task> candidate_tasks_;
  std::vector<Task> all_tasks_;
  size_t part_rows_ = 0;
  size_t floats_per_thread_ = 0;
};

}  // namespace reckv::cpu
