// Weights files that are still being written, that have gaps, or that are not finite.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "hstu/model.h"
#include "hstu/weights/files/model_files.h"
#include "hstu/weights/files/safetensors.h"
#include "tests/storage/child.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

constexpr size_t kDiskBlockBytes = 4 * kKiB;

// How the parts of a file that nobody wrote lie on the disk.
enum class Unwritten : uint8_t { kHoles, kPreallocated, kZeros };

class UnsoundWeightsTest : public testing::Test {
 protected:
  UnsoundWeightsTest() { Use("items-only"); }

  void Use(const std::string& model) {
    const std::filesystem::path source = RECKV_TEST_DATA_DIR "/models/" + model;
    folder_.Write("config.json", ReadWholeFile(source / "config.json"));
    whole_ = ReadWholeFile(source / "model.safetensors");
    folder_.Write("model.safetensors", whole_);
    tensors_ = Must(ReadSafetensors(*Must(WeightsFile::Open(path_))));
  }

  // Writes only the disk blocks that hold something, unless `unwritten` is kZeros.
  void Save(const std::string& bytes, Unwritten unwritten = Unwritten::kZeros) const {
    std::filesystem::remove(path_);
    const int fd = open(path_.c_str(), O_WRONLY | O_CREAT, 0644);
    const auto size = static_cast<off_t>(bytes.size());
    ASSERT_EQ(unwritten == Unwritten::kHoles ? ftruncate(fd, size) : posix_fallocate(fd, 0, size),
              0);
    for (size_t at = 0; at < bytes.size(); at += kDiskBlockBytes) {
      const std::string block = bytes.substr(at, kDiskBlockBytes);
      if (unwritten != Unwritten::kZeros && block == std::string(block.size(), '\0')) continue;
      ASSERT_EQ(pwrite(fd, block.data(), block.size(), static_cast<off_t>(at)), std::ssize(block));
    }
    close(fd);
  }

  static std::string Zeroed(std::string bytes, size_t offset, size_t size = std::string::npos) {
    size = std::min(size, bytes.size() - offset);
    return bytes.replace(offset, size, size, '\0');
  }

  std::string WithElement(const std::string& name, size_t index, float value) const {
    const StoredTensor& tensor = tensors_.at(name);
    const DType dtype = tensor.FloatType().value();
    std::string bytes = whole_;
    StoreElement(dtype, value, reinterpret_cast<std::byte*>(&bytes[tensor.range.offset]), index);
    return bytes;
  }

  Result<Weights> Load() const { return LoadWeights(folder_.path()); }
  Result<Weights> LoadLeavingTables() const { return LoadWeights(folder_.path(), 0); }

  // A writer that has written every byte may still mean to write more.
  void ExpectWritersAreRefused(const std::filesystem::path& folder,
                               const std::function<void()>& after_opening) const {
    const int fd = open(path_.c_str(), O_RDWR);
    const std::ifstream reader(path_);
    after_opening();
    const std::string refusal = "is still being written: process " + std::to_string(getpid());
    EXPECT_TRUE(Fails(LoadWeights(folder), StatusCode::kUnavailable, refusal));
    void* const mapping = mmap(nullptr, whole_.size(), PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    EXPECT_TRUE(Fails(LoadWeights(folder), StatusCode::kUnavailable, "is still being written"));
    munmap(mapping, whole_.size());
    EXPECT_OK(LoadWeights(folder));
  }

  const TempFolder folder_;
  const std::filesystem::path path_ = folder_.path() / "model.safetensors";
  std::string whole_;
  StoredTensors tensors_;
};

TEST_F(UnsoundWeightsTest, AFileThatIsOpenOrMappedForWritingIsRefused) {
  ExpectWritersAreRefused(folder_.path(), [] {});
}

TEST_F(UnsoundWeightsTest, AUserWhoDoesNotOwnTheFileFindsItsWriter) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can load as another user";
  constexpr uid_t kNobody = 65534;
  for (const std::filesystem::path& path : {folder_.path(), folder_.path() / "config.json", path_})
    std::filesystem::permissions(path, std::filesystem::perms::all);
  EXPECT_TRUE(PassesInChild([&] {
    std::filesystem::current_path(folder_.path());  // The folders above may be closed to others.
    ExpectWritersAreRefused(".", [] {
      ASSERT_EQ(setuid(kNobody), 0);
      ASSERT_EQ(prctl(PR_SET_DUMPABLE, 1), 0);  // After setuid, /proc hides a process.
    });
  }));
}

