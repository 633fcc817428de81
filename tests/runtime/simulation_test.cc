// Random operations on the real runtime, over a machine that misbehaves, against a plain model.
//
// RECKV_SIM_SEED replays one seed. RECKV_SIM_SEEDS runs more of them than the everyday 40.
#include <list>
#include <map>
#include <set>

#include "storage/ssd_format.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kOperationsPerSeed = 2000;
constexpr int kUsers = 6;
constexpr UserId kSharedPrefixUser = 100;  // Odd users' histories begin as this one's does.

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : machine_(seed, 1 + static_cast<int>(seed % 3 == 0)) {
    layout_ = {Pick(1, 4), 1, Pick(0, 5) == 0 ? 2048 : 8 * Pick(1, 20), DType::kFp32, "toy"};
    options_.page_size = Pick(2, 8);
    options_.prefix_cache_min_tokens = Pick(0, 1) * Pick(0, 12);
    options_.restore = static_cast<Restore>(Pick(0, 1));
    options_.eviction = static_cast<Eviction>(Pick(0, 1));
    options_.load_timeout_ms = 300;
    options_.ssd_read_mb_per_s = Pick(0, 3) == 0 ? 200 : 0;
    for (int i = Pick(1, 2); i > 0; --i) {
      folders_.push_back(folder_.path() / std::to_string(i));
      options_.ssd_cache_dir += folders_.back().string() + ";";
    }
    hostile_ = Pick(0, 2) > 0;
    if (hostile_) {
      machine_.disk_fault = [this](int, const IoRequest& request) { return PickFault(request); };
      machine_.device_failure_chance = Pick(0, 1) * 0.01;
      machine_.peer_failure_chance = Pick(0, 1) * 0.2;
    }
    for (FakeStream*& stream : streams_) stream = machine_.NewStream();
    Open();
  }

  ~Simulation() {
    passes_.clear();
    machine_.Unhang();
    machine_.disk_fault = nullptr;
  }

  void Run(CacheStats& total) {
    for (int i = 0; i < kOperationsPerSeed; ++i) {
      const Time began = machine_.now();
      Operate(total);
      Require(machine_.now() - began < std::chrono::minutes(3), "an operation hung");
    }
    Close(/*crash=*/false, total);
  }

 private:
  static void Require(bool holds, const std::string& otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
  }
  int Pick(int low, int high) {
    return std::uniform_int_distribution(low, high)(machine_.random());
  }

  DiskFault PickFault(const IoRequest& request) {
    if (!machine_.Chance(request.op == IoOp::kRead ? 0.1 : 0.02)) return {};
    const auto kind = static_cast<DiskFault::Kind>(Pick(DiskFault::kError, DiskFault::kHang));
    // A disk that lies about a write can also keep what Forget overwrote.
    if (kind == DiskFault::kTorn && request.op == IoOp::kWrite && !lying_) return {};
    if (kind == DiskFault::kHang && !machine_.Chance(0.3)) return {};
    return {kind, Pick(0, 1) == 0 ? EIO : Pick(0, 1) == 0 ? ENOSPC : EINTR};
  }

  ToyHistory PickHistory() {
    const UserId user = Pick(0, kUsers - 1);
    ToyHistory history = HistoryOf(user, Pick(0, 8 * options_.page_size));
    if (user % 2 == 1) {
      const size_t shared = std::min<size_t>(history.tokens.size(), 3 * options_.page_size);
      std::ranges::copy(HistoryOf(kSharedPrefixUser, shared).tokens, history.tokens.begin());
    }
    if (history.tokens.size() > 1 && Pick(0, 9) == 0) {
      ++history.tokens[Pick(1, static_cast<int>(history.tokens.size()) - 1)];
    }
    return history;
  }

  void Open() {
    SizeTiers(options_, layout_, Pick(8, 40), Pick(0, 3) == 0 ? 0 : Pick(1, 50), Pick(2, 60));
    cache_ = Must(CacheCore::Open(options_, layout_, machine_.platform()));
  }

  void Close(bool crash, CacheStats& total) {
    passes_.clear();
    if (crash) {
      machine_.Crash();
    } else {
      machine_.Unhang();
      const auto fault = std::exchange(machine_.disk_fault, nullptr);
      machine_.Run(seconds(1));
      const CacheStats stats = cache_->Stats();
      Require(stats.leased_blocks + stats.pinned_blocks == 0, "a lease was left");
      Require(hostile_ || stats.load_timeouts + stats.io_errors + stats.corrupt_blocks == 0,
              "a sound machine had a timeout or a fault");
      total.tokens += stats.tokens;
      total.replans += stats.replans;
      total.load_timeouts += stats.load_timeouts;
      total.corrupt_blocks += stats.corrupt_blocks;
      total.peer_blocks += stats.peer_blocks;
      machine_.disk_fault = fault;
    }
    const auto fault = std::exchange(machine_.disk_fault, nullptr);
    cache_.reset();
    machine_.disk_fault = fault;
    machine_.Reboot();
  }

  void Damage() {
    const auto file = folders_[Pick(0, static_cast<int>(folders_.size()) - 1)] /
                      (Pick(0, 1) == 0 ? kIndexFileName : kDataFileName);
    const int offset = Pick(0, static_cast<int>(std::filesystem::file_size(file)));
    if (Pick(0, 3) == 0) return std::filesystem::resize_file(file, offset);
    std::fstream(file, std::ios::in | std::ios::out).seekp(offset).put('!');
  }

  void Operate(CacheStats& total) {
    const int choice = Pick(0, 999);
    const UserId user = Pick(0, kUsers - 1);
    if (choice < 560 && !passes_.empty()) {
      const auto pass = std::next(passes_.begin(), Pick(0, static_cast<int>(passes_.size()) - 1));
      if (choice < 20 || !Advance(*pass)) passes_.erase(pass);
    } else if (choice < 750) {
      if (passes_.size() < 4) Begin();
    } else if (choice < 890) {
      machine_.Run(Pick(0, 50) == 0 ? seconds(1) : microseconds(Pick(1, 500)));
    } else if (choice < 910) {
      const ToyHistory history = PickHistory();
      cache_->Prefetch({history.user, history.tokens});
    } else if (choice < 965) {
      const auto tier = static_cast<Tier>(Pick(0, 10) / 5);
      Settled(cache_->Evict(tier, Pick(0, 2) == 0 ? std::nullopt : std::optional(user)));
    } else if (choice < 975) {
      Settled(cache_->Flush());
    } else if (choice < 983) {
      Forget(user);
    } else if (choice < 996) {
      machine_.Unhang();
    } else {
      Close(/*crash=*/Pick(0, 1) == 0, total);
      if (hostile_ && Pick(0, 1) == 0) Damage();
      Open();
      CheckForgotten();
    }
  }

  bool Settled(const Status& status) const {
    Require(hostile_ || status.ok(), status.message());
    return status.ok();
  }

  struct OpenPass {
    ToyPass toy;
    bool prefix_only;
    std::set<UserId> forgotten;  // Since it began.
  };

  void Begin() {
    std::vector<ToyHistory> batch(Pick(1, 2));
    for (ToyHistory& history : batch) history = PickHistory();
    ToyPass pass(layout_, std::move(batch), streams_[Pick(0, 2)]);
    BeginOptions begin = {.prefix_only = Pick(0, 4) == 0, .max_wait = milliseconds(1)};
    if (Pick(0, 1) == 0) begin.cost = {.seconds_per_token = 1e-6 * Pick(0, 40)};
    if (const Status status = pass.Begin(*cache_, begin); !status.ok()) {
      return Require(status.code() == StatusCode::kResourceExhausted, status.message());
    }
    ForEachBlock(pass, [&](UserId, const std::vector<uint64_t>& prefix, Source source) {
      Require(source == Source::kCompute || !writers_[prefix].empty(),
              "a block was served that nobody wrote, or that was forgotten");
    });
    passes_.push_back({std::move(pass), begin.prefix_only});
  }

  // False once the pass is over.
  bool Advance(OpenPass& pass) {
    if (!pass.toy.ran_all_layers()) {
      const Status status = pass.toy.RunLayer();
      Require(status.ok() || status.code() == StatusCode::kResourceExhausted, status.message());
      Require(pass.toy.replans() <= 2, "a third replan");
      for (const std::vector<TokenRange>& ranges : pass.toy.step().plan().compute) {
        Require(!pass.prefix_only || ranges.size() <= 1, "a prefix has a hole");
      }
      return status.ok();
    }
    Must(pass.toy.Finish());
    ForEachBlock(pass.toy, [&](UserId user, const std::vector<uint64_t>& prefix, Source source) {
      if (source != Source::kCompute || pass.forgotten.contains(user)) return;
      writers_[prefix].insert(user);
      erased_.erase(user);
    });
    return false;
  }

  template <typename Visit>
  void ForEachBlock(ToyPass& pass, Visit visit) {
    const Plan& plan = pass.step().plan();
    for (size_t h = 0; h < pass.batch().size(); ++h) {
      const auto& [user, tokens] = pass.batch()[h];
      for (size_t i = 0; i < tokens.size() / options_.page_size; ++i) {
        visit(user, {tokens.begin(), tokens.begin() + (i + 1) * options_.page_size},
              plan.sources[plan.kv_indptr[h] + i]);
      }
    }
  }

  void Forget(UserId user) {
    for (OpenPass& pass : passes_) pass.forgotten.insert(user);
    if (!Settled(cache_->Forget(user)) || lying_) return;
    for (auto& [prefix, writers] : writers_) writers.erase(user);
    if (user % 2 == 0) erased_.insert(user);
    CheckForgotten();
  }

  void CheckForgotten() const {
    for (const UserId user : erased_) {
      for (const std::filesystem::path& folder : folders_) {
        Require(!HasBytesOf(folder, user), "a forgotten user's bytes are on disk");
      }
    }
  }

  TempFolder folder_;
  FakeMachine machine_;
  const bool lying_ = Pick(0, 3) == 0;
  bool hostile_ = false;
  KvLayout layout_;
  Options options_;
  std::vector<std::filesystem::path> folders_;
  std::array<FakeStream*, 3> streams_{};
  std::optional<KvCache> cache_;
  std::list<OpenPass> passes_;

  // The model: who may own the block that ends each prefix, and whose bytes must be nowhere.
  std::map<std::vector<uint64_t>, std::set<UserId>> writers_;
  std::set<UserId> erased_;
};

