#include "tests/fuzz/fuzzers.h"

#include <unistd.h>

#include <cstring>

#include "base/config/remote_url.h"
#include "base/quote.h"
#include "cli/commands/scorer.h"
#include "reckv/hstu.h"
#include "reckv/ssd_folder.h"
#include "tests/fuzz/memory_file.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;

const fs::path kModel = RECKV_TEST_DATA_DIR "/models/context";
const fs::path kSsdFolder = RECKV_TEST_DATA_DIR "/ssd-format-1";
// A disk would set the pace.
const std::string kQuickPlace = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : RECKV_TEST_TEMP_DIR;
const Options kOptions = {.device = "cpu",
                          .threads = 1,
                          .gpu_cache_gb = 0.001,
                          .cpu_cache_gb = 0.001,
                          .restore = Restore::kLoad};

std::pair<std::string, std::string> HeaderAndTensors() {
  const std::string file = ReadWholeFile(kModel / "model.safetensors");
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
  return {file.substr(8, header_bytes), file.substr(8 + header_bytes)};
}

// config.json, a zero, and the tensors' header. Their data stays as it is, or most changes would
// fall there.
std::string ModelSeed() {
  return ReadWholeFile(kModel / "config.json") + '\0' + HeaderAndTensors().first;
}

bool LoadModel(std::string_view input) {
  static const std::string tensors = HeaderAndTensors().second;
  const size_t split = std::min(input.find('\0'), input.size());
  const std::string header(input.substr(std::min(split + 1, input.size())));
  const uint64_t header_bytes = header.size();
  const TempFolder folder(kQuickPlace);
  folder.Write("config.json", input.substr(0, split));
  folder.Write("model.safetensors",
               std::string(reinterpret_cast<const char*>(&header_bytes), 8) + header + tensors);
  const Result<Model> model = Model::Load(folder.path(), kOptions);
  const Request request = {.context = {11, 2}, .items = {1}, .actions = {0}, .candidates = {2}};
  return model.ok() && model->forward_nokvcache({&request, 1}).ok();
}

// A byte of switches, then the index file without the zeros in its header.
constexpr size_t kHeaderFields = 128;
enum Switch : uint8_t { kSealHeader = 1, kSealRecords = 2, kShrink = 4, kCutData = 8 };

std::string SsdSeed() {
  const std::string index = ReadWholeFile(kSsdFolder / kIndexFileName);
  return static_cast<char>(kSealHeader | kSealRecords) + index.substr(0, kHeaderFields) +
         index.substr(kFileHeaderBytes);
}

// Mends the checksums if asked, or no change would get past them.
std::string IndexFile(std::string_view input, uint8_t switches, const SlotFormat& format) {
  std::string index(input.substr(0, kHeaderFields));
  index.resize(kFileHeaderBytes);
  index += input.substr(std::min(kHeaderFields, input.size()));
  if ((switches & kSealHeader) != 0) {
    const uint64_t checksum =
        Hash64(std::as_bytes(std::span(index).first(kFileHeaderBytes - 8)), 0);
    std::memcpy(&index[kFileHeaderBytes - 8], &checksum, 8);
  }
  for (uint32_t slot = 0;
       (switches & kSealRecords) != 0 && SlotFormat::RecordOffset(SlotId{slot + 1}) <= index.size();
       ++slot) {
    char* const bytes = &index[SlotFormat::RecordOffset(SlotId{slot})];
    SlotRecord record = {.state = static_cast<SlotState>(bytes[52])};
    std::memcpy(&record.info, bytes, sizeof(record.info));
    std::memcpy(&record.sequence, bytes + sizeof(record.info), sizeof(record.sequence));
    std::memcpy(bytes, format.Encode(SlotId{slot}, record).data(), kRecordBytes);
  }
  return index;
}

