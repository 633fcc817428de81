// What flexkv_bench reads: logs, and descriptions of traffic.
#include "benchmarks/workload/synthetic.h"
#include "benchmarks/workload/trace.h"
#include "hstu/weights/random_weights.h"
#include "tests/fuzz/fuzzers.h"
#include "tests/fuzz/memory_file.h"

namespace reckv {
namespace {

constexpr uint64_t kFuzzedRequests = 50;

bench::Vocabulary DefaultVocabulary() {
  static const Weights shape = {.config = DefaultModelConfig(),
                                .id_tables = RandomIdTables(DefaultModelConfig())};
  return bench::Vocabulary(shape);
}

// A line for --columns, and then the file. A leading '!' stands for --skip-bad-rows.
std::string LogSeed() {
  return "\nMy shop\nuser_id,item ids,rating,Event Time\n"
         "7,\"[1, 2]\",\"[4.5, 1]\",\"['2022-04-15 07:34:34.5', '15 Apr 2022 8:00 PM']\"\n"
         "ann,\"[3]\",\"[2]\",\"['2022-04-16T09:34:34+02:00']\"\n";
}

bool ReadLogFile(std::string_view input) {
  bench::TraceOptions options = {.fold_ids = true};
  options.log.skip_bad_rows = input.starts_with('!');
  const size_t split = std::min(input.find('\n'), input.size());
  if (const std::string columns(input.substr(0, split).substr(options.log.skip_bad_rows ? 1 : 0));
      !columns.empty()) {
    const Result<bench::ColumnChoices> choices = bench::ParseColumnChoices(columns);
    if (!choices.ok()) return false;
    options.log.columns = *choices;
  }
  const MemoryFile file(input.substr(std::min(split + 1, input.size())));
  const Result<bench::Workload> workload =
      ReadTrace(file.path(), options, DefaultVocabulary(), kFuzzedRequests);
  if (!workload.ok()) return false;
  Request request;
  for (const bench::Visit& visit : workload->visits) workload->Fill(visit, HistoryCap({}), request);
  return true;
}

std::string DataSeed() {
  return "data:\n  prefix_buckets:\n    - {prefix_tokens: 64, prefix_count: 2, bucket_weight: 40}\n"
         "  prompt_tokens: 32,\n  prompt_tokens_stdev: 4\n  turns: 2\n  samples: 20\n";
}

// Always from a file, or the input could name any file on the machine.
bool ReadDataFile(std::string_view input) {
  const Result<bench::DataSpec> spec = bench::ReadDataSpec(MemoryFile(input).path());
  if (!spec.ok()) return false;
  constexpr double kQuickToMake = 2000;
  if (std::max(spec->samples * spec->turns, spec->population) > kQuickToMake) return true;
  return !MakeSynthetic(*spec, DefaultVocabulary(), {1, 1, kFuzzedRequests}).visits.empty();
}

}  // namespace

const Fuzzer kLogFuzzer = {"log", LogSeed, ReadLogFile};
const Fuzzer kDataFuzzer = {"data", DataSeed, ReadDataFile};

}  // namespace reckv
