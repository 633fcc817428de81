// A copy of the scripts, with stand-ins for the tools that would change the machine.
#include <gmock/gmock.h>

#include "tests/programs/process.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

class ScriptsTest : public testing::Test {
 protected:
  ScriptsTest() {
    fs::create_directories(folder_.path() / "a checkout/build/bin");
    fs::create_directory(folder_.path() / "bin");
    fs::copy(RECKV_SCRIPTS_DIR, folder_.path() / "a checkout/scripts");
    for (const char* tool : {"bin/apt-get", "bin/cmake", "bin/ctest"}) {
      AddProgram(tool, R"(echo "${0##*/} $*")");
    }
    AddProgram("bin/sudo", R"(exec "$@")");
    AddProgram("bin/dpkg-query", R"([ "$3" != "$MISSING" ] && echo install ok installed)");
    AddProgram("a checkout/build/bin/flexkv_bench", R"(ls -d "$2")");
  }

  void AddProgram(const std::string& name, const std::string& body) {
    fs::permissions(folder_.Write(name, "#!/bin/sh\n" + body), fs::perms::owner_all);
  }
  Outcome Run(const std::string& variables, const std::string& script) {
    return Process(folder_,
                   R"(PATH="$PWD/bin:$PATH" )" + variables + " 'a checkout'/scripts/" + script)
        .Finish();
  }

  TempFolder folder_;
};

TEST_F(ScriptsTest, BenchInstallsOnlyWhatIsMissingAndLeavesStdoutToTheProgram) {
  folder_.Write("my model", "");
  const Outcome outcome = Run("MISSING=libhwy-dev", "bench.sh --model-dir 'my model'");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, "my model\n");
  const std::string log = ReadWholeFile(folder_.path() / "a checkout/build/setup.log");
  EXPECT_THAT(log, HasSubstr("install -y --no-install-recommends libhwy-dev\n"));
  EXPECT_THAT(log, HasSubstr("--target flexkv_bench\n"));
}

TEST_F(ScriptsTest, BenchShowsOnlyTheProgressOfABuildUnlessItFails) {
  const std::string build = R"([ "$1" = --build ] || exit 0; seq -f '[%g/200] Compiling' 200;)";
  AddProgram("bin/cmake", build);
  const Outcome quiet = Run("", "bench.sh --model-dir .");
  EXPECT_THAT(quiet.err, HasSubstr("building, step 100 of 200\n"));
  EXPECT_LE(Lines(quiet.err).size(), 6) << quiet.err;

  AddProgram("bin/cmake", build + "echo a.cc: error; exit 1");
  const Outcome failed = Run("", "bench.sh --model-dir .");
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.err, testing::AllOf(HasSubstr("a.cc: error"), HasSubstr("setup.log")));
}

TEST_F(ScriptsTest, BenchBuildsForThisMachineAndTheOtherScriptsForAny) {
  if (fs::exists("/dev/nvidiactl") || fs::exists("/dev/dxg")) GTEST_SKIP() << "there is a GPU";
  const fs::path checkout = fs::canonical(folder_.path() / "a checkout");
  const auto bench_with = [&](const std::string& nvidia_smi) {
    AddProgram("bin/nvidia-smi", nvidia_smi);
    EXPECT_EQ(Run("", "bench.sh --model-dir .").status, 0);
    return ReadWholeFile(checkout / "build/setup.log");
  };
  const auto configured_for = [&](const std::string& machine) {
    folder_.Write("a checkout/build/build.ninja", "");
    folder_.Write("a checkout/build/CMakeCache.txt",
                  "CMAKE_HOME_DIRECTORY:INTERNAL=" + checkout.string() +
                      "\nRECKV_ONLY_FOR:STRING=" + machine + "\n");
  };
  EXPECT_THAT(bench_with("echo No devices were found; exit 6"),
              testing::ContainsRegex("-DRECKV_ONLY_FOR=[A-Za-z0-9]+\n"));
  configured_for("AVX2");
  EXPECT_THAT(bench_with(R"(printf '9.0\n7.5\n8.6\n9.0\n')"),
              testing::ContainsRegex("-DRECKV_ONLY_FOR=[A-Za-z0-9]+;sm_86;sm_90\n"));
  for (const char* script : {"build.sh", "test.sh"}) {
    EXPECT_THAT(Run("RECKV_EXTRA_DATA_DIR=", script).err, HasSubstr("-DRECKV_ONLY_FOR=\n"));
  }
  configured_for("");
  EXPECT_THAT(bench_with("echo 9.0"), Not(HasSubstr("RECKV_ONLY_FOR")));
}

TEST_F(ScriptsTest, TestPassesOnItsArgumentsAndTheDataFolder) {
  const Outcome outcome = Run("RECKV_EXTRA_DATA_DIR=data", "test.sh -R Score");
  EXPECT_THAT(outcome.out, testing::EndsWith(" -R Score\n"));
  EXPECT_THAT(outcome.err, HasSubstr("-DRECKV_EXTRA_DATA_DIR=" +
                                     fs::weakly_canonical(folder_.path() / "data").string()));
  EXPECT_THAT(outcome.err, Not(HasSubstr("apt-get")));
}

TEST_F(ScriptsTest, CompilersFitTheCoresAndTheMemoryOfTheMachineAndOfAContainer) {
  AddProgram("bin/nproc", "echo 64");
  AddProgram("bin/cat", R"(for file; do set -- "$@" ".$file"; shift; done; exec /bin/cat "$@")");
  const auto expect_jobs = [&](int jobs, const fs::path& file, const std::string& line) {
    fs::create_directories(folder_.path() / file.parent_path());
    folder_.Write(file, line + "\n");
    EXPECT_THAT(Run("CMAKE_BUILD_PARALLEL_LEVEL=", "build.sh").err,
                HasSubstr("--parallel " + std::to_string(jobs) + " "))
        << file << ": " << line;
  };
  expect_jobs(64, "proc/meminfo", "MemFree: 1024 kB\nMemAvailable: 268435456 kB");
  expect_jobs(64, "sys/fs/cgroup/cpu.max", "max 100000");
  expect_jobs(64, "sys/fs/cgroup/memory.max", "max");
  expect_jobs(64, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  expect_jobs(16, "proc/meminfo", "MemAvailable: 17000000 kB");
  expect_jobs(8, "sys/fs/cgroup/cpu.max", "400000 50000");
  expect_jobs(3, "sys/fs/cgroup/memory/memory.limit_in_bytes", "3221225472");
  expect_jobs(1, "sys/fs/cgroup/memory.max", "536870912");
}

TEST_F(ScriptsTest, AFailedInstallNamesThePackagesAndStops) {
  AddProgram("bin/apt-get", "exit 100");
  const Outcome outcome = Run("MISSING=g++", "build.sh");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("apt-get install g++\n"));
  EXPECT_THAT(outcome.err, Not(HasSubstr("cmake")));
}

}  // namespace
}  // namespace reckv
