#include "hstu/weights/files/model_files.h"

#include <gtest/gtest.h>

#include <cstring>
#include <limits>
#include <random>

#include "absl/strings/str_replace.h"
#include "hstu/weights/random_weights.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

struct Edit {
  const char* from;
  const char* to;
  const char* message = "";
};

std::string Apply(const std::string& text, const Edit& edit) {
  const size_t at = text.find(edit.from);
  if (at == std::string::npos) throw std::runtime_error(std::string("no ") + edit.from);
  return std::string(text).replace(at, std::strlen(edit.from), edit.to);
}

std::string LengthPrefix(uint64_t length) {
  return {reinterpret_cast<const char*>(&length), sizeof(length)};
}

// The files of the "context" fixture, to be changed and loaded again.
class ModelFilesTest : public testing::Test {
 protected:
  ModelFilesTest() {
    const std::string file = ReadWholeFile(source_ / "model.safetensors");
    uint64_t header_bytes = 0;
    std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
    header_ = file.substr(8, header_bytes);
    data_ = file.substr(8 + header_bytes);
  }

  std::string Tensors(const std::string& header) const {
    return LengthPrefix(header.size()) + header + data_;
  }
  Result<Weights> Load(const std::string& config, const std::string& tensors) const {
    std::filesystem::remove(folder_.path() / "model.safetensors");  // It may still be open.
    folder_.Write("config.json", config);
    folder_.Write("model.safetensors", tensors);
    return LoadWeights(folder_.path());
  }
  Result<Weights> LoadConfig(const std::string& config) const {
    return Load(config, Tensors(header_));
  }

  const std::filesystem::path source_ = RECKV_TEST_DATA_DIR "/models/context";
  const std::string config_ = ReadWholeFile(source_ / "config.json");
  std::string header_;
  std::string data_;
  TempFolder folder_;
};

