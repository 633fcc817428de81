#include "hstu/backend/cpu/attention.h"

#include <algorithm>
#include <utility>

namespace reckv::cpu {
namespace {

// More rows in a task share the cost of widening K and V; fewer give idle threads something to do.
constexpr int kMaxScoreRows = 132;
constexpr int kMinTaskRows = 32;
constexpr size_t kTasksPerThread = 4;
constexpr int kFewRows = 16;
// Of one token's K in a task, so that a block of V stays in L2 while K passes through.
constexpr int kMaxTokenBytes = 2 * kKiB;
// Reading and widening a key costs about as much as this many more rows.
constexpr int kKeyCostRows = 8;

int FirstKeyBlock(const ModelConfig& config, int position) {
  return config.FirstKey(position) / kKeyBlock;
}

}  // namespace

int KeyParts(const ModelConfig& config, int history_tokens) {
  const int keys = history_tokens - FirstKeyBlock(config, history_tokens) * kKeyBlock;
  return std::min(DivCeil(keys, 2 * kKeyBlock), kMaxKeyParts);
}

Attention::Attention(const Kernels& kernels, const ModelConfig& config, const PassPlan& plan,
                     const PagePool& pages, int threads)
    : kernels_(kernels), config_(config), plan_(plan), pages_(pages), threads_(threads) {
  // Quantising K and V costs more than widening them, and processors with AVX-512 have a larger L2.
  const bool tall = kernels.math == CpuMath::kInt16 && kernels.panel_columns == kMaxPanelColumns;
  int score_rows = tall ? 2 * kMaxScoreRows : kMaxScoreRows;
  // A few candidates wait on memory, which is read faster if the heads stay together. Their tasks
  // are all alike, so fewer will do.
  const bool few = plan.history_rows == 0 && plan.rows() <= kFewRows;
  const size_t least_tasks = threads * (few ? kTasksPerThread / 2 : kTasksPerThread);
  CutTasks(score_rows);
  while (threads > 1 && score_rows > 1 && all_tasks_.size() < least_tasks) {
    CutTasks(score_rows /= 2);
  }
  floats_per_thread_ =
      AttentionTask::ScratchFloats(std::max(score_rows, kMinTaskRows), config.head_dim);

  // A thread starts on a stretch of the list. Sorting by head gives each the same mix of tasks, and
  // within a head the long ones stay first, so that threads finish together.
  std::ranges::stable_sort(all_tasks_, {}, &Task::first_head);
  std::ranges::copy_if(all_tasks_, std::back_inserter(candidate_tasks_),
                       [](const Task& task) { return task.run->candidates; });
}

void Attention::CutTasks(int score_rows) {
  all_tasks_.clear();
  // Few rows wait on memory. They take several heads, whose K and V lie side by side.
  const int head_bytes = config_.head_dim * static_cast<int>(ElementBytes(config_.dtype));
  const auto add_heads = [&](Task task) {
    const int heads = std::max(1, std::min(score_rows / task.rows, kMaxTokenBytes / head_bytes));
    for (; task.first_head < config_.num_heads; task.first_head += heads) {
      task.heads = std::min(heads, config_.num_heads - task.first_head);
      all_tasks_.push_back(task);
    }
  };
  for (size_t index = plan_.runs.size(); index-- > 0;) {
    const RowRun& run = plan_.runs[index];
    const int64_t cuts = DivCeil(run.rows, std::max(score_rows, kMinTaskRows));
    for (int64_t cut = cuts; cut-- > 0;) {
      const auto begin = static_cast<int>(run.rows * cut / cuts);
      const auto end = static_cast<int>(run.rows * (cut + 1) / cuts);
      if (!run.candidates) {
        add_heads({&run, begin, end - begin, 0,
                   FirstKeyBlock(config_, run.first_position + begin) * kKeyBlock,
                   run.first_position + end});
        continue;
      }
      const int keys = run.first_position;
      const int parts = KeyParts(config_, keys);
      const int first = FirstKeyBlock(config_, keys);
      const int blocks = DivCeil(keys, kKeyBlock) - first;
      for (int part = 0; part < parts; ++part) {
        add_heads({&run, begin, end - begin, part, (first + blocks * part / parts) * kKeyBlock,
                   std::min(keys, (first + blocks * (part + 1) / parts) * kKeyBlock)});
      }
      part_rows_ = std::max(part_rows_, static_cast<size_t>(parts) * plan_.candidate_rows());
    }
  }
}

PagedKv Attention::KvOf(const int32_t* page_table, int layer) const {
  return {.layer = pages_.layer(layer),
          .pages = page_table,
          .page_size = pages_.page_size,
          .dtype = config_.dtype,
          .token_bytes = config_.attention_width() * ElementBytes(config_.dtype)};
}

void Attention::Run(ThreadPool& pool, int layer, bool with_history,
                    const AttentionBuffers& buffers) const {
  const std::vector<Task>& tasks = with_history ? all_tasks_ : candidate_tasks_;
  double scores = 0;
  for (const Task& task : tasks) {
    scores += 1.0 * task.heads * (task.rows + kKeyCostRows) * (task.key_end - task.key_begin);
  }

  const auto describe = [&](const Task& task) -> AttentionTask {
    const RowRun& run = *task.run;
    const size_t row = run.first_row + task.offset;
    const size_t column = task.first_head * config_.head_dim;
    const size_t part_row =
        static_cast<size_t>(task.part) * plan_.candidate_rows() + row - plan_.history_rows;
    return {.kv = KvOf(plan_.pages.data() + run.first_page, layer),
            .first_head = task.first_head,
            .heads = task.heads,
            .head_dim = config_.head_dim,
            .queries = buffers.queries.From(row, column),
            .output = run.candidates ? buffers.parts.From(part_row, column)
                                     : buffers.output.From(row, column),
            .rows = task.rows,
            .first_position = run.first_position + (run.candidates ? 0 : task.offset),
            .key_begin = task.key_begin,
            .key_end = task.key_end,
            .scale = config_.attention_scale(),
            .candidates = run.candidates,
            .window = config_.form.window,
            .bias = buffers.bias,
            .inputs = &plan_.inputs[row],
            .key_times = plan_.key_times.data() + run.first_time,
            .gains = buffers.gains};
  };
  std::vector<int64_t> expected(threads_, -1);  // The task after each thread's last.
  pool.For(std::ssize(tasks), 2 * scores * config_.head_dim, [&](int64_t index, int thread_index) {
    AttentionTask task = describe(tasks[index]);
    AttentionTask next;
    if (index + 1 < std::ssize(tasks)) task.next = &(next = describe(tasks[index + 1]));
    if (std::exchange(expected[thread_index], index + 1) == index) {
      task.keys_fetched = true;
      task.same_queries = tasks[index].HasQueriesOf(tasks[index - 1]);
    }
    kernels_.attend(task, buffers.scratch + thread_index * floats_per_thread_);
  });
}

}  // namespace reckv::cpu
