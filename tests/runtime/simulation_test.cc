// Random operations on the real runtime, over a machine that misbehaves, against a plain model.
// A third of the machines are sound. On those nothing may fail or time out, and nobody may be late.
//
// RECKV_SIM_SEED replays one seed. RECKV_SIM_SEEDS runs more of them than the everyday 40.
#include <list>
#include <map>
#include <set>

#include "storage/ssd/ssd_format.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kOperationsPerSeed = 2000;
constexpr int kUsers = 6;
constexpr UserId kSharedPrefixUser = 100;  // Odd users' histories begin as this one's does.

// The bounds that the README states, and what the fake clock adds to any call.
constexpr Duration kLeastPatience = milliseconds(2);
constexpr Duration kLongestWriteBack = milliseconds(50);
constexpr Duration kSlack = milliseconds(3);
// At this cost, loading wins on every sound machine.
constexpr double kDearSecondsPerToken = 1;

struct Coverage {
  CacheStats stats;
  uint64_t decoded_tokens = 0;
  uint64_t restored_tokens = 0;
  uint64_t refused_commits = 0;
  uint64_t interleavings = 0;
  uint64_t interruptions = 0;
  uint64_t spare_loads = 0;
  uint64_t former_names = 0;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Coverage& coverage)
      : seed_(seed), coverage_(coverage), machine_(seed, 1 + static_cast<int>(seed % 3 == 0)) {
    layout_ = {Pick(1, 4), 1, Pick(0, 5) == 0 ? 2048 : 8 * Pick(1, 20), DType::kFp32, "toy"};
    options_.page_size = Pick(2, 8);
    options_.prefix_cache_min_tokens = Pick(0, 1) * Pick(0, 12);
    options_.restore = static_cast<Restore>(Pick(0, 1));
    options_.eviction = static_cast<Eviction>(Pick(0, 1));
    options_.offload_codec = static_cast<OffloadCodec>(std::max(Pick(-2, 4), 0));
    options_.offload_codec = std::min(options_.offload_codec, OffloadCodec::kInputs);
    layout_.inputs.width = layout_.head_dim;
    options_.load_timeout_ms = 300;
    options_.share_prefixes = seed % 2 == 0;
    if (Pick(0, 2) == 0) options_.remote_url = "redis://store.invalid";
    for (int i = Pick(1, 2); i > 0; --i) {
      folders_.push_back(folder_.path() / std::to_string(i));
      options_.ssd_cache_dir += folders_.back().string() + ";";
    }
    image_ = GeometryOf(Must(ShapeOf(options_, layout_))).image;
    // On a slow disk, or under a tight limit, a queue of some ten blocks outlasts the timeout.
    const auto block_bytes = static_cast<double>(image_.image_bytes());
    if (Pick(0, 2) == 0) machine_.disk_bytes_per_second = block_bytes / 25e-3;
    if (Pick(0, 2) == 0)
      options_.ssd_read_mb_per_s = block_bytes / kMiB * (Pick(0, 1) == 0 ? 50 : 2000);
    machine_.longest_look = microseconds(Pick(1, 200));
    machine_.copies_with_cpu = Pick(0, 1) == 0;
    machine_.blocks_per_yield = Pick(0, 1) == 0 ? 256 : Pick(1, 8);
    if (seed % 2 == 1) machine_.topology = {{{.id = 0}, {.id = 1}}};
    hostile_ = Pick(0, 2) > 0;
    if (hostile_) {
      InjectFaults(true);
      machine_.device_failure_chance = Pick(0, 1) * 0.01;
      machine_.peer_failure_chance = Pick(0, 1) * 0.2;
    }
    for (FakeStream*& stream : streams_) stream = machine_.NewStream();
    Open();
  }

  ~Simulation() {
    machine_.in_driver = nullptr;
    passes_.clear();
    machine_.Unhang();
    InjectFaults(false);
  }

  void Run() {
    for (int i = 0; i < kOperationsPerSeed; ++i) {
      Require(Timed([&] { Operate(); }) < std::chrono::minutes(3), "an operation hung");
    }
    Close(/*crash=*/false);
  }

 private:
  struct OpenPass {
    ToyPass toy;
    BeginOptions begin;
    bool careless = false;
    bool of_other_version = false;
    bool misbehaved = false;
    std::set<UserId> forgotten;  // Since it arrived.
    Duration waited{};           // For layers, since its plan was made.
  };

  static void Require(bool holds, const std::string& otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
  }
  // For hooks, through which no exception may pass.
  void Fail(const char* what) const {
    std::cerr << what << "; replay with RECKV_SIM_SEED=" << seed_ << '\n';
    std::_Exit(1);
  }
  int Pick(int low, int high) {
    return std::uniform_int_distribution(low, high)(machine_.random());
  }
  template <typename Choices>
  auto PickOneOf(Choices& choices) {
    return std::next(choices.begin(), Pick(0, static_cast<int>(choices.size()) - 1));
  }

  // How long `call` took, but for when the process was stopped or another thread had the core.
  template <typename Call>
  Duration Timed(const Call& call) {
    const auto own_time = [&] { return machine_.now() - machine_.stopped - others_time_; };
    const Time began = own_time();
    call();
    return own_time() - began;
  }

  bool IsLossy() const { return RoundingOf(options_.offload_codec) != OffloadCodec::kNone; }

  void InjectFaults(bool on) {
    machine_.disk_fault = nullptr;
    machine_.remote_fault = nullptr;
    if (!on || !hostile_) return;
    machine_.disk_fault = [this](int, const IoRequest& request) { return PickFault(request.op); };
    machine_.remote_fault = [this](const RemoteRequest& request) {
      const bool reads = request.op == RemoteRequest::Op::kRead;
      return machine_.Chance(0.3) ? PickFault(reads ? IoOp::kRead : IoOp::kWrite) : DiskFault{};
    };
  }

  DiskFault PickFault(IoOp op) {
    if (!machine_.Chance(op == IoOp::kRead ? 0.1 : 0.02)) return {};
    const auto kind = static_cast<DiskFault::Kind>(Pick(DiskFault::kError, DiskFault::kHang));
    // A disk that lies about a write can also keep what Forget overwrote.
    if (kind == DiskFault::kTorn && op == IoOp::kWrite && !lying_) return {};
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
    KvLayout named = layout_;
    if (renamed_) named.model_version = "renamed";
    cache_ = Must(CacheCore::Open(options_, named, machine_.platform()));
    named.model_version = "other";
    other_version_ = Must(cache_->Share(named));
    // Another thread collects what has finished while this one polls.
    machine_.in_driver = [this] {
      if (Pick(0, 15) == 0) others_time_ += Timed([&] { PollAlone(); });
    };
  }

  void PollAlone() {
    const auto yielding = std::exchange(machine_.while_yielding, nullptr);
    cache_->Stats();
    machine_.while_yielding = yielding;
  }

  void Close(bool crash) {
    machine_.in_driver = nullptr;
    passes_.clear();
    queued_.clear();
    if (crash) {
      machine_.Crash();
    } else {
      InjectFaults(false);
      machine_.Unhang();
      machine_.StopProcess({});
      machine_.Run(seconds(10));
      const CacheStats stats = cache_->Stats();
      Require(stats.leased_blocks + stats.pinned_blocks == 0, "a lease was left");
      CheckSound();
      CacheStats& total = coverage_.stats;
      total.tokens += stats.tokens;
      total.replans += stats.replans;
      total.load_timeouts += stats.load_timeouts;
      total.corrupt_blocks += stats.corrupt_blocks;
      total.peer_blocks += stats.peer_blocks;
      if (IsLossy()) coverage_.decoded_tokens += stats.tokens.ssd;
      if (StoresInputs(cache_->offload_codec())) coverage_.restored_tokens += stats.tokens.ssd;
    }
    InjectFaults(false);
    other_version_.reset();
    cache_.reset();
    InjectFaults(true);
    machine_.Reboot();
  }

  void CheckSound() {
    const CacheStats stats = cache_->Stats();
    if (hostile_) return;
    Require(stats.load_timeouts + stats.remote_servers_down == 0, "a sound machine had a timeout");
    Require(stats.io_errors + stats.corrupt_blocks + stats.remote_errors == 0,
            "a sound machine had a fault");
  }

  void Damage() {
    const auto file = *PickOneOf(folders_) / (Pick(0, 1) == 0 ? kIndexFileName : kDataFileName);
    const int offset = Pick(0, static_cast<int>(std::filesystem::file_size(file)));
    if (Pick(0, 3) == 0) return std::filesystem::resize_file(file, offset);
    std::fstream(file, std::ios::in | std::ios::out).seekp(offset).put('!');
  }

  void Operate() {
    const int choice = Pick(0, 999);
    const UserId user = Pick(0, kUsers - 1);
    if (choice < 560 && !passes_.empty()) {
      const auto pass = PickOneOf(passes_);
      if (choice < 20 || !Advance(*pass)) passes_.erase(pass);
    } else if (choice < 750) {
      if (passes_.size() < 4) Begin();
    } else if (choice < 880) {
      machine_.Run(Pick(0, 50) == 0 ? seconds(1) : microseconds(Pick(1, 500)));
    } else if (choice < 886) {
      machine_.StopProcess(seconds(Pick(1, 30)), /*looks=*/Pick(0, 300));
    } else if (choice < 910) {
      Prefetch(PickHistory());
    } else if (choice < 965) {
      const auto tier = static_cast<Tier>(Pick(0, 10) / 5);
      Settled(cache_->Evict(tier, Pick(0, 2) == 0 ? std::nullopt : std::optional(user)));
    } else if (choice < 974) {
      Settled(cache_->Flush());
    } else if (choice < 975) {
      FlushInARush();
    } else if (choice < 983) {
      Forget(user);
    } else if (choice < 987) {
      RemovingMeanwhile([&] { (Pick(0, 1) == 0 ? cache_ : other_version_)->Retire(); });
    } else if (choice < 996) {
      machine_.Unhang();
    } else {
      if (!hostile_) CheckSound();
      Close(/*crash=*/Pick(0, 1) == 0);
      if (hostile_ && Pick(0, 1) == 0) Damage();
      renamed_ |= Pick(0, 3) == 0;
      Open();
      CheckForgotten();
    }
  }

  bool Settled(const Status& status) const {
    Require(hostile_ || status.ok(), status.message());
    return status.ok();
  }

  void Prefetch(const ToyHistory& history) {
    if (!renamed_) return cache_->Prefetch({history.user, history.tokens});
    const ToyHistory renamed = Renamed(history);
    History named = WithFormerName(renamed, layout_.model_version);
    named.former = [this, former = named.former] {
      ++coverage_.former_names;
      return former();
    };
    cache_->Prefetch(named);
  }

  // A pass for `cache_`.
  ToyPass PassOf(std::vector<ToyHistory> batch, FakeStream* stream = nullptr) const {
    ToyPass pass(layout_, std::move(batch), stream);
    if (renamed_) pass.Rename();
    return pass;
  }

  // Flushes while other callers keep asking for blocks, and giving up before they have come.
  void FlushInARush() {
    passes_.clear();
    Settled(cache_->Flush());
    for (const Tier tier : {Tier::kGpu, Tier::kCpu}) Settled(cache_->Evict(tier));
    std::list<ToyPass> rush;
    Time next;
    const Time hung_at = machine_.now() + std::chrono::minutes(10);
    machine_.while_waiting = [&] {
      if (machine_.now() < next) return;
      if (machine_.now() > hung_at) Fail("Flush starved");
      next = machine_.now() + milliseconds(5);
      ToyPass pass = PassOf({PickHistory()});
      if (pass.Begin(*cache_, {.max_wait = milliseconds(0)}).ok() && pass.step().plan().loading) {
        rush.push_back(std::move(pass));
      }
      if (rush.size() > 2) rush.pop_front();
    };
    for (int i = 0; i < 3; ++i) Prefetch(PickHistory());
    Settled(cache_->Flush());
    machine_.while_waiting = nullptr;
  }

  OpenPass NewRequest() {
    std::vector<ToyHistory> batch(Pick(1, 2));
    for (ToyHistory& history : batch) history = PickHistory();
    const bool other = Pick(0, 5) == 0;
    FakeStream* const stream = *PickOneOf(streams_);
    OpenPass pass = {
        .toy = other ? ToyPass(other_version_->layout(), batch, stream) : PassOf(batch, stream),
        .begin = {.prefix_only = Pick(0, 4) == 0, .spare = Pick(0, 3) == 0},
        .careless = Pick(0, 5) == 0,
        .of_other_version = other};
    if (IsLossy()) pass.toy.SuitCodecs();
    if (const int cost = Pick(-30, 50); cost >= 0 && !pass.begin.spare) {
      pass.begin.cost = {.seconds_per_token = cost > 40 ? kDearSecondsPerToken : 1e-6 * cost};
    }
    if (!pass.begin.cost || Pick(0, 3) == 0) pass.begin.max_wait = milliseconds(Pick(0, 20));
    if (Pick(0, 1) == 0) pass.begin.device = Pick(0, machine_.gpu_count() - 1);
    return pass;
  }

  static Duration UncachedTime(const OpenPass& pass) {
    double total = 0;
    for (const ToyHistory& history : pass.toy.batch()) {
      total += pass.begin.cost->Seconds({0, static_cast<int32_t>(history.tokens.size())});
    }
    return FromSeconds(total);
  }

  // Some requests spend a while in their caller's queue first.
  void Begin() {
    queued_.push_back(NewRequest());
    if (queued_.size() < 3 && Pick(0, 9) == 0) {
      queued_.back().begin.arrived = machine_.now();
      return;
    }
    const auto request = Pick(0, 1) == 0 ? queued_.begin() : std::prev(queued_.end());
    if (TryBegin(*request)) {
      passes_.splice(passes_.end(), queued_, request);
    } else {
      queued_.erase(request);
    }
    std::erase_if(queued_, [](const OpenPass& pass) { return !pass.begin.arrived; });
  }

  bool TryBegin(OpenPass& pass) {
    const CacheStats before = cache_->Stats();
    const int steps_ahead = std::max(static_cast<int>(passes_.size()), 1);
    bool interleaved = false;
    machine_.while_waiting = [&] {
      if (Pick(0, 3) > 0 || std::exchange(interleaved, true)) return;
      const auto yielding = std::exchange(machine_.while_yielding, nullptr);
      others_time_ += Timed([&] { Interleave(pass); });
      machine_.while_yielding = yielding;
    };
    Status status;
    bool forgot = false;
    const Duration took = Timed([&] {
      forgot = RemovingMeanwhile([&] {
        status = pass.toy.Begin(pass.of_other_version ? *other_version_ : *cache_, pass.begin);
      });
      interleaved |= forgot;
    });
    machine_.while_waiting = nullptr;
    Require(status.ok() || status.code() == StatusCode::kResourceExhausted, status.message());

    if (!hostile_) {
      const bool asks = !options_.remote_url.empty();
      const Duration bound =
          (pass.begin.max_wait ? *pass.begin.max_wait
                               : std::max((interleaved ? 2 : 1) * steps_ahead * UncachedTime(pass),
                                          kLongestWriteBack)) +
          (asks ? Duration(milliseconds(10)) : Duration());
      Require(took <= bound + kSlack, "Begin waited past its bound");
      const bool dear =
          pass.begin.cost && pass.begin.cost->seconds_per_token == kDearSecondsPerToken;
      Require(!dear || interleaved ||
                  cache_->Stats().blocks_recomputed_by_choice == before.blocks_recomputed_by_choice,
              "the planner shunned a sound link");
    }
    if (!status.ok()) return false;
    Require(!pass.begin.device ||
                std::cmp_equal(*pass.begin.device, pass.toy.step().pool().cuda_device),
            "a step is not on the device that it named");
    coverage_.spare_loads += pass.begin.spare && pass.toy.step().plan().loading ? 1 : 0;
    ForEachBlock(pass, [&](UserId user, const std::vector<uint64_t>& prefix, Source source) {
      const std::set<UserId>& writers = writers_[prefix];
      const bool written = options_.share_prefixes ? !writers.empty() : writers.contains(user);
      // It may have leased the block before another thread's Forget.
      Require(source == Source::kCompute || written || forgot,
              "a block was served that was not the user's to have, or that was forgotten");
    });
    return true;
  }

  // Runs `call`. Whenever that lets go of the lock in mid-loop, another thread may evict or forget,
  // or take pages. True if one did.
  template <typename Call>
  bool RemovingMeanwhile(const Call& call) {
    bool removed = false;
    std::optional<ToyPass> rival;
    machine_.while_yielding = [&] {
      if (Pick(0, 19) > 0 || std::exchange(removed, true)) return;
      const auto waiting = std::exchange(machine_.while_waiting, nullptr);
      others_time_ += Timed([&] {
        if (const int choice = Pick(0, 3); choice == 0) {
          Forget(Pick(0, kUsers - 1));
        } else if (choice == 1) {
          static_cast<void>(
              rival.emplace(PassOf({PickHistory()})).Begin(*cache_, {.max_wait = milliseconds(0)}));
        } else {
          Settled(cache_->Evict(static_cast<Tier>(Pick(0, 2))));
        }
      });
      machine_.while_waiting = waiting;
    };
    call();
    machine_.while_yielding = nullptr;
    coverage_.interruptions += removed ? 1 : 0;
    return removed;
  }

  // What other threads do while a Begin waits.
  void Interleave(const OpenPass& waiting) {
    size_t waiting_pages = 0;
    for (const ToyHistory& history : waiting.toy.batch())
      waiting_pages += DivCeil<size_t>(history.tokens.size(), options_.page_size);
    ++coverage_.interleavings;
    // Without a remote tier it can only be waiting for room, which nobody may take from it.
    if (options_.remote_url.empty()) {
      Require(!waiting.begin.spare, "a spare step waited for room");
      const size_t spare =
          cache_->Stats().capacity_blocks.gpu / machine_.gpu_count() - waiting_pages;
      ToyPass newcomer(layout_, {HistoryOf(0, spare * options_.page_size + 1)});
      Require(!newcomer.Begin(*cache_, {.max_wait = milliseconds(0)}).ok(),
              "a step took the room of one that was waiting");
      Require(!PassOf({PickHistory()}).Begin(*cache_, {.spare = true}).ok(),
              "a spare step began while another was waiting");
    }
    if (Pick(0, 1) == 0) Forget(Pick(0, kUsers - 1));
    if (Pick(0, 1) == 0) passes_.clear();
  }

  // False once the pass is over.
  bool Advance(OpenPass& pass) {
    if (pass.toy.ran_all_layers()) {
      Commit(pass);
      return false;
    }
    if (pass.careless && pass.toy.step().plan().loading && Pick(0, 9) == 0) {
      // It has written the layer or not; the cache cannot know.
      pass.toy.SkipLayer();
      pass.misbehaved = true;
      return true;
    }
    const int replans = pass.toy.replans();
    Status status;
    machine_.ResetIdle();
    pass.waited += Timed(
        [&] { status = pass.careless ? pass.toy.RunLayerCarelessly() : pass.toy.RunLayer(); });
    if (pass.misbehaved) return true;
    Require(status.ok() || status.code() == StatusCode::kResourceExhausted, status.message());
    Require(pass.toy.replans() <= 2, "a third replan");
    for (const std::vector<TokenRange>& ranges : pass.toy.step().plan().compute) {
      Require(!pass.begin.prefix_only || ranges.size() <= 1, "a prefix has a hole");
    }
    const bool replanned = !status.ok() || pass.toy.replans() > replans;
    pass.misbehaved |= pass.careless && replanned;
    if (!hostile_) CheckPunctual(pass, replanned);
    return status.ok();
  }

  void CheckPunctual(const OpenPass& pass, bool replanned) const {
    // Only a read limit, or a replan's wait for room, leaves a waiting step's machine idle.
    const double limit = options_.ssd_read_mb_per_s * kMiB;
    const Duration pacing =
        FromSeconds(limit > 0 ? static_cast<double>(image_.image_bytes()) / limit : 0);
    Require(replanned || machine_.longest_idle <= pacing + kSlack,
            "a step waited while nothing was being done");
    if (options_.restore != Restore::kAuto || !pass.begin.cost || pass.begin.max_wait) return;
    // The planned wait and the overrun are each less than computing everything, as is a wait for
    // room after that.
    Require(pass.waited <= (replanned || pass.toy.replans() > 0 ? 3 : 2) *
                                   std::max(UncachedTime(pass), kLeastPatience) +
                               kSlack * layout_.num_layers,
            "a step waited for its layers past its bound");
  }

  void Commit(OpenPass& pass) {
    // First, since another thread may look at the tiers before Commit has returned.
    ForEachBlock(pass, [&](UserId user, const std::vector<uint64_t>& prefix, Source source) {
      if (pass.misbehaved || source != Source::kCompute || pass.forgotten.contains(user)) return;
      writers_[prefix].insert(user);
      erased_.erase(user);
    });
    Status committed;
    const uint64_t requests = cache_->Stats().requests;
    RemovingMeanwhile([&] { committed = pass.toy.Finish(); });
    Require(!pass.begin.spare || cache_->Stats().requests == requests,
            "a spare step counted as a request");
    if (!pass.misbehaved) return Must(committed);
    ++coverage_.refused_commits;
    Require(!committed.ok(), "a careless caller could commit");
  }

  template <typename Visit>
  void ForEachBlock(OpenPass& open, Visit visit) {
    ToyPass& pass = open.toy;
    const Plan& plan = pass.step().plan();
    for (size_t h = 0; h < pass.batch().size(); ++h) {
      const auto& [user, tokens] = pass.batch()[h];
      for (size_t i = 0; i < tokens.size() / options_.page_size; ++i) {
        std::vector prefix(tokens.begin(), tokens.begin() + (i + 1) * options_.page_size);
        prefix.push_back(open.of_other_version ? 1 : 0);
        visit(user, prefix, plan.sources[plan.kv_indptr[h] + i]);
      }
    }
  }

  void Forget(UserId user) {
    for (std::list<OpenPass>* requests : {&queued_, &passes_}) {
      for (OpenPass& pass : *requests) pass.forgotten.insert(user);
    }
    // Meanwhile the user's blocks are wanted, which moves them between the tiers being searched.
    const ToyHistory wanted = HistoryOf(user, 8 * options_.page_size);
    std::optional<ToyPass> loading;
    const auto yielding = std::exchange(machine_.while_yielding, [&] {
      Prefetch(wanted);
      if (!loading && Pick(0, 9) == 0) {
        static_cast<void>(
            loading.emplace(PassOf({wanted})).Begin(*cache_, {.max_wait = milliseconds(0)}));
      }
    });
    const Status forgotten = cache_->Forget(user);
    machine_.while_yielding = yielding;
    if (!Settled(forgotten) || lying_) return;
    for (auto& [prefix, writers] : writers_) writers.erase(user);
    if (user % 2 == 0) erased_.insert(user);
    CheckForgotten();
  }

  void CheckForgotten() const {
    for (const UserId user : erased_) {
      for (const std::filesystem::path& folder : folders_) {
        Require(!HasBytesOf(folder, user), "a forgotten user's bytes are on disk");
      }
      for (const auto& [key, value] : machine_.remote_values) {
        const std::optional<BlockInfo> info = image_.ReadHeader(value.data());
        Require(!info || info->owner != user, "a forgotten user's block is in the remote store");
      }
    }
  }

  const uint64_t seed_;
  Coverage& coverage_;
  TempFolder folder_;
  FakeMachine machine_;
  const bool lying_ = Pick(0, 3) == 0;
  bool hostile_ = false;
  KvLayout layout_;
  Options options_;
  ImageLayout image_{1, 1, 0};
  std::vector<std::filesystem::path> folders_;
  std::array<FakeStream*, 3> streams_{};
  std::optional<KvCache> cache_;
  std::optional<KvCache> other_version_;
  bool renamed_ = false;  // Since some restart, `cache_` has had other names for the same K and V.
  std::list<OpenPass> queued_;  // They have arrived, and Begin has not returned.
  std::list<OpenPass> passes_;
  Duration others_time_{};

  // The model: who may own the block that ends each prefix in each version, and whose bytes must be
  // nowhere.
  std::map<std::vector<uint64_t>, std::set<UserId>> writers_;
  std::set<UserId> erased_;
};

