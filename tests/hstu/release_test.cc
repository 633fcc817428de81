// Which blocks a model keeps of another's.
#include "hstu/input/former_keys.h"
#include "hstu/input/token_table.h"
#include "hstu/weights/row_digests.h"
#include "reckv/log.h"
#include "tests/hstu/model_test.h"
#include "tests/support/release_property.h"

namespace reckv {
namespace {

class AnyReleaseTest : public testing::TestWithParam<uint64_t> {
 protected:
  AnyReleaseTest() {
    SetLogSink([](LogLevel /*level*/, std::string_view /*line*/) {});
  }
  ~AnyReleaseTest() override { SetLogSink(nullptr); }
};

// With --gtest_random_seed=N, other releases.
TEST_P(AnyReleaseTest, KeepsExactlyTheBlocksThatItLeavesAlone) {
  constexpr uint64_t kSeeds = 60;
  const uint64_t first = (GetParam() + uint64_t{4} * GTEST_FLAG_GET(random_seed)) * kSeeds;
  for (uint64_t seed = first; seed < first + kSeeds && !HasFailure(); ++seed)
    ReleaseProperty::Check(seed, "cpu");
}
INSTANTIATE_TEST_SUITE_P(Seeds, AnyReleaseTest, testing::Range<uint64_t>(0, 4));

// A ranker whose item table lists its ids, or not, and stays in the file.
class ReleaseTest : public testing::TestWithParam<bool> {
 protected:
  ReleaseTest() {
    model_.ids.clear();
    if (GetParam()) model_.ids["item"] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    const ModelConfig config = RandomRelease::ConfigOf(model_);
    request_.context.resize(config.context_tables.size());
    if (config.action_table) request_.actions.resize(request_.items.size());
  }

  // Gives the tokens that `model_` finds in the one cache, whose own options have no version.
  uint64_t Reused(const std::string& version) {
    const TempFolder folder;
    model_.Save(folder);
    Options options = CpuOptions(1);
    options.page_size = 1;
    Options named = options;
    named.model_version = version;
    const Model model = Must(MakeModel(Must(LoadWeights(folder.path(), 0)), named));
    if (!cache_) cache_.emplace(Must(KvCache::Open(options, model.kv_layout())));
    const Answer answer = Must(model.forward_with_kvcache({&request_, 1}, *cache_))[0];
    const Answer plain = Must(model.forward_nokvcache({&request_, 1}))[0];
    EXPECT_TRUE(LogitsIdentical(answer.logits, plain.logits));
    EXPECT_EQ(answer.ranked, plain.ranked);
    return answer.tokens.gpu;
  }

  uint64_t TokensBefore(int64_t event) const {
    return RandomRelease::ConfigOf(model_).Tokens(event);
  }
  Checkpoint::Matrix& items() { return model_.tensors.at("embeddings.item.weight"); }
  void AddItem(int64_t id) {
    std::ranges::copy(model_.Embedding("item", 3), std::back_inserter(items().values));
    ++items().shape[0];
    if (GetParam()) model_.ids["item"].push_back(id);
  }

