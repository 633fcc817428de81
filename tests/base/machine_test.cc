// Control groups in a made-up /proc and /sys, as the library reads them.
#include "base/machine.h"

#include <gtest/gtest.h>

#include "base/units.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

class ControlGroupTest : public testing::Test {
 protected:
  ControlGroupTest() { Append("proc/self/mountinfo", "20 1 8:1 / / rw - ext4 /dev/sda1 rw"); }

  void Append(const std::string& file, const std::string& line) {
    std::filesystem::create_directories((root.path() / file).parent_path());
    std::ofstream(root.path() / file, std::ios::app) << line << '\n';
  }
  // Version 2 has no controllers.
  void Join(const std::string& controllers, const std::string& group, const std::string& top,
            const std::string& mount_point) {
    Append("proc/self/cgroup", (controllers.empty() ? "0:" : "3:") + controllers + ":" + group);
    Append("proc/self/mountinfo",
           "30 20 0:9 " + top + " " + mount_point + " rw shared:5 - " +
               (controllers.empty() ? "cgroup2 cgroup2 rw" : "cgroup cgroup rw," + controllers));
  }
  void SetQuota(const std::string& group, const std::string& quota_us) {
    Append(group + "/cpu.cfs_quota_us", quota_us);
    Append(group + "/cpu.cfs_period_us", "100000");
  }

  void ExpectCores(std::optional<uint64_t> cores) { EXPECT_EQ(GroupCores(root.path()), cores); }

  TempFolder root;
};

TEST_F(ControlGroupTest, NoGroupsNoLimit) {
  ExpectCores(std::nullopt);
  EXPECT_EQ(GroupFreeBytes(root.path()), std::nullopt);
}

TEST_F(ControlGroupTest, Version1TakesTheTightestAncestorAndRoundsUp) {
  Join("cpuset", "/other", "/", "/sys/fs/cgroup/cpuset");
  Join("cpu,cpuacct", "/pods/one/box", "/", "/sys/fs/cgroup/cpu,cpuacct");
  Join("", "/", "/", "/sys/fs/cgroup/unified");
  SetQuota("sys/fs/cgroup/cpu,cpuacct", "-1");
  SetQuota("sys/fs/cgroup/cpu,cpuacct/other", "100000");
  SetQuota("sys/fs/cgroup/cpu,cpuacct/pods", "-1");
  ExpectCores(std::nullopt);
  SetQuota("sys/fs/cgroup/cpu,cpuacct/pods/one/box", "800000");
  ExpectCores(8);
  SetQuota("sys/fs/cgroup/cpu,cpuacct/pods/one", "250000");
  ExpectCores(3);
}

TEST_F(ControlGroupTest, Version1InAContainerWhoseMountStartsAtItsOwnGroup) {
  Join("cpuacct,cpu", R"(/my\x2dbox/inner)", R"(/my\134x2dbox)", R"(/control\040groups)");
  SetQuota("control groups", "400000");
  ExpectCores(4);
  SetQuota("control groups/inner", "50000");
  ExpectCores(1);
}

TEST_F(ControlGroupTest, AMountOfSomeOtherGroupDoesNotCount) {
  Join("cpu", "/box2", "/box", "/mnt");
  SetQuota("mnt", "100000");
  ExpectCores(std::nullopt);
}

TEST_F(ControlGroupTest, Version2TakesTheTightestAncestor) {
  Join("", "/slice/box", "/", "/sys/fs/cgroup");
  Append("sys/fs/cgroup/slice/box/cpu.max", "max 100000");
  ExpectCores(std::nullopt);
  Append("sys/fs/cgroup/slice/cpu.max", "100000 50000");
  ExpectCores(2);
}

TEST_F(ControlGroupTest, MemoryLimitsOfNestedGroupsCountInBothVersions) {
  Join("memory", "/pods/box", "/", "/sys/fs/cgroup/memory");
  Append("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  Append("sys/fs/cgroup/memory/pods/memory.limit_in_bytes", std::to_string(8 * kGiB));
  Append("sys/fs/cgroup/memory/pods/memory.stat", "rss 0\ntotal_rss " + std::to_string(kGiB));
  EXPECT_EQ(GroupFreeBytes(root.path()), 7 * kGiB);

  Join("", "/box", "/", "/sys/fs/cgroup/unified");
  Append("sys/fs/cgroup/unified/box/memory.max", std::to_string(3 * kGiB));
  Append("sys/fs/cgroup/unified/box/memory.stat", "anon " + std::to_string(kGiB));
  EXPECT_EQ(GroupFreeBytes(root.path()), 2 * kGiB);
}

}  // namespace
}  // namespace reckv
