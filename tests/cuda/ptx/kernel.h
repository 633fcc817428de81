// Interprets the PTX that nvcc has emitted for a kernel, on the simulator's threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"
#include "tests/cuda/ptx/instructions.h"

namespace reckv::ptx {

// The text of each kernel of a PTX file, by its mangled name.
std::map<std::string, std::string> SplitKernels(std::string_view ptx);

class Kernel {
 public:
  // Fails on any instruction, directive or operand that it does not know, whether or not it would
  // run.
  static Result<Kernel> Parse(std::string_view text);

  // Runs the simulator's current thread to its end.
  void Run(std::span<const std::byte> argument) const;

 private:
  Status AddLine(std::string_view line);
  Status AddOperand(std::string_view word, Instruction& instruction);
  Result<uint32_t> SlotOf(std::string_view word);

  std::vector<Instruction> code_;
  // Registers, constants and labels each have a slot.
  std::map<std::string, uint32_t, std::less<>> slots_;
  std::vector<uint64_t> initial_values_;
  // These registers are declared within the current braces, and hide any others of their names.
  std::set<std::string, std::less<>> inner_registers_;
  size_t argument_bytes_ = 0;
};

}  // namespace reckv::ptx
