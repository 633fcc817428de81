#include "hstu/weights/trunk.h"

#include <bit>
#include <utility>

#include "base/format.h"
#include "hstu/weights/row_digests.h"

namespace reckv {
namespace {

class PartList {
 public:
  template <typename Number>
  void AddNumber(const char* key, Number value) {
    parts_.push_back({key, {.low = static_cast<uint64_t>(value)}});
  }
  void AddNumber(const char* key, float value) { AddNumber(key, std::bit_cast<uint32_t>(value)); }

  void AddBounds(const char* key, std::span<const int64_t> bounds) {
    parts_.push_back({key, Hash128(std::as_bytes(bounds))});
  }

  void AddTensor(std::string name, const Tensor& tensor) {
    if (!tensor.present()) return;
    std::vector<uint64_t> words(tensor.rows);
    DigestRows(tensor, words);
    words.push_back(tensor.columns);
    parts_.push_back({std::move(name), Hash128(std::as_bytes(std::span(words)))});
  }

  void AddAffine(const std::string& name, const Affine& affine, const char* note = "") {
    AddTensor(name + ".weight" + note, affine.weight);
    AddTensor(name + ".bias" + note, affine.bias);
  }

  std::vector<TrunkPart> Take() { return std::move(parts_); }

 private:
  std::vector<TrunkPart> parts_;
};

void AddSettings(const ModelConfig& config, PartList& parts) {
  const LayerForm& form = config.form;
  // A stack's caller may name its tokens as it likes, so they are never taken for rows' digests.
  parts.AddNumber("kind", config.kind == ModelKind::kStack);
  parts.AddNumber("dtype", config.dtype);
  parts.AddNumber("hidden_size", config.hidden_size);
  parts.AddNumber("num_layers", config.num_layers);
  parts.AddNumber("num_heads", config.num_heads);
  parts.AddNumber("head_dim", config.head_dim);
  parts.AddNumber("layernorm_epsilon", config.layernorm_epsilon);
  parts.AddNumber("silu", form.silu_only_on_u);
  parts.AddNumber("embedding_scale", config.input_scale());
  // These four also decide what a token's place and times add to its name.
  parts.AddNumber("positions_from", config.positions_from_end);
  parts.AddBounds("age_buckets", config.age_buckets);
  parts.AddBounds("time_buckets", form.time_buckets);
  parts.AddNumber("query_time", form.next_time);
  if (config.num_layers == 1) return;  // No K or V has then been through attention.
  parts.AddNumber("attention_scale", config.attention_scale());
  parts.AddNumber("attention_window", form.window);
  parts.AddNumber("scaling_seqlen", config.scaling_seqlen);
  parts.AddNumber("value_dim", config.value_dim());
  parts.AddNumber("output_norm", form.group_norm);
  parts.AddNumber("concat_output", form.concat_output);
  parts.AddNumber("residual", config.residual);
}

}  // namespace

std::vector<TrunkPart> TrunkOf(const Weights& weights) {
  PartList parts;
  AddSettings(weights.config, parts);
  parts.AddTensor("positions.weight", weights.positions);
  parts.AddTensor("ages.weight", weights.ages);
  for (size_t index = 0; index < weights.layers.size(); ++index) {
    const LayerWeights& layer = weights.layers[index];
    const std::string prefix = Formatted("layers.%d.", index);
    parts.AddAffine(prefix + "input_norm", layer.input_norm);
    if (index + 1 == weights.layers.size()) {
      parts.AddAffine(prefix + "uvqk", layer.Part(Quarter::kV), " (V)");
      parts.AddAffine(prefix + "uvqk", layer.Part(Quarter::kK), " (K)");
      break;
    }
    parts.AddAffine(prefix + "uvqk", layer.uvqk);
    parts.AddTensor(prefix + "position_bias", layer.position_bias);
    parts.AddTensor(prefix + "time_bias", layer.time_bias);
    parts.AddAffine(prefix + "output_norm", layer.output_norm);
    parts.AddAffine(prefix + "proj", {layer.proj, layer.proj_bias});
  }
  return parts.Take();
}

std::string NameTrunk(std::span<const TrunkPart> parts, std::string_view label) {
  std::string text;
  for (const auto& [name, digest] : parts)
    text += Formatted("%s=%016x%016x\n", name, digest.high, digest.low);
  text += label;
  const Digest digest = Hash128(std::as_bytes(std::span(text)));
  return Formatted("trunk-%016x%016x", digest.high, digest.low);
}

}  // namespace reckv
