// CpuPass under an inputs codec. InputRowBytes in device/codec.h describes a stored row.
#include <cstring>

#include "device/cpu/codec_kernels.h"
#include "hstu/backend/cpu/pass.h"

namespace reckv::cpu {
namespace {

// The one row that a lossy codec stores.
EncodedLayer EncodedRow(const StoredInputs& stored, int hidden) {
  return {RoundingOf(stored.codec), 1, hidden};
}

// Of an exact row, before its unit if it has one.
size_t ValueBytes(const StoredInputs& stored, CpuMath math) {
  return stored.row_bytes - (math == CpuMath::kInt16 ? sizeof(float) : 0);
}

}  // namespace

void CpuPass::AddressInputs() {
  const StoredInputs& stored = plan_->stored;
  input_offsets_.assign(stored.slot_of_page.empty() ? 0 : plan_->history_rows, -1);
  for (const RowRun& run : plan_->runs) {
    for (int i = 0; i < run.rows && run.first_row < std::ssize(input_offsets_); ++i) {
      input_offsets_[run.first_row + i] = stored.SlotOffset(run.first_page, run.first_position + i);
    }
  }
}

void CpuPass::StoreInput(int layer, int row) {
  if (input_offsets_[row] < 0) return;
  const StoredInputs& stored = plan_->stored;
  std::byte* const place = stored.slots.layer(layer - 1) + input_offsets_[row];
  if (stored.codec != OffloadCodec::kInputs) {
    std::memset(place + stored.row_bytes - 4, 0, 4);  // Padding must not keep another user's bytes.
    SupportedCodecKernels().front()->encode(EncodedRow(stored, config_.hidden_size), DType::kFp32,
                                            reinterpret_cast<const std::byte*>(x_.row(row)), place);
    return;
  }
  const size_t bytes = ValueBytes(stored, kernels_.math);
  std::memcpy(place, linear_input_.rows.row(row), bytes);
  std::memcpy(place + bytes, &linear_input_.units[row], stored.row_bytes - bytes);
}

// Every row leaves its page before the linears write to any.
Status CpuPass::Restore(int layer) {
  const StoredInputs& stored = plan_->stored;
  const CpuBackend::Layer& weights = backend_.layers_[layer];
  const int first = plan_->rows();
  const PagedKv kv = attention_->KvOf(stored.restored_pages.data(), layer);
  ForRows(first, first + plan_->restored_rows(), config_.hidden_size, [&](int row) {
    const int token = (row - first) % kv.page_size;
    key_rows_[row] = kv.key(row - first);
    value_rows_[row] = key_rows_[row] + kv.value_offset();
    if (layer == 0) return Norm(weights.input_norm, x_.row(row), row);

    const std::byte* const place = kv.key(row - first - token) + token * stored.row_bytes;
    float* const input = linear_input_.rows.row(row);
    if (stored.codec != OffloadCodec::kInputs) {
      SupportedCodecKernels().front()->decode(EncodedRow(stored, config_.hidden_size), DType::kFp32,
                                              place, reinterpret_cast<std::byte*>(input));
      return Norm(weights.input_norm, input, row);
    }
    const size_t bytes = ValueBytes(stored, kernels_.math);
    std::memcpy(input, place, bytes);
    if (kernels_.math != CpuMath::kInt16) return;
    std::memcpy(&linear_input_.units[row], place + bytes, sizeof(float));
    std::fill_n(input + bytes / sizeof(float), kMaxPanelColumns / 2, 0.0F);  // The row's padding.
    linear_input_.Survey(kernels_.surveyor, row, config_.hidden_size);
  });

  const LinearJob jobs[] = {KvJob(weights.v, value_rows_), KvJob(weights.k, key_rows_)};
  RunLinears(kernels_, pool_, jobs, first, plan_->restored_rows());
  return {};
}

}  // namespace reckv::cpu
