#include "base/machine.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/units.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;

// The number that follows the word `label` in a file, or with no label the one that starts it.
std::optional<uint64_t> NumberIn(const fs::path& path, const std::string& label = "") {
  std::ifstream file(path);
  std::string word;
  while (!label.empty() && file >> word && word != label) {
  }
  uint64_t number = 0;
  if (file >> word && absl::SimpleAtoi(word, &number)) return number;
  return std::nullopt;
}

// This process's version 2 control group and its ancestors; the limits of each apply.
std::vector<fs::path> ControlGroups() {
  std::vector<fs::path> groups = {"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    absl::string_view relative = line;
    if (!absl::ConsumePrefix(&relative, "0::/")) continue;
    for (const fs::path& part : fs::path(std::string(relative))) {
      groups.push_back(groups.back() / part);
    }
  }
  return groups;
}

}  // namespace

int UsableCores() {
  cpu_set_t allowed;
  uint64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : std::thread::hardware_concurrency();
  for (const fs::path& group : ControlGroups()) {
    uint64_t quota = 0;
    uint64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period && period > 0) {
      cores = std::min(cores, DivCeil(quota, period));
    }
  }
  return static_cast<int>(std::max<uint64_t>(cores, 1));
}

uint64_t AvailableMemoryBytes() {
  uint64_t available = std::numeric_limits<uint64_t>::max();
  const auto limit_to = [&](std::optional<uint64_t> limit, uint64_t used) {
    if (limit) available = std::min(available, *limit - std::min(*limit, used));
  };
  if (const auto kib = NumberIn("/proc/meminfo", "MemAvailable:")) limit_to(*kib * kKiB, 0);
  // A group's file pages can be reclaimed, so only its anonymous memory counts as used.
  for (const fs::path& group : ControlGroups()) {
    limit_to(NumberIn(group / "memory.max"), NumberIn(group / "memory.stat", "anon").value_or(0));
  }
  const fs::path version_1 = "/sys/fs/cgroup/memory";
  limit_to(NumberIn(version_1 / "memory.limit_in_bytes"),
           NumberIn(version_1 / "memory.stat", "total_rss").value_or(0));
  if (rlimit space{}; getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY) {
    limit_to(space.rlim_cur, NumberIn("/proc/self/status", "VmSize:").value_or(0) * kKiB);
  }
  return available;
}

}  // namespace reckv
