// The cache in a child process that is killed, or confined as a container would confine it, and
// what a child gets of its parent's cache.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "tests/support/cache_test.h"
#include "tests/support/deny_call.h"

namespace reckv {
namespace {

class ProcessTest : public CacheTest {
 protected:
  // No cache may be open here: a child would have its memory but not its threads.
  pid_t Spawn(const std::function<void()>& body) {
    const pid_t child = fork();
    if (child != 0) return child;
    try {
      body();
      Close();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(nullptr);
    std::_Exit(HasFailure() ? 1 : 0);
  }
  static int Reap(pid_t child) {
    int status = 0;
    waitpid(child, &status, 0);
    return status;
  }

  void ExpectSsdHit() {
    Place(HistoryOf(1, 320), Tier::kSsd);
    EXPECT_EQ(Serve(HistoryOf(1, 320)), (TokenCounts{.ssd = 320}));
  }
};

TEST_F(ProcessTest, BlockedIoUringFallsBackToThreadsAndSaysSo) {
  for (const int call : {SYS_io_uring_setup, SYS_io_uring_enter}) {
    EXPECT_EQ(Reap(Spawn([&] {
                DenyCall(call, EPERM);
                options.io_engine = IoEngineKind::kIoUring;
                EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "io_engine to auto"));
                options.io_engine = IoEngineKind::kAuto;
                ExpectSsdHit();
                EXPECT_EQ(stats().io_engine, "threads");
                EXPECT_THAT(log, testing::HasSubstr("using a thread pool"));
              })),
              0);
  }
}

TEST_F(ProcessTest, RefusedDirectIoFallsBackAndSaysSo) {
  EXPECT_EQ(Reap(Spawn([&] {
              DenyCall(SYS_fcntl, EINVAL, {{1, F_SETFL}});
              ExpectSsdHit();
              EXPECT_FALSE(stats().direct_io);
              EXPECT_THAT(log, testing::HasSubstr("O_DIRECT"));
            })),
            0);
}

TEST_F(ProcessTest, UnprivilegedUserWithLittleMemlockDoesWithoutRegisteredBuffers) {
  EXPECT_EQ(Reap(Spawn([&] {
              constexpr uid_t kNobody = 65534;
              const rlimit memlock = {256 * kKiB, 256 * kKiB};
              setrlimit(RLIMIT_MEMLOCK, &memlock);  // Fails only if the limit is lower already.
              // By a relative path, since the folders above may be closed to that user.
              std::filesystem::current_path(folder.path());
              options.ssd_cache_dir = ".";
              if (geteuid() == 0) {
                ASSERT_EQ(chown(".", kNobody, kNobody), 0);
                ASSERT_EQ(setuid(kNobody), 0);
              }
              ExpectSsdHit();
              EXPECT_FALSE(stats().registered_buffers);
            })),
            0);
}

TEST_F(ProcessTest, FileSizeLimitIsAnErrorAndNoSignal) {
  EXPECT_EQ(Reap(Spawn([&] {
              rlimit limit{};
              getrlimit(RLIMIT_FSIZE, &limit);
              const rlimit small = {16 * kKiB, limit.rlim_max};
              setrlimit(RLIMIT_FSIZE, &small);
              const auto opened = TryOpen();
              setrlimit(RLIMIT_FSIZE, &limit);  // The test's output may be a file too.
              EXPECT_TRUE(Fails(opened, StatusCode::kInvalidArgument, "ulimit -f"));
            })),
            0);
}

TEST_F(ProcessTest, RefusedFileLocksFallBackAndSaySo) {
  EXPECT_EQ(Reap(Spawn([&] {
              DenyCall(SYS_fcntl, ENOLCK, {{1, F_OFD_SETLK}});
              ExpectSsdHit();
              EXPECT_THAT(log, testing::HasSubstr("does not take file locks"));
              EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "in use"));
            })),
            0);
}

