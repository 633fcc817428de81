// What the host does for a request's rows: checking and naming them, reading those of a large table
// from the weights file, and listing them for a pass. The model is the default one.
#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "benchmarks/micro/compare.h"
#include "benchmarks/scratch/temporary_ssd.h"
#include "hstu/input/gather_rows.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "hstu/run/pass_plan.h"
#include "hstu/weights/random_weights.h"

namespace reckv::micro {
namespace {

constexpr int64_t kLargeTableRows = 200'000;

// Only its tables are there, and they have no data.
Weights TablesAlone() {
  Weights weights = {.config = DefaultModelConfig(),
                     .id_tables = {{"item", kLargeTableRows}, {"action", 128}}};
  weights.embeddings = {{.dtype = DType::kBf16, .rows = kLargeTableRows, .columns = 1024}, {}};
  return weights;
}

Request UniformRequest(std::mt19937_64& random) {
  const auto ids = [&](size_t count, int64_t rows) {
    std::vector<int64_t> drawn(count);
    for (int64_t& id : drawn) id = static_cast<int64_t>(random() % rows);
    return drawn;
  };
  return {.items = ids(1024, kLargeTableRows),
          .actions = ids(1024, 128),
          .candidates = ids(256, kLargeTableRows)};
}

class NoDevice final : public Backend {
 public:
  Result<std::unique_ptr<Pass>> StartPass() override { return Unavailable("there is no device"); }
};

// Compares GatherRows with reading the same rows one by one, as a pass does.
void GatherFromFile(benchmark::State& state) {
  const TokenRange history = {0, static_cast<int32_t>(state.range(0))};
  const bool cold = state.range(1) != 0;
  Weights weights = TablesAlone();
  const Tensor& table = weights.embeddings[0];
  std::vector<std::byte> buffer(table.row_bytes() * 2048);
  Options disk = {.ssd_cache_gb = ToGiB(table.size_bytes())};
  const auto folders = OrExit(bench::MakeTemporarySsd(disk));
  const std::filesystem::path path = folders[0].path() / "table";
  {
    std::ofstream file(path, std::ios::binary);
    const std::string row(table.row_bytes(), '\1');
    for (int64_t i = 0; i < table.rows; ++i) file << row;
  }
  weights.file = OrExit(WeightsFile::Open(path));
  fdatasync(weights.file->fd());

  std::mt19937_64 random;
  const auto time = [&](auto read) {
    const Request request = UniformRequest(random);
    if (cold) posix_fadvise(weights.file->fd(), 0, 0, POSIX_FADV_DONTNEED);
    return Milliseconds([&] { OrExit(read(TrustIds(weights.config, request))); });
  };
  const auto gather = [&](PreparedRequest request) {
    return GatherRows(weights, NoDevice(), {&history, 1}, request);
  };
  const auto one_by_one = [&](PreparedRequest request) {
    const RequestWork work = {&request, {&history, 1}, {}};
    const PassPlan plan = MakePassPlan(weights, {&work, 1});
    return weights.file->Checked([&](WeightsFile::Reader& reader) {
      std::byte* place = buffer.data();
      for (const RowInput& row : plan.inputs) {
        if (row.table != 0) continue;
        table.Rows(row.table_row, 1, reader, place);
        place += table.row_bytes();
      }
    });
  };
  Compare(
      state, {cold ? 10 : 200}, [&] { return time(gather); }, [&] { return time(one_by_one); });
}
BENCHMARK(GatherFromFile)
    ->Name("rows/gather")
    ->ArgNames({"history_tokens", "cold"})
    ->ArgsProduct({{0, 2048}, {0, 1}})
    ->Apply(Once);

void PrepareRows(benchmark::State& state) {
  const Weights weights = TablesAlone();
  const HistoryCap cap(Options(), weights);
  std::mt19937_64 random;
  const Request request = UniformRequest(random);
  for (auto _ : state) {
    PreparedRequest prepared = OrExit(PrepareIds(weights, cap, request));
    prepared.cache_tokens = CacheTokensOfIds(weights.config, prepared);
    benchmark::DoNotOptimize(prepared);
  }
}
BENCHMARK(PrepareRows)->Name("rows/prepare")->Unit(benchmark::kMicrosecond);

void PlanRows(benchmark::State& state) {
  const Weights weights = TablesAlone();
  std::mt19937_64 random;
  const Request request = UniformRequest(random);
  PreparedRequest prepared = TrustIds(weights.config, request);
  const TokenRange history = {0, static_cast<int32_t>(state.range(0))};
  const RequestWork work = {&prepared, {&history, 1}, {}};
  for (auto _ : state) benchmark::DoNotOptimize(MakePassPlan(weights, {&work, 1}));
}
BENCHMARK(PlanRows)
    ->Name("rows/plan")
    ->ArgName("history_tokens")
    ->Arg(0)
    ->Arg(2048)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace reckv::micro
