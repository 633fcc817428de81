#include "hstu/model_hash.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "base/hash.h"
#include "base/units.h"

namespace reckv {
namespace {

// Tensors are read in pieces and let go, so that hashing leaves a huge table no more resident.
constexpr size_t kPieceBytes = 16 * kMiB;

// A flat list of the model's numbers, in which digests stand for its bytes.
class Summary {
 public:
  explicit Summary(const MappedFile* file) : file_(file) {}

  template <typename... Numbers>
  void Add(Numbers... numbers) {
    (words_.push_back(static_cast<uint64_t>(numbers)), ...);
  }

  void AddBytes(std::span<const std::byte> bytes) {
    Add(bytes.size());
    while (!bytes.empty()) {
      const auto piece = bytes.first(std::min(bytes.size(), kPieceBytes));
      const Digest digest = Hash128(piece);
      Add(digest.high, digest.low);
      if (file_ != nullptr) file_->Release(piece);
      bytes = bytes.subspan(piece.size());
    }
  }

  void AddTensor(const Tensor& tensor) {
    Add(tensor.dtype, tensor.rows, tensor.columns);
    AddBytes(tensor.bytes());
  }

  void AddAffine(const Affine& affine) {
    AddTensor(affine.weight);
    AddTensor(affine.bias);
  }

  Digest digest() const { return Hash128(std::as_bytes(std::span(words_))); }

 private:
  const MappedFile* file_;
  std::vector<uint64_t> words_;
};

}  // namespace

std::string HashModel(const Weights& weights) {
  const ModelConfig& config = weights.config;
  Summary summary(weights.file);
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
  const Digest digest = summary.digest();
  return absl::StrFormat("hstu-%016x%016x", digest.high, digest.low);
}

}  // namespace reckv
