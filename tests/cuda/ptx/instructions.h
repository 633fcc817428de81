// What each PTX instruction does. Only those that the attention kernels use are here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace reckv::ptx {

// The address of a block's shared memory. Not 0, so that a forgotten base shows.
inline constexpr uint64_t kSharedBase = 1024;

// Counts each thread's ld from global memory. cp.async is not among them.
inline int64_t global_loads = 0;

struct Thread {
  // Operands are numbered as they are written, with every list flattened.
  template <typename T>
  T Get(int operand) const {
    T value;
    std::memcpy(&value, &slots[operands[operand]], sizeof(T));
    return value;
  }
  template <typename T>
  void Set(int operand, T value) {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    slots[operands[operand]] = bits;
  }

  std::vector<uint64_t> slots;
  std::span<const std::byte> argument;
  const uint32_t* operands = nullptr;  // The slots of the running instruction.
  size_t next = 0;
  bool ended = false;
};

struct Opcode {
  size_t operands;
  void (*run)(Thread&);
};

struct Instruction {
  void (*run)(Thread&) = nullptr;
  uint32_t guard = 0;
  bool runs_if = true;
  std::vector<uint32_t> operands;
};

// By its whole name, with every qualifier, and " pack" or " unpack" after a mov that has a list.
// Null if unknown.
const Opcode* FindOpcode(const std::string& name);

}  // namespace reckv::ptx