bool OpenSsdFolder(std::string_view input) {
  if (input.empty()) return false;
  const auto switches = static_cast<uint8_t>(input[0]);
  const KvLayout layout = {
      .num_layers = 2, .num_heads = 1, .head_dim = 4, .model_version = "fixture"};
  const TempFolder folder(kQuickPlace);
  Options options = kOptions;
  options.cache_namespace = "tenant";
  options.ssd_cache_dir = folder.path();
  SizeTiers(options, layout, 8, 8, (switches & kShrink) != 0 ? 3 : 8);
  const SlotFormat format(GeometryOf(Must(ShapeOf(options, layout))));
  folder.Write(kIndexFileName, IndexFile(input.substr(1), switches, format));
  folder.Write(kDataFileName,
               ReadWholeFile(kSsdFolder / kDataFileName)
                   .substr(0, (switches & kCutData) != 0 ? switches * 100 : SIZE_MAX));

  const bool inspected = InspectSsdFolder(folder.path(), /*verify=*/false).ok();
  FakeMachine machine(/*seed=*/1);
  Result<KvCache> cache = CacheCore::Open(options, layout, machine.platform());
  if (!cache.ok()) return false;
  ToyPass pass(layout, {HistoryOf(7, 165)});  // It throws if a byte is wrong.
  Must(pass.Begin(*cache));
  Must(pass.Finish());
  Must(cache->Forget(7));
  return inspected && pass.tokens().ssd > 0;
}

std::string RequestsSeed() {
  return R"([{"user": 7, "context": [11, 2], "items": [10, 11], "actions": [1, 0], "candidates": [5, 6]}]
{"op": "evict", "tier": "gpu", "user": 18446744073709551615}
{"op": "prefetch", "user": 7, "context": [-1, 3], "items": [], "actions": []}
{"op": "stats"})";
}

bool AnswerRequests(std::string_view input) {
  static tools::Scorer scorer = [] {
    Model model = Must(Model::Load(kModel, kOptions));
    KvCache cache = Must(KvCache::Open(kOptions, model.kv_layout()));
    return tools::Scorer{{}, std::move(model), std::move(cache)};
  }();
  bool accepted = true;
  while (!input.empty()) {
    const size_t end = std::min(input.find('\n'), input.size() - 1) + 1;
    accepted &= scorer.AnswerLine(input.substr(0, end)).ok();
    input.remove_prefix(end);
  }
  return accepted;
}

std::string UrlSeed() {
  return "rediss://ranker:s%33cret@a.invalid:1,[::1]/0?ssl_ca_certs=/a%20b.pem";
}

bool ParseUrl(std::string_view input) {
  const Result<RemoteUrl> url = RemoteUrl::Parse(input);
  if (!url.ok()) return false;
  // What is shown of it must be the same URL without its credentials.
  const Result<RemoteUrl> shown = RemoteUrl::Parse(HideCredentials(input));
  if (url->endpoints.empty() ||
      (shown.ok() && !shown->password.empty() && shown->password != "***"))
    throw std::runtime_error("a URL has no node, or shows its password");
  return true;
}

std::string ConfigSeed() {
  return "cpu_cache_gb: 2\nssd_cache_dir: [a, b]\nenable_gds: false\nevict_ratio: 0.1\n";
}

bool ReadConfig(std::string_view input) { return ReadConfigFile(MemoryFile(input).path()).ok(); }

}  // namespace

std::span<const Fuzzer> Fuzzers() {
  static const std::array kFuzzers = {
#ifdef RECKV_SERVER
      kHttpFuzzer,
      kGrpcFuzzer,
      kPolicyFuzzer,
#endif
#ifdef RECKV_REMOTE
      kRedisFuzzer,
#endif
      kLogFuzzer,
      kDataFuzzer,
      Fuzzer{"url", UrlSeed, ParseUrl},
      Fuzzer{"config", ConfigSeed, ReadConfig},
      Fuzzer{"model", ModelSeed, LoadModel},
      Fuzzer{"ssd", SsdSeed, OpenSsdFolder},
      Fuzzer{"requests", RequestsSeed, AnswerRequests}};
  return kFuzzers;
}

}  // namespace reckv