TEST_F(UnsoundWeightsTest, AWriterThatArrivesDuringTheCheckDoesNotEndTheProcess) {
  EXPECT_TRUE(PassesInChild([&] {
    const int fd = open(path_.c_str(), O_RDONLY);
    const std::jthread writer([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) close(open(path_.c_str(), O_WRONLY));
    });
    for (int granted = 0; granted < 300;) granted += CheckNoWriter(fd).ok();
  }));
}

TEST_F(UnsoundWeightsTest, ADownloadThatDiedIsRefusedWhereverItStopped) {
  const size_t data = tensors_.at("embeddings.item.weight").range.offset;
  std::vector<size_t> stops;
  for (size_t stop = data; stop + kDiskBlockBytes < whole_.size(); stop += 1531)
    stops.push_back(stop);
  for (const auto& [name, tensor] : tensors_) stops.push_back(tensor.range.offset);
  for (const size_t stop : stops) {
    Save(Zeroed(whole_, stop), Unwritten::kHoles);
    EXPECT_TRUE(Fails(Load(), kInvalid, "only partly written")) << stop;
    EXPECT_TRUE(Fails(LoadLeavingTables(), kInvalid, "only partly written")) << stop;
  }
}

TEST_F(UnsoundWeightsTest, PreallocatedSpaceIsRefusedAlsoOnceItHasBeenRead) {
  Save(Zeroed(whole_, tensors_.at("layers.1.uvqk.weight").range.offset), Unwritten::kPreallocated);
  const int fd = open(path_.c_str(), O_RDONLY);
  const bool is_recorded = !FindHoles(fd, {0, whole_.size()}, 1).empty();
  close(fd);
  if (!is_recorded) GTEST_SKIP() << "this file system preallocates by writing zeros";
  ReadWholeFile(path_);
  EXPECT_TRUE(Fails(Load(), kInvalid, "no data for tensor layers.1.uvqk.weight from row 0"));
}

TEST_F(UnsoundWeightsTest, ACopyOfAnUnfinishedDownloadIsRefused) {
  Save(Zeroed(whole_, tensors_.at("layers.1.uvqk.weight").range.offset + 200 * 128 + 50));
  EXPECT_TRUE(Fails(Load(), kInvalid, "row 200 of tensor layers.1.uvqk.weight"));
  Save(Zeroed(whole_, tensors_.at("layers.1.output_norm.bias").range.offset));
  EXPECT_TRUE(Fails(Load(), kInvalid, "after tensor layers.1.input_norm.weight"));
}

TEST_F(UnsoundWeightsTest, AMissingPartOfAParallelDownloadIsRefusedByEitherEdge) {
  const size_t table = tensors_.at("embeddings.item.weight").range.offset;
  for (const Unwritten unwritten : {Unwritten::kHoles, Unwritten::kZeros}) {
    for (const auto& [offset, row] :
         {std::pair(100 * 128 + 60, "row 100 "), {100 * 128, "row 180 "}}) {
      Save(Zeroed(whole_, table + offset, 80 * 128 + 60), unwritten);
      EXPECT_TRUE(Fails(Load(), kInvalid, row));
      EXPECT_TRUE(Fails(LoadLeavingTables(), kInvalid, row));
    }
  }
}

TEST_F(UnsoundWeightsTest, AMissingChunkOfWholeRowsIsRefused) {
  // The item table comes first. It gets 2,400 rows, which start 4 KiB into the file.
  const FileRange table = tensors_.at("embeddings.item.weight").range;
  std::string header = R"({"embeddings.item.weight":{"dtype":"F16","shape":[2400,64],)";
  std::string data;
  for (int copy = 0; copy < 8; ++copy) data += whole_.substr(table.offset, table.size_bytes);
  absl::StrAppend(&header, R"("data_offsets":[0,)", data.size(), "]}");
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.range.offset == table.offset) continue;
    absl::StrAppendFormat(&header, R"(,"%s":{"dtype":"F16","shape":[%s],"data_offsets":[%d,%d]})",
                          name, absl::StrJoin(tensor.shape, ","), data.size(),
                          data.size() + tensor.range.size_bytes);
    data += whole_.substr(tensor.range.offset, tensor.range.size_bytes);
  }
  const uint64_t header_bytes = 4 * kKiB - 8;
  header.append("}").resize(header_bytes, ' ');
  const std::string file =
      std::string(reinterpret_cast<const char*>(&header_bytes), 8) + header + data;

  Save(Zeroed(file, 128 * kKiB, 64 * kKiB), Unwritten::kHoles);
  EXPECT_TRUE(Fails(LoadLeavingTables(), kInvalid, "embeddings.item.weight from row 992"));
  folder_.Write("model.safetensors", Zeroed(file, 128 * kKiB, 64 * kKiB));
  EXPECT_TRUE(Fails(LoadWeights(folder_.path()), kInvalid, "embeddings.item.weight from row 992"));
  Save(Zeroed(file, 128 * kKiB - 128, 64 * kKiB + 128), Unwritten::kHoles);
  EXPECT_OK(LoadLeavingTables());
}

