#include "hstu/cuda/pass_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "base/units.h"

namespace reckv::cuda {
namespace {

// Hands out consecutive arrays, each aligned as cudaMalloc would align it.
class Carver {
 public:
  explicit Carver(std::byte* base) : base_(base) {}

  template <typename T>
  T* Take(size_t count) {
    T* array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += RoundUp<size_t>(count * sizeof(T), 256);
    return array;
  }

  size_t used() const { return used_; }

 private:
  std::byte* base_;
  size_t used_ = 0;
};

PassInputs::Attention Place(const AttentionSchedule& schedule, Carver& carver) {
  return {carver.Take<AttentionTile>(schedule.tiles.size()),
          carver.Take<RowPartials>(schedule.row_partials.size())};
}

void WriteSchedule(const AttentionSchedule& schedule, const PassInputs::Attention& to) {
  std::copy(schedule.tiles.begin(), schedule.tiles.end(), to.tiles);
  std::copy(schedule.row_partials.begin(), schedule.row_partials.end(), to.row_partials);
}

}  // namespace

int32_t BucketRows(int32_t rows) {
  const auto eighth = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(rows)) / 8);
  return RoundUp(rows, std::max(16, eighth));
}

void PassLayout::Plan(const PassPlan& plan) {
  plan_ = &plan;
  history_rows_ = BucketRows(plan.history_rows);
  candidate_rows_ = BucketRows(plan.candidate_rows());
  gathered_bytes_ = 0;
  for (const RowInput& input : plan.inputs) gathered_bytes_ += GatheredBytes(input);

  runs_ = plan.runs;
  size_t history_runs = 0;
  for (RowRun& run : runs_) {
    if (run.candidates) {
      run.first_row += history_rows_ - plan.history_rows;
    } else {
      ++history_runs;
    }
  }
  const int heads = model_.dims.heads;
  schedule_.Plan(runs_, rows(), heads, model_.gpu.multiprocessors);
  last_layer_schedule_.Plan(std::span(runs_).subspan(history_runs), rows(), heads,
                            model_.gpu.multiprocessors);
}

size_t PassLayout::GatheredBytes(const RowInput& input) const {
  const DeviceModel::Table& table = model_.tables[input.table];
  if (input.table_row < 0 || table.device != nullptr) return 0;
  return RoundUp<size_t>(table.host.row_bytes(), 16);
}

PassInputs PassLayout::PlaceInputs(std::byte* base) const {
  Carver carver(base);
  return {.sources = carver.Take<RowSource>(rows()),
          .attention = Place(schedule_, carver),
          .last_layer_attention = Place(last_layer_schedule_, carver),
          .page_table = carver.Take<int32_t>(plan_->pages.size()),
          .gathered_rows = carver.Take<std::byte>(gathered_bytes_),
          .bytes = carver.used()};
}

Activations PassLayout::PlaceActivations(std::byte* base) const {
  const Dimensions& dims = model_.dims;
  const size_t all_rows = rows();
  const size_t element = ElementBytes(dims.dtype);
  size_t head_width = dims.hidden;
  for (const DeviceModel::HeadLayer& layer : model_.head) {
    head_width = std::max<size_t>(head_width, layer.outputs);
  }
  const size_t partials = std::max(schedule_.partials, last_layer_schedule_.partials);
  Carver carver(base);
  return {.x = carver.Take<float>(all_rows * dims.hidden),
          .normed = carver.Take<std::byte>(all_rows * dims.hidden * element),
          .uvqk = carver.Take<std::byte>(all_rows * kParts * dims.width * element),
          .gated = carver.Take<std::byte>(all_rows * dims.width * element),
          .own_weights = carver.Take<float>(all_rows * dims.heads),
          .head = {carver.Take<float>(candidate_rows_ * head_width),
                   carver.Take<float>(candidate_rows_ * head_width)},
          .partials = carver.Take<float>(partials * dims.width),
          .bytes = carver.used()};
}

void PassLayout::Write(int32_t page_size, const PassInputs& host, const PassInputs& device) const {
  WriteSchedule(schedule_, host.attention);
  WriteSchedule(last_layer_schedule_, host.last_layer_attention);
  std::copy(plan_->pages.begin(), plan_->pages.end(), host.page_table);

  std::fill_n(host.sources, rows(), RowSource());
  const RowInput* input = plan_->inputs.data();
  size_t gathered = 0;
  for (const RowRun& run : runs_) {
    for (int32_t i = 0; i < run.rows; ++i, ++input) {
      RowSource& source = host.sources[run.first_row + i];
      if (model_.positions != nullptr) source.position_row = input->position_row;
      if (!run.candidates) {
        source.key_slot = KeySlot(&plan_->pages[run.first_page], page_size, run.first_position + i);
      }
      if (input->table_row < 0) continue;
      const DeviceModel::Table& table = model_.tables[input->table];
      source.embedding_dtype = table.host.dtype;
      if (table.device != nullptr) {
        source.embedding = table.device + input->table_row * table.host.row_bytes();
      } else {
        std::memcpy(host.gathered_rows + gathered, table.host.row(input->table_row),
                    table.host.row_bytes());
        source.embedding = device.gathered_rows + gathered;
        gathered += GatheredBytes(*input);
      }
    }
  }
}

}  // namespace reckv::cuda
