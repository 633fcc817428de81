#include "hstu/weights/random_weights.h"

#include <cmath>
#include <cstring>
#include <random>

#include "base/status.h"
#include "storage/arena.h"

namespace reckv {
namespace {

constexpr int64_t kItemRows = 10'000;
constexpr int64_t kActionRows = 128;
constexpr int64_t kContextRows = 100;
// SiLU of a unit normal with this mean averages zero. Were V biased, attention would return much
// the same mean for every history, and a wrong block would hardly move an output.
constexpr float kValueBias = -0.5F;

// Makes tensors of uniform noise, and owns them. After an error it gives absent tensors.
class NoiseMaker {
 public:
  NoiseMaker(DType dtype, uint64_t seed) : dtype_(dtype), random_(seed) {}

  // `mean` is a function of the element's index.
  template <typename Mean>
  Tensor Noise(int64_t rows, int64_t columns, float deviation, Mean mean) {
    const int64_t count = rows * columns;
    if (!status_.ok()) return {};
    Result<Arena> arena = Arena::Map(count * ElementBytes(dtype_));
    if (!arena.ok()) {
      status_ = arena.status().At("the model's weights");
      return {};
    }
    std::byte* const data = arenas_->emplace_back(*std::move(arena)).data();
    const float step = deviation * std::sqrt(3.0F) / 0x1p15F;
    uint64_t bits = 0;
    for (int64_t index = 0; index < count; ++index) {
      bits = index % 4 == 0 ? random_() : bits >> 16;
      StoreElement(dtype_, mean(index) + static_cast<int16_t>(bits) * step, data, index);
    }
    return {.data = data, .dtype = dtype_, .rows = rows, .columns = columns};
  }

  Tensor Matrix(int64_t rows, int64_t columns, float deviation) {
    return Noise(rows, columns, deviation, [](int64_t) { return 0.0F; });
  }
  // Keeps the variance of its input.
  Tensor Linear(int64_t outputs, int64_t inputs) {
    return Matrix(outputs, inputs, 1 / std::sqrt(static_cast<float>(inputs)));
  }
  Tensor Bias(int64_t size) { return Matrix(1, size, 0.05F); }
  Affine Norm(int64_t size) {
    return {Noise(1, size, 0.05F, [](int64_t) { return 1.0F; }), Bias(size)};
  }

  const Status& status() const { return status_; }
  std::shared_ptr<const void> storage() const { return arenas_; }

 private:
  DType dtype_;
  std::mt19937_64 random_;
  std::shared_ptr<std::vector<Arena>> arenas_ = std::make_shared<std::vector<Arena>>();
  Status status_;
};

void AddFormat2(const ModelConfig& config, NoiseMaker& maker, LayerWeights& layer) {
  constexpr int64_t kDistances = 100;
  layer.proj_bias = maker.Bias(config.hidden_size);
  layer.position_bias = maker.Matrix(config.num_heads, kDistances, 0.5F);
  if (const int64_t bounds = std::ssize(config.form.time_buckets); bounds > 0) {
    layer.time_bias = maker.Matrix(1, bounds + 1, 0.5F);
  }
  // U and V are zero beyond value_dim.
  for (int64_t row = 0; row < 2 * config.attention_width() && maker.status().ok(); ++row) {
    if (row % config.head_dim < config.value_dim()) continue;
    const Affine& uvqk = layer.uvqk;
    std::memset(const_cast<std::byte*>(uvqk.weight.row(row)), 0, uvqk.weight.row_bytes());
    StoreElement(config.dtype, 0, const_cast<std::byte*>(uvqk.bias.data), row);
  }
}

}  // namespace

ModelConfig DefaultModelConfig() {
  return {.dtype = DType::kBf16,
          .hidden_size = 1024,
          .num_layers = 8,
          .num_heads = 4,
          .head_dim = 256,
          .layernorm_epsilon = 1e-5F,
          .residual = true,
          .scaling_seqlen = 1024,
          .max_seq_len = 8192,
          .head_sizes = {128, 10, 1},
          .head_activation = Activation::kRelu,
          .item_table = "item",
          .action_table = "action"};
}

std::vector<IdTable> RandomIdTables(const ModelConfig& config) {
  std::vector<IdTable> tables;
  if (config.kind == ModelKind::kStack) return tables;
  tables.reserve(config.context_tables.size() + 2);
  for (const std::string& name : config.context_tables) tables.emplace_back(name, kContextRows);
  tables.emplace_back(config.item_table, kItemRows);
  if (config.action_table) tables.emplace_back(*config.action_table, kActionRows);
  return tables;
}

Result<Weights> RandomWeights(const ModelConfig& config, uint64_t seed) {
  const int64_t hidden = config.hidden_size;
  const int64_t width = config.attention_width();
  NoiseMaker maker(config.dtype, seed);
  Weights weights{
      .config = config, .id_tables = RandomIdTables(config), .storage = maker.storage()};

  // With positions, an embedding is multiplied by the square root of its size.
  const float deviation = config.position_buckets > 0 ? 1 / std::sqrt(hidden * 1.0F) : 1;
  for (const IdTable& table : weights.id_tables) {
    weights.embeddings.push_back(maker.Matrix(table.rows(), hidden, deviation));
  }
  if (config.position_buckets > 0) {
    weights.positions = maker.Matrix(config.position_buckets, hidden, 0.5F);
  }

  const auto uvqk_mean = [width](int64_t index) { return index / width == 1 ? kValueBias : 0; };
  for (int layer = 0; layer < config.num_layers; ++layer) {
    weights.layers.push_back(
        {.input_norm = maker.Norm(hidden),
         .uvqk = {maker.Linear(4 * width, hidden), maker.Noise(1, 4 * width, 0.05F, uvqk_mean)},
         .output_norm = maker.Norm(width),
         .proj = maker.Linear(hidden, config.projected_width())});
    if (config.format > 1) AddFormat2(config, maker, weights.layers.back());
  }

  if (!config.age_buckets.empty())
    weights.ages = maker.Matrix(std::ssize(config.age_buckets) + 1, hidden, 0.5F);
  if (config.kind == ModelKind::kRetrieval)
    weights.catalogue = {maker.Linear(kItemRows, hidden), maker.Bias(kItemRows)};

  int64_t inputs = hidden;
  for (const int outputs : config.head_sizes) {
    // The head's first layer reads a vector of length 1, not one of unit variance.
    const Tensor weight =
        weights.head.empty() ? maker.Matrix(outputs, inputs, 1) : maker.Linear(outputs, inputs);
    weights.head.push_back({weight, maker.Bias(outputs)});
    inputs = outputs;
  }
  RECKV_RETURN_IF_ERROR(maker.status());
  return weights;
}

}  // namespace reckv
