// What a model does when its weights file changes under it.
#include "hstu/weights/files/weights_file.h"

#include <gtest/gtest.h>
#include <sys/syscall.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "hstu/backend/cpu/backend.h"
#include "hstu/model.h"
#include "hstu/weights/files/model_files.h"
#include "tests/support/bare_forward.h"
#include "tests/support/deny_call.h"
#include "tests/support/hstu_models.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;

// The parameter says whether the tables stay in the file, as large ones do.
class ChangedWeightsTest : public testing::TestWithParam<bool> {
 protected:
  ChangedWeightsTest() {
    fs::copy(source_, folder_.path());
    const Weights weights = Must(LoadWeights(source_));
    std::mt19937_64 random;
    batch_ = {RandomRequest(weights, 16, 3, random)};
    // The other weights differ in the item table alone.
    const Tensor& items = weights.embeddings[2];
    const auto table = other_.begin() + static_cast<ptrdiff_t>(items.file_offset);
    std::rotate(table, table + static_cast<ptrdiff_t>(items.row_bytes()),
                table + static_cast<ptrdiff_t>(items.size_bytes()));
    logits_ = Must(Must(Model::Load(source_, options_)).forward_nokvcache(batch_))[0].logits;
  }

  Weights ReadFolder() const { return Must(LoadWeights(folder_.path(), GetParam() ? 0 : kGiB)); }
  Model Load() const { return Must(MakeModel(ReadFolder(), options_)); }
  KvCache OpenCache(const Model& model) const {
    return Must(KvCache::Open(options_, model.kv_layout()));
  }
  // Gives all that the keys of the batch's blocks are made of.
  std::pair<std::string, std::vector<uint64_t>> NamesOf(const Model& model) const {
    const KvCache cache = OpenCache(model);
    return {model.kv_layout().model_version,
            Must(ModelCore::Of(model)->Prepare(batch_[0], &cache)).cache_tokens};
  }

  // Runs `body` on a thread whose `calls` on the model's file fail as NFS makes them fail once
  // another machine has replaced it. The model must have one thread.
  static void WithStaleFile(const Model& model, std::initializer_list<int> calls,
                            const std::function<void()>& body) {
    std::jthread([&] {
      for (const int call : calls) DenyCall(call, ESTALE, {{0, WeightsOf(model).file->fd()}});
      body();
    }).join();
  }

  // As cp does: it truncates first.
  void Overwrite(const std::string& bytes) const { folder_.Write("model.safetensors", bytes); }
  // As rsync --inplace --times does.
  void OverwriteKeepingTime(const std::string& bytes) const {
    const fs::file_time_type modified = fs::last_write_time(path_);
    std::fstream(path_, std::ios::in | std::ios::out | std::ios::binary) << bytes;
    fs::last_write_time(path_, modified);
  }

  template <typename Outcome>
  testing::AssertionResult Refused(const Outcome& outcome) const {
    return Fails(outcome, StatusCode::kUnavailable, path_.native() + ": ");
  }
  testing::AssertionResult Right(const Result<std::vector<Answer>>& answers) const {
    return answers.ok() ? LogitsIdentical((*answers)[0].logits, logits_) : IsOk(answers);
  }

  const fs::path source_ = RECKV_TEST_DATA_DIR "/models/context";
  const TempFolder folder_;
  const fs::path path_ = folder_.path() / "model.safetensors";
  const std::string original_ = ReadWholeFile(source_ / "model.safetensors");
  std::string other_ = original_;
  Options options_ = {.device = "cpu",
                      .threads = 2,
                      .gpu_cache_gb = 0.001,
                      .cpu_cache_gb = 0.001,
                      .page_size = 8,
                      .prefix_cache_min_tokens = 0,
                      .restore = Restore::kLoad};
  std::vector<Request> batch_;
  std::vector<float> logits_;
};

INSTANTIATE_TEST_SUITE_P(Tables, ChangedWeightsTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "InFile" : "Copied"; });

TEST_P(ChangedWeightsTest, AVersionStandsOnlyForTablesThatAreNotRead) {
  options_.model_version = "left in the environment";
  const auto first = NamesOf(Load());
  Overwrite(other_);
  EXPECT_EQ(NamesOf(Load()) == first, GetParam());

  std::string retrained = original_;
  retrained[Must(LoadWeights(source_)).layers[0].uvqk.weight.file_offset] ^= 1;
  Overwrite(retrained);
  EXPECT_NE(NamesOf(Load()), first);

  Overwrite(original_);
  EXPECT_EQ(NamesOf(Load()), first);
  options_.model_version = "next";
  EXPECT_EQ(NamesOf(Load()) != first, GetParam());
}