TEST(SimulationTest, NoWrongByteNoHangAndNoLeaseLeft) {
  const char* const one = std::getenv("RECKV_SIM_SEED");
  const char* const many = std::getenv("RECKV_SIM_SEEDS");
  const uint64_t first = one != nullptr ? std::stoull(one) : 0;
  const uint64_t seeds = one != nullptr ? 1 : many != nullptr ? std::stoull(many) : 40;
  if (one == nullptr) SetLogSink([](LogLevel, std::string_view) {});

  CacheStats total;
  for (uint64_t seed = first; seed < first + seeds; ++seed) {
    Simulation simulation(seed);
    try {
      simulation.Run(total);
    } catch (const std::exception& error) {
      // The cache may be locked or half-closed, so nothing can be torn down.
      std::cerr << error.what() << "; replay with RECKV_SIM_SEED=" << seed << std::endl;
      std::_Exit(1);
    }
  }
  SetLogSink(nullptr);
  std::cout << seeds * kOperationsPerSeed << " operations; " << testing::PrintToString(total.tokens)
            << ", " << total.replans << " replans, " << total.load_timeouts << " timeouts, "
            << total.corrupt_blocks << " corrupt blocks\n";
  if (one != nullptr) return;
  // A simulation that never reaches the hard cases proves nothing.
  for (const uint64_t count : {total.tokens.gpu, total.tokens.cpu, total.tokens.ssd, total.replans,
                               total.load_timeouts, total.corrupt_blocks, total.peer_blocks}) {
    EXPECT_GT(count, 0);
  }
}

}  // namespace
}  // namespace reckv
