#include "hstu/backend/cuda/pass_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/units.h"
#include "device/codec.h"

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

AttentionSchedule ScheduleFor(const DeviceModel& model) {
  return {model.dims.heads, model.attention_blocks, model.config.form.window};
}

}  // namespace

int32_t BucketRows(int32_t rows) {
  const auto eighth = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(rows)) / 8);
  return RoundUp(rows, std::max(32, eighth));
}

PassSizes PassSizes::Reserved(const DeviceModel& model, int32_t rows, bool restores) {
  constexpr size_t kSmallPageTokens = 8;
  const size_t bucket = BucketRows(rows);
  const size_t extra_tiles = ScheduleFor(model).max_extra_tiles();
  const size_t history_tokens = kHistoryTokensPerRow * bucket;
  const bool gathers =
      model.config.kind == ModelKind::kStack ||
      std::ranges::any_of(model.tables, [](const auto& table) { return table.device == nullptr; });
  const size_t gathered_row = gathers ? RoundUp<size_t>(model.dims.hidden * sizeof(float), 16) : 0;
  return {.rows = {BucketRows(rows), BucketRows(rows), restores ? BucketRows(rows) : 0},
          .partials = bucket + extra_tiles * kTileQueries,
          .tiles = {bucket + extra_tiles, bucket + extra_tiles},
          .pages = history_tokens / kSmallPageTokens,
          .key_times = model.config.form.time_buckets.empty() ? 0 : history_tokens,
          .gathered_bytes = (restores ? 2 : 1) * bucket * gathered_row};
}

PassInputs PassSizes::PlaceInputs(std::byte* base) const {
  Carver carver(base);
  return {.view = carver.Take<PassView>(1),
          .sources = carver.Take<RowSource>(rows.all + rows.restored),
          .tiles = {carver.Take<AttentionTile>(tiles[kAllRows]),
                    carver.Take<AttentionTile>(tiles[kCandidateRows])},
          .page_table = carver.Take<int32_t>(pages),
          .key_times = carver.Take<int64_t>(key_times),
          .gathered_rows = carver.Take<std::byte>(gathered_bytes),
          .bytes = carver.used()};
}

Activations PassSizes::PlaceActivations(const DeviceModel& model, std::byte* base) const {
  const Dimensions& dims = model.dims;
  const size_t all = rows.all;
  const size_t with_restored = all + rows.restored;
  const size_t element = ElementBytes(dims.dtype);
  const PartialForm& form = model.attention.partials;
  const size_t head =
      model.small_head ? 0 : size_t{1} * rows.candidates * model.config.widest_head_row();
  Carver carver(base);
  return {.x = carver.Take<float>(with_restored * dims.hidden),
          .normed = carver.Take<std::byte>(with_restored * dims.hidden * element),
          .uvqk = carver.Take<std::byte>(with_restored * kParts * dims.width * element),
          .gated = carver.Take<std::byte>(all * model.config.projected_width() * element),
          .own_weights = carver.Take<float>(all * dims.heads),
          .divisors = carver.Take<float>(all),
          .head = {carver.Take<float>(head), carver.Take<float>(head)},
          .partials = carver.Take<std::byte>(partials * dims.heads * form.head_stride *
                                             ElementBytes(form.type)),
          .bytes = carver.used()};
}

bool PassSizes::HoldsActivationsOf(const PassSizes& pass) const {
  return pass.rows.all <= rows.all && pass.partials <= partials &&
         pass.rows.all + pass.rows.restored <= rows.all + rows.restored;
}

PassLayout::PassLayout(const DeviceModel& model)
    : model_(model), schedules_{ScheduleFor(model), ScheduleFor(model)} {}

const PassSizes& PassLayout::Plan(const PassPlan& plan) {
  plan_ = &plan;
  sizes_ = {.rows = {BucketRows(plan.rows()), BucketRows(plan.candidate_rows()),
                     BucketRows(plan.restored_rows())},
            .pages = plan.pages.size(),
            .key_times = plan.key_times.size()};
  for (const RowInput& input : plan.stored.restored_rows)
    sizes_.gathered_bytes += GatheredBytes(input);
  for (const RowInput& input : plan.inputs) sizes_.gathered_bytes += GatheredBytes(input);

  runs_ = plan.runs;
  for (RowRun& run : runs_)
    run.first_row += run.candidates ? -plan.history_rows : plan.candidate_rows();
  schedules_[kAllRows].Plan(runs_, plan.rows());
  schedules_[kCandidateRows].Plan(
      {std::ranges::find(runs_, true, &RowRun::candidates), runs_.end()}, plan.rows());
  for (const Schedule schedule : {kAllRows, kCandidateRows}) {
    sizes_.tiles[schedule] = schedules_[schedule].tiles().size();
    sizes_.partials = std::max<size_t>(sizes_.partials, schedules_[schedule].partials());
  }
  return sizes_;
}