TEST_P(ChangedWeightsTest, TheHealthCheckFailsOnceTheFileIsOverwritten) {
  const Model model = Load();
  EXPECT_OK(model.CheckHealth());
  Overwrite(other_);
  EXPECT_TRUE(Refused(model.CheckHealth()));
}

TEST_P(ChangedWeightsTest, AFailedModelDoesNotBlameTheRequest) {
  const Model model = Load();
  Overwrite(other_);
  batch_[0].items[0] = 1'000'000;  // The new weights may have such an item.
  EXPECT_TRUE(Refused(model.forward_nokvcache(batch_)));
}

TEST_P(ChangedWeightsTest, AnUntouchedFileHasTheNamesOfEarlierReleases) {
  const Model model = Load();
  const KvCache cache = OpenCache(model);
  const PreparedRequest request = Must(ModelCore::Of(model)->Prepare(batch_[0], &cache));
  EXPECT_EQ(HistoryOf(WeightsOf(model).config, request).former().model_version,
            "hstu-aa23f3e02c8d1af43e5132da554957f6");
  // Stored blocks are keyed by the rows' digests, so those must not change from release to release.
  EXPECT_EQ(NamesOf(model).second[2], 8'408'620'823'137'695'143U);
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
}

TEST_P(ChangedWeightsTest, EveryCallFailsForGoodAndNothingIsCached) {
  for (const std::string& bytes : {other_, original_.substr(0, 5000), std::string()}) {
    const Model model = Load();
    KvCache cache = OpenCache(model);
    Overwrite(bytes);
    EXPECT_TRUE(Refused(model.forward_with_kvcache(batch_, cache)));
    EXPECT_TRUE(Refused(model.forward_nokvcache(batch_)));
    EXPECT_TRUE(Refused(model.Prefetch(batch_[0], cache)));
    EXPECT_EQ(cache.Stats().blocks.gpu, 0);

    Overwrite(original_);
    EXPECT_TRUE(Refused(model.forward_nokvcache(batch_)));
    EXPECT_TRUE(Right(Load().forward_with_kvcache(batch_, cache)));
  }
}

TEST_P(ChangedWeightsTest, ARestoredMtimeHidesNothingWithOrWithoutAModelVersion) {
  for (const char* version : {"", "v1"}) {
    Overwrite(original_);
    options_.model_version = version;
    const Model model = Load();
    KvCache cache = OpenCache(model);
    OverwriteKeepingTime(other_);
    EXPECT_TRUE(Refused(model.forward_with_kvcache(batch_, cache))) << version;
  }
}

TEST_P(ChangedWeightsTest, AChangeBeforeTheHashDoesNotLendTheNewWeightsTheirName) {
  const Model model = Load();
  OverwriteKeepingTime(other_);
  EXPECT_NE(NamesOf(model), NamesOf(Load()));
  KvCache cache = OpenCache(model);
  EXPECT_TRUE(Refused(model.forward_with_kvcache(batch_, cache)));
}

TEST_P(ChangedWeightsTest, AChangeWhileLoadingFailsTheLoad) {
  Weights weights = ReadFolder();
  const auto file = Must(WeightsFile::Open(path_));
  Overwrite("");
  std::byte first{};
  EXPECT_TRUE(Refused(file->Copy(0, {&first, 1})));
  EXPECT_TRUE(Refused(MakeModel(std::move(weights), options_)));
}

TEST_P(ChangedWeightsTest, ChangedIdsAreNoticed) {
  const Model model = Load();
  const std::span<const std::byte> ids = WeightsOf(model).id_tables[0].listed_ids();
  std::string bytes = original_;
  bytes.at(bytes.find(reinterpret_cast<const char*>(ids.data()), 0, ids.size())) ^= 1;
  OverwriteKeepingTime(bytes);
  EXPECT_TRUE(Refused(model.forward_nokvcache(batch_)));
}

TEST_P(ChangedWeightsTest, APassThatHasBegunNoticesTruncation) {
  const Weights weights = ReadFolder();
  const auto backend =
      Must(cpu::CpuBackend::Create(weights, 2, *cpu::SupportedKernels(CpuMath::kFp32).front()));
  Overwrite("");
  Answer answer;
  EXPECT_TRUE(Refused(ForwardUncached(weights, *backend, batch_, {&answer, 1})));
}

TEST_P(ChangedWeightsTest, BytesReadBetweenAChangeAndItsRollbackAreReadAgain) {
  const Model model = Load();
  model.kv_layout();
  std::string seen(original_.size(), '\0');
  int runs = 0;
  ASSERT_OK(WeightsOf(model).file->Checked([&](WeightsFile::Reader& reader) {
    if (++runs == 1) OverwriteKeepingTime(other_);
    reader.Read(0, std::as_writable_bytes(std::span(seen)));
    if (runs == 1) OverwriteKeepingTime(original_);
  }));
  EXPECT_TRUE(seen == original_);
}