TEST_F(ProcessTest, FoldersShareOneBudgetForRegisteringBuffers) {
  const TempFolder second;
  options.ssd_cache_dir += ";" + second.path().string();
  Platform platform = Must(Platform::For(options));
  std::vector<std::chrono::nanoseconds> budgets;
  platform.open_io_engine = [&](const IoEngineSetup& setup) {
    budgets.push_back(setup.registration_budget);
    return OpenIoEngine(IoEngineKind::kAuto, setup);
  };
  ASSERT_OK(CacheCore::Open(options, layout, std::move(platform)));
  const std::chrono::nanoseconds half = IoEngineSetup().registration_budget / 2;
  EXPECT_THAT(budgets, testing::ElementsAre(half, half));
}

TEST_F(ProcessTest, AForkCopiesNoTierAndAnIdleChildDoesNotKeepTheFolder) {
  Platform platform = Must(Platform::For(options));
  std::span<std::byte> host;
  platform.open_io_engine = [&](const IoEngineSetup& setup) {
    host = setup.buffers.at(0);
    return OpenIoEngine(IoEngineKind::kAuto, setup);
  };
  std::optional<KvCache> parent = Must(CacheCore::Open(options, layout, std::move(platform)));
  const std::vector<History> batch(1);
  std::byte* const pool = Must(parent->Begin(batch)).pool().data;
  host[0] = pool[0] = std::byte{1};

  const pid_t child = fork();
  if (child == 0) {
    raise(SIGSTOP);
    std::_Exit(host[0] == std::byte{0} && pool[0] == std::byte{0} ? 0 : 1);
  }
  ASSERT_EQ(waitpid(child, nullptr, WUNTRACED), child);
  parent.reset();
  EXPECT_OK(TryOpen());
  kill(child, SIGCONT);
  EXPECT_EQ(Reap(child), 0);
}

// RECKV_KILL_ROUNDS asks for more than the everyday few.
TEST_F(ProcessTest, KillAtAnyMomentKeepsWhatWasFlushedAndServesNothingWrong) {
  const char* const asked = std::getenv("RECKV_KILL_ROUNDS");
  const int rounds = asked != nullptr ? std::stoi(asked) : 6;
  constexpr size_t kTokens = 256;
  constexpr int kUsersThatFit = 24;
  Size(32, 32, kUsersThatFit * 8);
  struct Progress {
    std::atomic<UserId> begun;      // Users up to this one may have been written,
    std::atomic<UserId> flushed;    // and up to this one have been.
    std::atomic<UserId> forgotten;  // The last one that Forget returned for.
  };
  void* const memory =
      mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Progress& progress = *new (memory) Progress{};
  std::mt19937 random(1);
  const auto gets_forgotten = [](UserId user) { return user % 7 == 0; };

  for (int round = 0; round < rounds; ++round) {
    const UserId first = progress.begun + 1;
    const pid_t child = Spawn([&] {
      while (true) {
        const UserId user = ++progress.begun;
        Serve(HistoryOf(user, kTokens));
        if (user % 3 == 0 && cache().Flush().ok()) progress.flushed = user;
        if (gets_forgotten(user) && cache().Forget(user).ok()) progress.forgotten = user;
      }
    });
    // One round in four is killed while it opens the folder.
    while (round % 4 != 0 && progress.flushed < first && waitpid(child, nullptr, WNOHANG) == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (round % 4 ? 40'000 : 3'000)));
    kill(child, SIGKILL);
    ASSERT_TRUE(WIFSIGNALED(Reap(child)));

    cache();
    if (progress.forgotten > 0) {
      EXPECT_FALSE(HasBytesOf(folder.path(), progress.forgotten));
    }
    for (UserId user = std::max<UserId>(progress.begun - kUsersThatFit, 1); user <= progress.begun;
         ++user) {
      // Checks every byte, and commits nothing, which would push flushed blocks out.
      ToyPass pass = Begin({HistoryOf(user, kTokens)});
      while (!pass.ran_all_layers()) ASSERT_OK(pass.RunLayer());
      if (user >= first && user <= progress.flushed && user > progress.begun - kUsersThatFit / 2 &&
          !gets_forgotten(user)) {
        EXPECT_EQ(pass.tokens(), (TokenCounts{.ssd = kTokens})) << "round " << round;
      }
    }
    EXPECT_EQ(stats().io_errors, 0);
    Close();
  }
  EXPECT_GT(progress.flushed, 0);
  munmap(memory, sizeof(Progress));
}

}  // namespace
}  // namespace reckv
