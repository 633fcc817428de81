// The one table of options behind the C++ API, the command-line flags and config files.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "reckv/status.h"

namespace reckv {

enum class IoEngineKind : uint8_t { kAuto, kIoUring, kThreads };
enum class Restore : uint8_t { kAuto, kLoad };
enum class Eviction : uint8_t { kLru, kWeighted };
enum class OffloadCodec : uint8_t { kNone, kInt8, kInt4, kInputs, kInputsInt8, kInputsInt4 };
enum class SsdAdmission : uint8_t { kAll, kReturning };
enum class CpuMath : uint8_t { kAuto, kFp32, kInt16 };

// Indexed by OffloadCodec. Files and keys contain these names, so they never change.
inline constexpr std::array kOffloadCodecNames = {"none",   "int8",        "int4",
                                                  "inputs", "inputs_int8", "inputs_int4"};
constexpr const char* NameOf(OffloadCodec codec) {
  return kOffloadCodecNames[static_cast<size_t>(codec)];
}

// Pass the same Options to Model::Load and KvCache::Open. Load checks only what a model uses:
// device, threads, cuda_graphs, cuda_passes, cpu_math, audit_share, model_version, max_history_len
// and history_stride. Open checks every field, and Validate does so before any long work.
struct Options {
  // "cpu", "cuda", "cuda:0,1", or "auto": a usable GPU, else the CPU.
  std::string device = "auto";
  // CPU compute threads. 0 takes the cores that this process may use.
  int threads = 0;
  // The arithmetic of the CPU's matrix products. kAuto takes kInt16 for bf16 models, on processors
  // where it is faster, if it agrees with kFp32 on a probe at load. No effect on a GPU.
  CpuMath cpu_math = CpuMath::kAuto;
  // Replays recorded CUDA graphs in place of single launches. No effect on the CPU.
  bool cuda_graphs = true;
  // On each GPU, Model::Load sets aside memory and records graphs for so many passes at once, of up
  // to max_batch_tokens each. Further or larger passes allocate as they go, and use no graphs.
  int cuda_passes = 3;

  // Tier sizes in GiB, all reserved at open. gpu_cache_gb is per device, and a history that does
  // not fit in it runs uncached. With cpu_cache_gb 0 the host keeps only staging space for the SSD.
  double gpu_cache_gb = 0.5;
  double cpu_cache_gb = 1;
  // The SSD tier is off unless its size is above 0. Folders are separated by ';' and share the
  // size.
  double ssd_cache_gb = 0;
  std::string ssd_cache_dir;

  // Tokens in a block. Larger blocks move faster but leave more of a history's tail to recompute.
  int page_size = 32;
  // Histories, and matches, shorter than this are recomputed. 0 turns the floor off.
  int prefix_cache_min_tokens = 128;
  // Both go into every key, beside the hash of the trunk. A model with a version does not read its
  // large tables to name their rows, so the version must change when the row of an id does.
  std::string model_version;
  std::string cache_namespace;
  // Lets users whose histories start alike share those blocks. A block then belongs to whoever
  // wrote it first, for Evict and Forget, and token counts tell one user what another has done.
  bool share_prefixes = false;

  // What the tiers below the gpu tier store. kInputs is each layer's input, from which K and V are
  // projected again: under half the bytes, and still exact. The others round K and V, or those
  // inputs, to 8 or 4 bits, and scores are then only close.
  OffloadCodec offload_codec = OffloadCodec::kNone;

  // The ranker drops the oldest events of a longer history, in whole strides so that what remains
  // keeps its blocks. 0 is no cap; a stride of 0 is an eighth of the cap.
  int max_history_len = 0;
  int history_stride = 0;
  // The share of hits that the model also computes without the cache, and compares. Each costs an
  // uncached pass.
  double audit_share = 0;

  // How the SSD tier is driven. kAuto takes io_uring where it is allowed.
  IoEngineKind io_engine = IoEngineKind::kAuto;
  // Threads that verify, seal, copy and encode blocks. 0 chooses from the cores and the tiers.
  int transfer_threads = 0;
  // A load that the disk or the server leaves unanswered for this long is recomputed. Waiting
  // behind other loads does not count.
  int load_timeout_ms = 2000;
  // kLoad brings back every cached block. kAuto recomputes some while the rest load, where the
  // measured costs say that this is sooner.
  Restore restore = Restore::kAuto;
  // kWeighted keeps a block longer if it has been reused or is costly to recompute.
  Eviction eviction = Eviction::kLru;

  // MiB read from the SSD tier in a second, at most. 0 is unlimited.
  double ssd_read_mb_per_s = 0;
  // GiB written to the SSD tier in a day, at most. 0 is unlimited.
  double ssd_write_gb_per_day = 0;
  // Who may spend a scarce write budget: anyone, or first of all users who have come back.
  SsdAdmission ssd_admission = SsdAdmission::kReturning;

  // redis://[:password@]host:port[,host:port]: a Redis or Valkey server, or nodes of one cluster,
  // as a tier that machines share. Empty is none. DescribeOptions hides the password.
  std::string remote_url;
  // Seconds from its writing until the store drops a block. 0 leaves that to the store's eviction.
  int remote_ttl_s = 0;

  // An Engine's batch computes at most so many tokens, candidates included, unless one request has
  // more. 0 is 512 on the CPU and 8,192 on a GPU.
  int max_batch_tokens = 0;
  // An Engine sheds a request if so many are unanswered already.
  int max_queued_requests = 4096;
  // An Engine sheds a request that would wait longer for its batch to start. 0 is no limit.
  int max_queue_ms = 0;

  // For `reckv serve`: the most seconds for which an old version goes on answering its users while
  // a new one warms. 0 switches at once.
  double rollout_s = 300;

  // Sets the field called `name` from text, as a flag or a config file spells it.
  Status Set(std::string_view name, std::string_view text);
  // Checks the range of every field, and the fields against each other.
  Status Validate() const;
};

struct OptionInfo {
  std::string_view name;  // The field and config key. The flag has '-' for '_'.
  std::string_view help;
  std::variant<bool, int64_t, double, std::string> value;  // An enum appears as its word.
};

// Every option, with its value in `options`.
std::vector<OptionInfo> DescribeOptions(const Options& options);

struct Setting {
  std::string name;
  std::string text;
};

// Reads a YAML or JSON config file, RecKV's or FlexKV's, and gives the options that it sets, each
// one acceptable to Options::Set. FlexKV keys that have no effect here are logged.
Result<std::vector<Setting>> ReadConfigFile(const std::filesystem::path& path);

}  // namespace reckv