TEST_F(ModelFilesTest, ReadsShapesAndLeavesLargeTablesInTheFile) {
  Weights weights = Must(LoadWeights(source_, /*max_copied_table_bytes=*/50'000));
  EXPECT_EQ(weights.config.dtype, DType::kFp32);
  EXPECT_EQ(weights.config.head_activation, Activation::kGelu);
  EXPECT_THAT(weights.config.tables(), testing::ElementsAre("user", "region", "item", "action"));
  EXPECT_EQ(weights.embeddings[2].rows, 300);
  EXPECT_EQ(weights.layers[1].proj.columns, 64);
  EXPECT_TRUE(weights.embeddings[2].only_in_file());
  EXPECT_FALSE(weights.embeddings[3].only_in_file());

  const std::weak_ptr<const void> linears = weights.linear_storage;
  weights.ReleaseLinears();
  EXPECT_TRUE(linears.expired());
}

TEST_F(ModelFilesTest, ReadsConfigsAsEditorsSaveThem) {
  std::string utf16 = "\xFF\xFE";
  for (const char c : config_) utf16 += {c, '\0'};
  for (const std::string& config :
       {"\xEF\xBB\xBF" + config_, absl::StrReplaceAll(config_, {{"\n", "\r\n"}}), utf16,
        "// exported today\n" + config_, Apply(config_, {": 48", ": 48.0"}),
        Apply(config_, {"{", R"({"is_causal": true,)"})}) {
    EXPECT_EQ(Must(LoadConfig(config)).config.hidden_size, 48);
  }
}

TEST_F(ModelFilesTest, NamesShardedTensors) {
  folder_.Write("config.json", config_);
  folder_.Write("model-00001-of-00002.safetensors", "");
  EXPECT_TRUE(Fails(LoadWeights(folder_.path()), kInvalid, "sharded safetensors"));
}

TEST_F(ModelFilesTest, RefusesBadConfigs) {
  for (const Edit& edit : std::initializer_list<Edit>{
           {"hstu-1", "hstu-3", "format is \"reckv-hstu-3\""},
           {"hstu-1", "hstu-2", "kind is missing"},
           {"\"num_heads\"", "\"num_head\"", "did you mean num_heads?"},
           {"\"residual\": true,", "", "residual is missing"},
           {"true", "1", "residual is 1"},
           {"\"fp32\"", "\"int8\"", "dtype is \"int8\""},
           {": 48", ": 0", "hidden_size is 0"},
           {": 48", ": 48.5", "hidden_size is 48.5"},
           {": 48", ": 18446744073709551664", "hidden_size is 18446744073709551664"},
           {": 48", ": 1e999", "not valid JSON"},
           {"\"head_dim\": 32", "\"head_dim\": 65536", "head_dim is 65536"},
           {"\"scaling_seqlen\": 4096", "\"scaling_seqlen\": -1", "scaling_seqlen is -1"},
           {"24,", "\"24\",", "an entry of head_sizes"},
           {"{", R"({"residual": false,)", "\"residual\" twice"},
           {"{", R"({"is_causal": false,)", "non-causal"},
           {"{", R"({"disable_contextual_mask": false,)", "context that attends"},
           {"{", R"({"use_time_encoding": true,)", "time encoding"},
           {"{", R"({"action_values": [1, 1],)", "different numbers"},
           {"{", R"({"action_values": [1, 2],)", "has 8 rows"},
           {"}", "", "cut short"},
           {"true,", "true", "not valid JSON at line"},
           // These contradict the tensors.
           {": 48", ": 32", "is [3, 48], but the model needs [rows, 32]"},
           {"\"num_layers\": 2", "\"num_layers\": 3", "layers.2.uvqk.weight [256, 48] is missing"},
           {"\"num_layers\": 2", "\"num_layers\": 1", "tensor layers.1."},
           {": 200", ": 0", "positions.weight has no place"},
           {"\"action\"", "null", "embeddings.action.weight has no place"},
       }) {
    EXPECT_TRUE(Fails(LoadConfig(Apply(config_, edit)), kInvalid, edit.message)) << edit.to;
  }
  EXPECT_TRUE(Fails(LoadConfig("[]"), kInvalid, "config.json: holds []"));
  EXPECT_TRUE(Fails(LoadConfig(std::string(1 << 20, '[')), kInvalid, "nests deeper"));
  EXPECT_TRUE(Fails(LoadConfig(config_ + std::string(5 << 20, ' ')), kInvalid, "config.json"));
  EXPECT_TRUE(Fails(LoadWeights(folder_.path() / "absent"), kInvalid, "absent"));
}

TEST_F(ModelFilesTest, RefusesBadTensors) {
  for (const Edit& edit : std::initializer_list<Edit>{
           {"[8,48]", "[8,47]", "does not fit F32 [8, 47]"},
           {"[8,48]", "[4611686018427387912,48]", "does not fit"},  // The product wraps to 8 x 48.
           {"[8,48]", "[-8,-48]", "shape is [-8,-48]"},
           {"[8,48]", "[384]", "is [384], but"},
           {"[0,24]", "[24,0]", "data_offsets is [24, 0]"},
           {"[0,24]", "[8,32]", "overlap"},
           {"[0,24]", "[0,9999999]", "cut short"},
           {"\"I64\"", "\"F64\"", "convert it to I64"},
           {"\"F32\"", "\"I32\"", "convert it to BF16, F16 or F32"},
           {"\"dtype\"", "\"type\"", "has no dtype"},
           {"layers.0.input_norm.bias", "other", "layers.0.input_norm.bias [48] is missing"},
           {"head.1.bias", "timestamps.weight", "time encoding"},
           {"head.1.bias", "head.0.bias", "twice"},
           {"{", "[", "header: not valid JSON"},
       }) {
    EXPECT_TRUE(Fails(Load(config_, Tensors(Apply(header_, edit))), kInvalid, edit.message))
        << edit.to;
  }
  EXPECT_TRUE(Fails(Load(config_, ""), kInvalid, "model.safetensors: is empty"));
  EXPECT_TRUE(Fails(Load(config_, "abc"), kInvalid, "cut short"));
  EXPECT_TRUE(Fails(Load(config_, LengthPrefix(~0ULL) + "{}"), kInvalid, "over the limit"));
  EXPECT_TRUE(Fails(Load(config_, LengthPrefix(3) + "{}"), kInvalid, "cut short"));
  EXPECT_TRUE(Fails(Load(config_, "version https://git-lfs"), kInvalid, "git lfs pull"));
  data_.replace(8, 8, data_.substr(0, 8));
  EXPECT_TRUE(Fails(LoadConfig(config_), kInvalid, "twice, in rows 0 and 1"));
}

TEST_F(ModelFilesTest, DamagedHeadersLoadOrGiveOneLine) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::string file = Tensors(header_);
    file[random() % (8 + header_.size())] = static_cast<char>(random());
    const Result<Weights> weights = Load(config_, file);
    refused += !weights.ok();
    EXPECT_EQ(weights.status().message().find('\n'), std::string::npos);
  }
  EXPECT_GT(refused, 150);
}

TEST(IdTableTest, FindsFullWidthIdsInAnyOrder) {
  std::mt19937_64 random(2);
  std::vector<int64_t> ids = {std::numeric_limits<int64_t>::min(), -1, 0, int64_t{1} << 32};
  while (ids.size() < 1000) ids.push_back(static_cast<int64_t>(random()));
  const IdTable table = Must(IdTable::Listed("item", std::as_bytes(std::span(ids))));
  for (int64_t row = 0; row < table.rows(); ++row) ASSERT_EQ(table.RowOfId(ids[row]), row);
  EXPECT_TRUE(table.Accepts(7));
  EXPECT_EQ(table.RowOfId(7), IdTable::kUnlisted);

  const IdTable plain("item", 3);
  for (const int64_t id : {INT64_MIN, INT64_MIN + 2, -1L, 0L, 2L, 3L, INT64_MAX}) {
    const int64_t some[] = {1, id, 0};
    EXPECT_EQ(plain.AcceptsAll(some), plain.Accepts(id)) << id;
    EXPECT_TRUE(table.AcceptsAll(some));
  }
  EXPECT_EQ(plain.RowOfId(2), 2);
  EXPECT_FALSE(plain.Accepts(3));
  EXPECT_FALSE(plain.Accepts(-1));
}

TEST(RandomWeightsTest, DependOnlyOnTheSeed) {
  ModelConfig config = DefaultModelConfig();
  config.hidden_size = 8;
  config.head_dim = 4;
  const auto sample = [&](uint64_t seed) {
    return Must(RandomWeights(config, seed)).layers.back().proj.at(7, 15);
  };
  EXPECT_EQ(sample(1), sample(1));
  EXPECT_NE(sample(1), sample(2));
}

}  // namespace
}  // namespace reckv
