#include "hstu/input/former_keys.h"

#include <algorithm>
#include <bit>

#include "base/format.h"
#include "base/hash.h"
#include "hstu/input/request_rows.h"

namespace reckv {
namespace {

// A flat list of the model's numbers, in which digests stand for its bytes.
class Summary {
 public:
  explicit Summary(WeightsFile* file) : file_(file) {}

  template <typename... Numbers>
  void Add(Numbers... numbers) {
    (words_.push_back(static_cast<uint64_t>(numbers)), ...);
  }

  void AddBytes(std::span<const std::byte> bytes) {
    Add(bytes.size());
    while (!bytes.empty()) {
      const auto piece = bytes.first(std::min(bytes.size(), WeightsFile::kPieceBytes));
      const Digest digest = Hash128(piece);
      Add(digest.high, digest.low);
      bytes = bytes.subspan(piece.size());
    }
  }

  void AddTensor(const Tensor& tensor) {
    Add(tensor.dtype, tensor.rows, tensor.columns);
    if (!tensor.only_in_file()) {
      AddBytes(tensor.bytes());
      return;
    }
    Add(tensor.size_bytes());
    for (const Digest& digest : file_->Digests(tensor.file_range())) Add(digest.high, digest.low);
  }

  void AddAffine(const Affine& affine) {
    AddTensor(affine.weight);
    AddTensor(affine.bias);
  }

  Digest digest() const { return Hash128(std::as_bytes(std::span(words_))); }

 private:
  WeightsFile* file_;
  std::vector<uint64_t> words_;
};

void AddFormat2(const Weights& weights, Summary& summary) {
  const ModelConfig& config = weights.config;
  const LayerForm& form = config.form;
  summary.Add(config.kind, form.silu_only_on_u, std::bit_cast<uint32_t>(config.attention_scale()),
              config.value_dim(), form.group_norm, form.concat_output, form.window, form.next_time,
              std::bit_cast<uint32_t>(config.input_scale()), config.positions_from_end);
  summary.AddBytes(std::as_bytes(std::span(form.time_buckets)));
  summary.AddBytes(std::as_bytes(std::span(config.age_buckets)));
  summary.AddTensor(weights.ages);
  for (const LayerWeights& layer : weights.layers) {
    for (const Tensor& tensor : {layer.proj_bias, layer.position_bias, layer.time_bias})
      summary.AddTensor(tensor);
  }
}

std::string HashModel(const Weights& weights) {
  const ModelConfig& config = weights.config;
  Summary summary(weights.file.get());
  summary.Add(config.dtype, config.num_layers, config.num_heads, config.head_dim, config.residual,
              std::bit_cast<uint32_t>(config.layernorm_epsilon),
              std::bit_cast<uint32_t>(config.scaling_seqlen), config.head_activation,
              config.context_tables.size(), config.action_table.has_value());
  for (const Tensor& table : weights.embeddings) summary.AddTensor(table);
  for (const IdTable& ids : weights.id_tables) summary.AddBytes(ids.listed_ids());
  summary.AddTensor(weights.positions);
  for (const LayerWeights& layer : weights.layers) {
    summary.AddAffine(layer.input_norm);
    summary.AddAffine(layer.uvqk);
    summary.AddAffine(layer.output_norm);
    summary.AddTensor(layer.proj);
  }
  for (const Affine& layer : weights.head) summary.AddAffine(layer);
  if (config.format > 1) AddFormat2(weights, summary);
  const Digest digest = summary.digest();
  return Formatted("hstu-%016x%016x", digest.high, digest.low);
}

}  // namespace

FormerKeys::FormerKeys(const Weights& weights)
    : config_(weights.config), model_version_(HashModel(weights)) {}

FormerName FormerKeys::NameOf(const PreparedRequest& request) const {
  const bool has_ids = std::holds_alternative<IdInputs>(request.inputs);
  return {model_version_, has_ids ? CacheTokensOfIds(config_, request) : request.cache_tokens};
}

}  // namespace reckv