TEST_F(UnsoundWeightsTest, AModelsOwnZerosLoadAlsoFromASparseFile) {
  std::string bytes = whole_;
  const auto zero = [&](const std::string& name, size_t offset, size_t size) {
    bytes = Zeroed(bytes, tensors_.at(name).range.offset + offset, size);
  };
  for (const auto& [name, tensor] : tensors_) {
    if (name.ends_with(".bias")) zero(name, 0, tensor.range.size_bytes);
  }
  zero("embeddings.item.weight", 0, 128);                // Padding.
  zero("embeddings.item.weight", 200 * 128, 100 * 128);  // Items that training never saw.
  zero("layers.1.uvqk.weight", 32 * 128, 96 * 128);      // Pruned outputs.
  for (size_t row = 0; row < 200; ++row) zero("embeddings.item.weight", row * 128 + 96, 32);
  for (const Unwritten unwritten : {Unwritten::kHoles, Unwritten::kZeros}) {
    Save(bytes, unwritten);
    EXPECT_OK(Load());
    EXPECT_OK(LoadLeavingTables());
  }
  zero("layers.1.proj.weight", 0, 64 * 128);  // A branch that starts from zero.
  Save(bytes);
  EXPECT_OK(Load());
}

TEST_F(UnsoundWeightsTest, EveryTensorMustBeFinite) {
  for (const char* model : {"items-only", "context", "format-2"}) {
    Use(model);
    for (const auto& [name, tensor] : tensors_) {
      if (tensor.dtype == "I64") continue;
      const int64_t columns = tensor.shape.back();
      const int64_t rows = tensor.shape.size() == 1 ? 1 : tensor.shape.front();
      Save(WithElement(name, rows * columns - 1, NAN));
      const std::string place = rows == 1 ? "index " : absl::StrCat("row ", rows - 1, ", column ");
      EXPECT_TRUE(Fails(Load(), kInvalid,
                        absl::StrCat(name, " is not finite: it has NaN at ", place, columns - 1)));
    }
  }
}

TEST(FindNonFiniteTest, AgreesWithIsfiniteOnEveryExponentInEveryLane) {
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    const size_t size = ElementBytes(dtype);
    for (uint32_t top = 0; top < 1U << 16; top += 7) {
      std::vector<std::byte> bytes(11 * size);
      const size_t index = top % 11;
      std::memcpy(&bytes[(index + 1) * size - 2], &top, 2);
      const std::optional<NonFinite> found = FindNonFinite(dtype, bytes, 1000);
      ASSERT_EQ(found ? found->file_offset : 0,
                std::isfinite(LoadElement(dtype, bytes.data(), index)) ? 0 : 1000 + index * size);
    }
  }
}

TEST_F(UnsoundWeightsTest, ALargeTableIsCheckedRowByRowAndWholeWhenItIsHashed) {
  // Loading runs a probe over some rows, and would refuse one of those at once.
  int64_t row = 76;
  do {
    ASSERT_LT(++row, 300);
    Save(WithElement("embeddings.item.weight", row * 64 + 5, -INFINITY));
  } while (!MakeModel(Must(LoadLeavingTables()), {.device = "cpu", .threads = 2}).ok());
  const std::string refusal =
      absl::StrCat("embeddings.item.weight is not finite: it has -inf at row ", row, ", column 5");
  const Request clean = {.items = {1, 2}, .candidates = {3}};
  for (const std::string version : {"v1", ""}) {
    // The proof of int16 reads rows at load, and could meet that one.
    const Options options = {
        .device = "cpu", .threads = 2, .cpu_math = CpuMath::kFp32, .model_version = version};
    const Model model = Must(MakeModel(Must(LoadLeavingTables()), options));
    for (const Request& request : {Request{.items = {1, row}, .candidates = {3}},
                                   Request{.items = {1}, .candidates = {3, row}}}) {
      EXPECT_TRUE(Fails(model.forward_nokvcache({&request, 1}), StatusCode::kUnavailable, refusal));
    }
    EXPECT_OK(model.forward_nokvcache({&clean, 1}));
    model.kv_layout();
    const auto after_hashing = model.forward_nokvcache({&clean, 1});
    EXPECT_TRUE(version.empty() ? Fails(after_hashing, kInvalid, refusal) : IsOk(after_hashing));
  }
}

}  // namespace
}  // namespace reckv