  Checkpoint model_ = RandomRelease(0).before;
  Request request_ = {.items = {1, 2, 3, 4}, .candidates = {3, 7}};
  std::optional<KvCache> cache_;
};

INSTANTIATE_TEST_SUITE_P(Ids, ReleaseTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "Listed" : "RowNumbers"; });

TEST_P(ReleaseTest, ANewHeadAndNewItemsKeepEveryHit) {
  EXPECT_EQ(Reused(""), 0);
  AddItem(12);
  for (float& value : model_.tensors.at("head.0.weight").values) value = 0.25F - value;
  request_.candidates.push_back(12);
  EXPECT_EQ(Reused(""), TokensBefore(4));
}

TEST_P(ReleaseTest, AVersionStandsForTheRowsOfEachIdAndNotForTheTablesSize) {
  EXPECT_EQ(Reused("v1"), 0);
  AddItem(12);
  model_.tensors.at("head.0.bias").values[0] += 1;
  EXPECT_EQ(Reused("v1"), TokensBefore(4));
  EXPECT_EQ(Reused("v2"), 0);
  EXPECT_EQ(Reused(""), 0);

  model_.config["item_table"] = R"("other")";
  model_.tensors["embeddings.other.weight"] = std::move(items());
  model_.tensors.erase("embeddings.item.weight");
  if (GetParam()) model_.ids = {{"other", model_.ids["item"]}};
  EXPECT_EQ(Reused("v1"), TokensBefore(0));
  EXPECT_EQ(Reused(""), TokensBefore(4));
}

TEST_P(ReleaseTest, AnIdThatGetsARowMissesEvenUnderAVersion) {
  if (!GetParam()) model_.ids["item"] = {11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  request_.items[2] = 99;
  EXPECT_EQ(Reused("v1"), 0);
  request_.items[2] = 98;
  EXPECT_EQ(Reused("v1"), TokensBefore(4));
  std::ranges::replace(model_.ids["item"], 11, 98);
  EXPECT_EQ(Reused("v1"), TokensBefore(2));
}

TEST_P(ReleaseTest, IdsWithEqualRowsShareBlocksButNotPenalties) {
  AddItem(12);
  request_.ranking.presence_penalty = 100;
  EXPECT_EQ(Reused(""), 0);
  const Request original = request_;
  request_.items[2] = 12;
  EXPECT_EQ(Reused(""), TokensBefore(4));

  const TempFolder folder;
  model_.Save(folder);
  const Model model = Must(Model::Load(folder.path(), CpuOptions(1)));
  const auto answers = Must(model.forward_with_kvcache(std::array{original, request_}, *cache_));
  EXPECT_EQ(answers[0].logits, answers[1].logits);
  EXPECT_LT(answers[0].ranked[1].score, -50);
  EXPECT_GT(answers[1].ranked[1].score, -50);
}

TEST(FormerKeysTest, AFolderOfFormat2HasTheNameThatItsReleaseGaveIt) {
  const std::filesystem::path folder = RECKV_TEST_DATA_DIR "/models/format-2";
  const Weights weights = Must(LoadWeights(folder));
  EXPECT_EQ(FormerKeys(weights).NameOf({}).model_version + "\n",
            ReadWholeFile(folder / "model_version"));
}

TEST(RowDigestsTest, ADigestFollowsFromEveryBitOfTheValuesAndNotFromTheirType) {
  const auto digest = [](DType dtype, float last) {
    std::array<std::byte, 40 * sizeof(float)> row = {};
    StoreElement(dtype, last, row.data(), 39);
    uint64_t result = 0;
    DigestRows({row.data(), dtype, 1, 40}, {&result, 1});
    return result;
  };
  EXPECT_EQ(digest(DType::kFp16, 0), kZeroRowDigest);
  EXPECT_EQ(digest(DType::kFp32, 1.5F), digest(DType::kBf16, 1.5F));
  EXPECT_EQ(digest(DType::kFp16, 1.5F), digest(DType::kBf16, 1.5F));
  EXPECT_EQ(digest(DType::kFp32, 1 + 0x1p-10F), digest(DType::kFp16, 1 + 0x1p-10F));
  std::set<uint64_t> digests;
  for (int bit = 0; bit < 24; ++bit)
    digests.insert(digest(DType::kFp32, 1 + std::ldexp(1.0F, -bit)));
  EXPECT_EQ(digests.size(), 24);
  // These two have the same bits.
  EXPECT_NE(digest(DType::kFp16, Fp16ToFloat(0x3C01)), digest(DType::kBf16, Bf16ToFloat(0x3C01)));
}

TEST(RowDigestsTest, RowsThatCrossThePiecesOfAFileHaveTheirOwnDigests) {
  constexpr int64_t kColumns = 3000;
  const int64_t rows = WeightsFile::kPieceBytes / (kColumns * 2) + 2;
  std::string bytes(rows * kColumns * 2, '\1');
  for (size_t i = 0; i < bytes.size(); i += 1000) bytes[i] = static_cast<char>(i % 61);
  const TempFolder folder;
  const Weights weights = {.file = Must(WeightsFile::Open(folder.Write("table", bytes)))};
  Tensor table = {.dtype = DType::kBf16, .rows = rows, .columns = kColumns};
  weights.file->LeaveInFile({"table", table.dtype, kColumns, table.file_range()});
  std::vector<uint64_t> scanned(rows);
  ASSERT_OK(DigestTable(weights, table, scanned));
  table.data = reinterpret_cast<const std::byte*>(bytes.data());
  std::vector<uint64_t> copied(rows);
  DigestRows(table, copied);
  EXPECT_EQ(scanned, copied);
}

TEST(TokenTableTest, EveryListedIdHasItsRowsDigestAndAnyOtherThatOfZeros) {
  for (const int64_t rows : {1, 4, 5, 3000}) {
    std::vector<int64_t> ids(2 * rows);  // Only the first half is listed.
    std::vector<float> values(rows);
    for (int64_t i = 0; i < 2 * rows; ++i) ids[i] = (i - rows / 2) * (int64_t{1} << 40);
    for (int64_t i = 0; i < rows; ++i) values[i] = static_cast<float>((i + 1) % 7);
    const Weights weights = {
        .embeddings = {{std::as_bytes(std::span(values)).data(), DType::kFp32, rows, 1}},
        .id_tables = {Must(IdTable::Listed("item", std::as_bytes(std::span(ids).first(rows))))}};
    std::vector<uint64_t> expected(ids.size(), kZeroRowDigest);
    DigestRows(weights.embeddings[0], expected);
    std::vector<uint64_t> tokens(ids.size(), 1);
    Must(TokenTable::Make(weights, 0, "")).Name(ids, tokens.data());
    EXPECT_EQ(tokens, expected);
  }
}

}  // namespace
}  // namespace reckv
