// Makes a system call fail, with a seccomp filter.
#pragma once

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace reckv {

struct CallArgument {
  uint32_t index;
  int value;
};

// From now on `call` fails with `error` on this thread and those that it starts, or only if it has
// the given `argument`.
inline void DenyCall(int call, int error, std::optional<CallArgument> argument = {}) {
  const auto [index, value] = argument.value_or(CallArgument{0, 0});
  const uint32_t argument_offset = offsetof(seccomp_data, args) + index * sizeof(uint64_t);
  std::array<sock_filter, 7> program = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(call), 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument_offset),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, argument ? UINT32_MAX : 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(value), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<uint32_t>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter = {program.size(), program.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

}  // namespace reckv
