// Rows of tables in the weights file, read ahead of the pass.
#include "hstu/input/gather_rows.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <cstring>

#include "hstu/backend/cpu/backend.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "hstu/run/runner.h"
#include "hstu/weights/files/model_files.h"
#include "tests/support/hstu_models.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

// Its tables are user, region, item and action. The first lists its ids.
class GatherRowsTest : public testing::Test {
 protected:
  GatherRowsTest() {
    std::filesystem::copy(source_, folder_.path());
    Load();
  }

  void Load() {
    backend_ = nullptr;
    weights_ = Must(LoadWeights(folder_.path(), /*max_copied_table_bytes=*/0));
    backend_ =
        Must(cpu::CpuBackend::Create(weights_, 2, *cpu::SupportedKernels(CpuMath::kFp32).front()));
  }
  PreparedRequest Prepare() const { return TrustIds(weights_.config, request_); }
  Status Gather(std::vector<TokenRange> history, PreparedRequest& request) const {
    return GatherRows(weights_, *backend_, history, request);
  }
  Result<ModelStats> Run(PreparedRequest& request) const {
    Runner runner(weights_, {backend_.get()});
    const HistoryGroup group = {{&request}};
    ModelStats counted;
    RECKV_RETURN_IF_ERROR(runner.Run(ScratchPages({&runner, {&group, 1}}), counted));
    return counted;
  }

  int64_t Item(int64_t row) const { return copied_.item_ids().IdOfRow(row); }
  RowInput HistoryRow(const PreparedRequest& request, int32_t position) const {
    std::vector<RowInput> rows;
    AppendHistoryRows(weights_, request, {position, position + 1}, rows);
    return rows.at(0);
  }
  RowInput CandidateRow(const PreparedRequest& request, size_t index) const {
    std::vector<RowInput> rows;
    AppendCandidateRows(weights_, request, index, 1, rows);
    return rows.at(0);
  }

  // Whether `row` was gathered, and holds the table's bytes for `token`.
  bool Holds(const RowInput& row, IdToken token) const {
    const Tensor& table = copied_.embeddings[token.table];
    const std::byte* const expected = table.row(copied_.id_tables[token.table].RowOfId(token.id));
    return row.vector != nullptr && std::memcmp(row.vector, expected, table.row_bytes()) == 0;
  }

  const std::filesystem::path source_ = RECKV_TEST_DATA_DIR "/models/context";
  const Weights copied_ = Must(LoadWeights(source_, kGiB));
  const TempFolder folder_;
  Weights weights_;
  std::unique_ptr<Backend> backend_;
  // The items are at the positions 2, 4, 6 and 8.
  Request request_ = {.context = {copied_.id_tables[0].IdOfRow(1), copied_.id_tables[1].IdOfRow(1)},
                      .items = {Item(9), Item(3), Item(4), Item(9)},
                      .actions = {0, 1, 1, 0},
                      .candidates = {Item(5), Item(20), Item(4)}};
};

TEST_F(GatherRowsTest, OnlyTablesInTheFileNeedIt) {
  EXPECT_TRUE(ReadsRowsFromFile(weights_, *backend_));
  EXPECT_FALSE(ReadsRowsFromFile(copied_, *backend_));
}

TEST_F(GatherRowsTest, LogitsAndUnknownIdsDoNotDependOnWhatWasGathered) {
  request_.context[0] = -12345;
  PreparedRequest plain = Prepare();
  ASSERT_EQ(Must(Run(plain)).unknown_ids, 1);
  for (const std::vector<TokenRange>& history :
       {std::vector<TokenRange>{}, {{0, 10}}, {{1, 3}, {6, 7}}}) {
    PreparedRequest request = Prepare();
    ASSERT_OK(Gather(history, request));
    EXPECT_EQ(Must(Run(request)).unknown_ids, 1);
    EXPECT_TRUE(LogitsIdentical(request.outputs, plain.outputs));
  }
}

