// Forget and Evict in a large SSD tier that is full.
#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/hit_probe.h"
#include "benchmarks/micro/synthetic_index.h"

namespace reckv::micro {
namespace {

// Reserves 4 KiB of disk for each block, and has room for a HitProbe besides. Each removal takes
// users that are still there, and checks that exactly their blocks went.
class FullSsd {
 public:
  explicit FullSsd(uint32_t blocks) : cache_(OpenFull(blocks)) {
    Require(cache_.Stats().blocks.ssd == blocks, "blocks were lost");
  }

  KvCache& cache() { return cache_; }

  void Forget() {
    Remove(1, [&](std::span<const UserId> users) { return cache_.Forget(users[0]); });
  }
  void Evict() {
    Remove(1, [&](std::span<const UserId> users) { return cache_.Evict(Tier::kSsd, users[0]); });
  }
  void ForgetUsers(size_t count) {
    Remove(count, [&](std::span<const UserId> users) { return cache_.ForgetUsers(users); });
  }

 private:
  static constexpr uint32_t kUserBlocks = 4;  // The shortest history that is cached by default.

  KvCache OpenFull(uint32_t blocks) const {
    Options options = OptionsToHold(folder_, blocks + kHistoryBlocks, kTinyLayerBytes);
    options.gpu_cache_gb = options.cpu_cache_gb = ToGiB(8 * kMiB);
    const KvLayout layout = LayoutOf(kTinyLayerBytes);
    WriteSyntheticIndex(options, layout, blocks, blocks / kUserBlocks);
    KvCache cache = OrExit(KvCache::Open(options, layout));
    FillPool(cache);
    return cache;
  }

  template <typename Call>
  void Remove(size_t count, Call call) {
    std::vector<UserId> users(count);
    // Not neighbours, whose slots could be erased in a few long writes.
    for (UserId& user : users) user = last_user_ += 17;
    const uint64_t before = cache_.Stats().blocks.ssd;
    OrExit(call(users));
    Require(before - cache_.Stats().blocks.ssd == count * kUserBlocks,
            "a removal did not take exactly its users' blocks");
  }

  const cli::TemporaryFolder folder_ = DiskFolder();
  KvCache cache_;
  UserId last_user_ = 0;
};

// Removals of one user follow each other without a pause, for three seconds of each kind.
void HitBesideRemoval(benchmark::State& state) {
  constexpr double kBusyMs = 3000;
  constexpr int kMaxCalls = 50'000;  // Or the users could run out.
  FullSsd ssd(10'000'000);
  HitProbe probe(ssd.cache());
  probe.ReportAlone(state);
  const auto measure = [&](const std::string& name, void (FullSsd::*remove)()) {
    int calls = 0;
    double ms = 0;
    probe.Beside([&] {
      for (; ms < kBusyMs && calls < kMaxCalls; ++calls)
        ms += Milliseconds([&] { (ssd.*remove)(); });
    });
    probe.Report(state, name);
    state.counters[name + "_call_ms"] = ms / calls;
  };
  for (auto _ : state) {
    measure("forget", &FullSsd::Forget);
    measure("evict", &FullSsd::Evict);
  }
}
BENCHMARK(HitBesideRemoval)->Name("runtime/hit_beside_removal")->Apply(Once);

// The batch has a thousand times as many slots to overwrite, but no more syncs.
void ForgetMany(benchmark::State& state) {
  FullSsd ssd(1'000'000);
  const auto many = [&] { return Milliseconds([&] { ssd.ForgetUsers(1000); }); };
  Compare(state, {9}, many, [&] { return Milliseconds([&] { ssd.Forget(); }); });
}
BENCHMARK(ForgetMany)->Name("runtime/forget_users")->Apply(Once);

}  // namespace
}  // namespace reckv::micro