TEST_P(ChangedWeightsTest, NoAnswerOrBlockIsWrongWhileACopyRaces) {
  for (int round = 0; round < 10; ++round) {
    Overwrite(original_);
    const Model model = Load();
    KvCache cache = OpenCache(model);
    std::jthread copier([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(100 * round));
      round % 2 == 0 ? Overwrite(other_) : OverwriteKeepingTime(other_);
    });
    while (true) {
      ASSERT_OK(cache.Forget(batch_[0].user));
      const auto answers = model.forward_with_kvcache(batch_, cache);
      ASSERT_TRUE(answers.ok() ? Right(answers) : Refused(answers));
      if (!answers.ok()) break;
    }
    EXPECT_TRUE(Right(Must(Model::Load(source_, options_)).forward_with_kvcache(batch_, cache)));
  }
}

TEST_P(ChangedWeightsTest, ChmodLinkRenameAndDeleteChangeNothing) {
  options_.model_version = "v1";
  const Model model = Load();
  const fs::path link = folder_.path() / "link";
  fs::permissions(path_, fs::perms::owner_read);
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
  fs::create_hard_link(path_, link);
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
  fs::rename(folder_.Write("new", other_), path_);
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
  fs::remove(link);
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
}

TEST_P(ChangedWeightsTest, AStaleFileFailsOnlyAModelThatReadsFromIt) {
  options_.threads = 1;
  // A client that has cached the file's attributes learns of the change only from a read.
  for (const bool stat_fails : {true, false}) {
    const Model model = Load();
    KvCache cache = OpenCache(model);
    fs::last_write_time(path_, fs::last_write_time(path_) + std::chrono::seconds(1));
    const auto check = [&] {
      const auto answers = model.forward_with_kvcache(batch_, cache);
      EXPECT_TRUE(GetParam() ? Fails(answers, StatusCode::kUnavailable, "on its file server")
                             : Right(answers));
      EXPECT_EQ(model.CheckHealth().ok(), !GetParam());
    };
    if (stat_fails) {
      WithStaleFile(model, {SYS_fstat, SYS_newfstatat, SYS_statx, SYS_pread64}, check);
    } else {
      WithStaleFile(model, {SYS_pread64}, check);
    }
    Overwrite(other_);  // The handle now leads to another file.
    check();
    Overwrite(original_);
  }
}

// That is so for a model on a GPU that has copied its tables.
TEST_P(ChangedWeightsTest, AStaleFileThatIsNotNeededFailsOnlyWhenItIsRead) {
  options_.threads = 1;
  const Model model = Load();
  WeightsOf(model).file->DoneWithTables();
  WithStaleFile(model, {SYS_fstat, SYS_newfstatat, SYS_statx},
                [&] { EXPECT_OK(model.CheckHealth()); });
  const auto answers = model.forward_nokvcache(batch_);
  EXPECT_TRUE(GetParam() ? Refused(answers) : Right(answers));
}

TEST_P(ChangedWeightsTest, AFileThatGoesStaleBeforeItsTablesAreReadNamesNoRowWrongly) {
  options_.threads = 1;
  const auto names = NamesOf(Load());
  const Model model = Load();
  WithStaleFile(model, {SYS_pread64}, [&] { model.kv_layout(); });
  EXPECT_EQ(NamesOf(model) == names, !GetParam());
  const auto answers = model.forward_nokvcache(batch_);
  EXPECT_TRUE(GetParam() ? Refused(answers) : Right(answers));
}

TEST_P(ChangedWeightsTest, TablesInTheFileAreNotTrustedWhileAWriterStays) {
  const Model model = Load();
  model.kv_layout();
  std::fstream writer(path_, std::ios::in | std::ios::out | std::ios::binary);
  writer << original_ << std::flush;
  const auto answers = model.forward_nokvcache(batch_);
  EXPECT_TRUE(GetParam() ? Refused(answers) : Right(answers));
  writer.close();
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
}

TEST_P(ChangedWeightsTest, TouchAndTheSameBytesChangeNothingOnceHashed) {
  const Model model = Load();
  KvCache cache = OpenCache(model);
  fs::last_write_time(path_, fs::last_write_time(path_) + std::chrono::seconds(1));
  EXPECT_TRUE(Right(model.forward_with_kvcache(batch_, cache)));
  Overwrite(other_);
  Overwrite(original_);
  EXPECT_TRUE(Right(model.forward_nokvcache(batch_)));
}

}  // namespace
}  // namespace reckv