TEST_F(GatherRowsTest, EachRowIsReadOnceHoweverOftenItIsAskedFor) {
  PreparedRequest request = Prepare();
  ASSERT_OK(Gather({{6, 10}}, request));
  const RowInput last = HistoryRow(request, 8);
  EXPECT_TRUE(Holds(last, {2, Item(9)}));
  EXPECT_EQ(HistoryRow(request, 6).vector, CandidateRow(request, 2).vector);
  EXPECT_EQ(HistoryRow(request, 4).table_row, 3);

  ASSERT_OK(Gather({{0, 10}}, request));
  EXPECT_EQ(HistoryRow(request, 2).vector, last.vector);
  EXPECT_TRUE(Holds(HistoryRow(request, 0), {0, request_.context[0]}));
  EXPECT_TRUE(Holds(HistoryRow(request, 4), {2, Item(3)}));
  ASSERT_OK(Gather({{0, 10}}, request));
  EXPECT_EQ(request.gathered.buffers.size(), 2);
}

TEST_F(GatherRowsTest, RowsThatThePageCacheLacksComeFromTheDisk) {
  request_.candidates.clear();
  for (int64_t row = 0; row < copied_.item_ids().rows(); row += 3)
    request_.candidates.push_back(Item(row));
  ASSERT_EQ(fdatasync(weights_.file->fd()), 0);
  ASSERT_EQ(posix_fadvise(weights_.file->fd(), 0, 0, POSIX_FADV_DONTNEED), 0);
  PreparedRequest request = Prepare();
  ASSERT_OK(Gather({}, request));
  for (size_t i = 0; i < request.candidates; ++i)
    ASSERT_TRUE(Holds(CandidateRow(request, i), {2, request_.candidates[i]})) << i;
}

TEST_F(GatherRowsTest, AHugeRequestLeavesItsLastRowsToItsPasses) {
  request_.candidates.assign(kMaxGatheredBytes / weights_.embeddings[2].row_bytes(), Item(5));
  request_.candidates.push_back(Item(20));
  PreparedRequest request = Prepare();
  for (int call = 0; call < 2; ++call) ASSERT_OK(Gather({{0, 10}}, request));
  EXPECT_TRUE(Holds(CandidateRow(request, 0), {2, Item(5)}));
  EXPECT_EQ(CandidateRow(request, request.candidates - 1).table_row, 20);
}

TEST_F(GatherRowsTest, AnOverwrittenFileFailsBothTheGatheringAndThePass) {
  PreparedRequest early = Prepare();
  ASSERT_OK(Gather({{0, 10}}, early));
  folder_.Write("model.safetensors", std::string(weights_.file->size_bytes(), '\0'));
  PreparedRequest late = Prepare();
  EXPECT_TRUE(Fails(Gather({{0, 10}}, late), StatusCode::kUnavailable, "model.safetensors: was"));
  EXPECT_EQ(CandidateRow(late, 0).vector, nullptr);
  EXPECT_TRUE(Fails(Run(early), StatusCode::kUnavailable, "model.safetensors: was"));
}

TEST_F(GatherRowsTest, ARowThatIsNotFiniteFailsOnlyTheRequestsThatNeedIt) {
  std::string bytes = ReadWholeFile(source_ / "model.safetensors");
  const Tensor items = weights_.embeddings[2];
  StoreElement(items.dtype, NAN, reinterpret_cast<std::byte*>(&bytes[items.file_offset]),
               6 * items.columns + 2);
  folder_.Write("model.safetensors", bytes);
  Load();
  request_.candidates = {Item(5), Item(7)};
  PreparedRequest beside = Prepare();
  EXPECT_OK(Gather({{0, 10}}, beside));
  request_.candidates.push_back(Item(6));
  PreparedRequest request = Prepare();
  EXPECT_TRUE(Fails(Gather({}, request), StatusCode::kUnavailable, "NaN at row 6, column 2"));
}

}  // namespace
}  // namespace reckv