TEST(SimulationTest, NoWrongByteNoLatenessAndNoLeaseLeft) {
  const char* const one = std::getenv("RECKV_SIM_SEED");
  const char* const many = std::getenv("RECKV_SIM_SEEDS");
  const uint64_t first = one != nullptr ? std::stoull(one) : 0;
  const uint64_t seeds = one != nullptr ? 1 : many != nullptr ? std::stoull(many) : 40;
  if (one == nullptr) SetLogSink([](LogLevel, std::string_view) {});

  Coverage coverage;
  for (uint64_t seed = first; seed < first + seeds; ++seed) {
    Simulation simulation(seed, coverage);
    try {
      simulation.Run();
    } catch (const std::exception& error) {
      // The cache may be locked or half-closed, so nothing can be torn down.
      std::cerr << error.what() << "; replay with RECKV_SIM_SEED=" << seed << '\n';
      std::_Exit(1);
    }
  }
  SetLogSink(nullptr);
  const CacheStats& total = coverage.stats;
  std::cout << seeds * kOperationsPerSeed << " operations; " << testing::PrintToString(total.tokens)
            << ", " << total.replans << " replans, " << total.load_timeouts << " timeouts, "
            << total.corrupt_blocks << " corrupt blocks\n";
  if (seeds < 40) return;
  // A simulation that never reaches the hard cases proves nothing.
  EXPECT_THAT((std::array{total.tokens.gpu, total.tokens.cpu, total.tokens.ssd, total.tokens.remote,
                          total.replans, total.load_timeouts, total.corrupt_blocks,
                          total.peer_blocks, coverage.decoded_tokens, coverage.restored_tokens,
                          coverage.refused_commits, coverage.interleavings, coverage.interruptions,
                          coverage.spare_loads, coverage.former_names}),
              testing::Each(testing::Gt(0)));
}

}  // namespace
}  // namespace reckv