size_t PassLayout::GatheredBytes(const RowInput& input) const {
  if (input.vector_on_gpu) return 0;
  if (input.vector != nullptr)
    return RoundUp<size_t>(model_.dims.hidden * ElementBytes(input.vector_dtype), 16);
  if (input.table_row < 0) return 0;
  const DeviceModel::Table& table = model_.tables[input.table];
  return table.device != nullptr ? 0 : RoundUp<size_t>(table.host.row_bytes(), 16);
}

PassView PassLayout::ViewOf(const PagePool& pool, const PassInputs& device) const {
  const StoredInputs& stored = plan_->stored;
  const EncodedLayer encoded = {RoundingOf(stored.codec), 1, model_.dims.hidden};
  return {.pages = {pool.data, pool.layer_stride_bytes},
          .page_size = pool.page_size,
          .page_table = device.page_table,
          .key_times = device.key_times,
          .tiles = {device.tiles[kAllRows], device.tiles[kCandidateRows]},
          .tile_counts = {static_cast<int32_t>(sizes_.tiles[kAllRows]),
                          static_cast<int32_t>(sizes_.tiles[kCandidateRows])},
          .input_slots = {stored.slots.data, stored.slots.layer_stride_bytes},
          .stored_row_bytes = static_cast<int32_t>(stored.row_bytes),
          .code_bytes = encoded.code_bytes(),
          .max_code = stored.codec == OffloadCodec::kInputs ? 0 : encoded.max_code()};
}

void PassLayout::Write(const PagePool& pool, WeightsFile::Reader& reader, const PassInputs& host,
                       const PassInputs& device) const {
  const int32_t page_size = pool.page_size;
  *host.view = ViewOf(pool, device);
  for (const Schedule schedule : {kAllRows, kCandidateRows})
    std::ranges::copy(schedules_[schedule].tiles(), host.tiles[schedule]);
  std::ranges::copy(plan_->pages, host.page_table);
  std::ranges::copy(plan_->key_times, host.key_times);

  size_t gathered = 0;
  const auto source_of = [&](const RowInput& input) {
    RowSource source = {.query_time = input.query_time,
                        .own_bucket = input.own_bucket,
                        .attention_factor = model_.config.attention_factor(input.scaling_seqlen),
                        .state = input.gpu_state};
    if (model_.ages != nullptr) source.age_row = input.age_row;
    if (model_.positions != nullptr) source.position_row = input.position_row;
    std::byte* const place = host.gathered_rows + gathered;
    if (const size_t bytes = GatheredBytes(input); bytes > 0) {
      source.embedding = device.gathered_rows + std::exchange(gathered, gathered + bytes);
    }
    source.embedding_dtype = input.vector_dtype;
    if (input.vector_on_gpu) {
      source.embedding = input.vector;
    } else if (input.vector != nullptr) {
      std::memcpy(place, input.vector, model_.dims.hidden * ElementBytes(input.vector_dtype));
    }
    if (input.table_row < 0) return source;
    const DeviceModel::Table& table = model_.tables[input.table];
    source.embedding_dtype = table.host.dtype;
    if (table.device != nullptr) {
      source.embedding = table.device + input.table_row * table.host.row_bytes();
      return source;
    }
    const std::byte* const row = table.host.Rows(input.table_row, 1, reader, place);
    if (row != place) std::memcpy(place, row, table.host.row_bytes());
    return source;
  };

  std::fill_n(host.sources, sizes_.rows.all + sizes_.rows.restored, RowSource());
  const StoredInputs& stored = plan_->stored;
  const RowInput* input = plan_->inputs.data();
  for (const RowRun& run : runs_) {
    for (int32_t i = 0; i < run.rows; ++i) {
      RowSource& source = host.sources[run.first_row + i] = source_of(*input++);
      source.candidate = run.candidates;
      for (const Schedule schedule : {kAllRows, kCandidateRows})
        source.partials[schedule] = schedules_[schedule].partials_of(run.first_row + i);
      if (run.candidates) continue;
      source.key_slot = KeySlot(&plan_->pages[run.first_page], page_size, run.first_position + i);
      source.input_offset = stored.SlotOffset(run.first_page, run.first_position + i);
    }
  }
  const auto slot_bytes = static_cast<int64_t>(model_.dims.width * ElementBytes(model_.dims.dtype));
  for (int32_t i = 0; i < plan_->restored_rows(); ++i) {
    RowSource& source = host.sources[sizes_.rows.all + i] = source_of(stored.restored_rows[i]);
    source.key_slot = KeySlot(stored.restored_pages.data(), page_size, i);
    const int32_t token = i % page_size;
    source.input_offset =
        (source.key_slot - token) * slot_bytes + token * static_cast<int64_t>(stored.row_bytes);
  }
}

}  // namespace reckv::cuda
