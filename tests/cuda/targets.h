// Lets one set of tests run on the CPU device, on real GPUs and on simulated ones.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "device/cuda/gpus.h"
#include "reckv/log.h"
#include "tests/support/status.h"

namespace reckv {

struct Target {
  std::string name;
  std::string device;  // The option.
  uint32_t seed = 0;   // Of the simulator's schedule.

  friend void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }
};

// Each test program defines these three.
std::vector<Target> Targets();
void StartTarget(const Target& target);
// Fails the test if it has left something behind.
void FinishTarget();

// Fails on any warning that the test does not take. RecKV works around many faults with just a
// warning, so a test that ignored them could pass on a fallback path.
class TargetTest : public testing::Test {
 protected:
  virtual Target target() const { return {"cuda", "cuda"}; }
  bool on_gpu() const { return target().device != "cpu"; }

  void SetUp() override {
    StartTarget(target());
    SetLogSink([this](LogLevel level, std::string_view line) {
      // Many machines with a GPU forbid io_uring, which has its own tests.
      if (line.ends_with("using a thread pool for SSD I/O")) return;
      const MutexLock lock(mutex_);
      (level == LogLevel::kWarning ? warnings_ : notes_).append(line).append("\n");
    });
    if (!on_gpu()) return;
    const Result<int> gpus = cuda::CountGpus();
    if (!gpus.ok()) GTEST_SKIP() << gpus.status().message();
    if (const Status usable = cuda::CheckGpu(0); !usable.ok()) GTEST_SKIP() << usable.message();
  }

  void TearDown() override {
    EXPECT_EQ(TakeWarnings(), "");
    SetLogSink(nullptr);
    FinishTarget();
  }

  bool HasTwoGpus() const { return on_gpu() && Must(cuda::CountGpus()) >= 2; }

  std::string TakeWarnings() {
    const MutexLock lock(mutex_);
    return std::exchange(warnings_, "");
  }
  std::string TakeNotes() {
    const MutexLock lock(mutex_);
    return std::exchange(notes_, "");
  }

 private:
  Mutex mutex_;
  std::string warnings_ ABSL_GUARDED_BY(mutex_);
  std::string notes_ ABSL_GUARDED_BY(mutex_);
};

// For tests that run once on each of Targets().
class EachTargetTest : public TargetTest, public testing::WithParamInterface<Target> {
 protected:
  Target target() const override { return GetParam(); }
};

}  // namespace reckv
