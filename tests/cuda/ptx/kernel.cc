#include "tests/cuda/ptx/kernel.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "tests/cuda/sim/gpu_memory.h"
#include "tests/cuda/sim/lanes.h"

namespace reckv::ptx {
namespace {

constexpr uint64_t kUnwritten = ~uint64_t{0};  // NaN as a float, and no valid address.

constexpr std::pair<std::string_view, const unsigned*> kSpecialRegisters[] = {
    {"%tid.x", &sim::threadIdx.x}, {"%ctaid.x", &sim::blockIdx.x}, {"%nctaid.x", &sim::gridDim.x}};

std::vector<std::string> Words(std::string_view line) {
  return absl::StrSplit(std::string(line), absl::ByAnyChar(" \t,{};"), absl::SkipEmpty());
}

// Only the place of its braces tells whether a mov joins two registers or splits one.
std::string OpcodeName(const std::string& word, std::string_view line) {
  const size_t brace = line.find('{', line.find(word));
  if (!word.starts_with("mov.") || brace == std::string_view::npos) return word;
  return word + (brace < line.find(',') ? " unpack" : " pack");
}

Result<uint64_t> InitialValue(std::string_view word) {
  const bool numbered = absl::ascii_isdigit(word.back());
  if (word.starts_with('%') &&
      (numbered || std::ranges::count(kSpecialRegisters, word,
                                      [](const auto& special) { return special.first; }) > 0))
    return kUnwritten;
  if (word.starts_with('$')) return kUnwritten;
  if (word.ends_with("_param_0")) return uint64_t{0};
  if (word.ends_with("shared_memoryE")) return kSharedBase;

  const bool hexadecimal = word.starts_with("0f") || word.starts_with("0x");
  const char* const end = word.data() + word.size();
  int64_t value = 0;
  if (std::from_chars(word.data() + (hexadecimal ? 2 : 0), end, value, hexadecimal ? 16 : 10).ptr !=
      end)
    return InvalidArgument("unknown operand %s", std::string(word));
  return static_cast<uint64_t>(value);
}

}  // namespace

std::map<std::string, std::string> SplitKernels(std::string_view ptx) {
  constexpr std::string_view kEntry = ".entry ";
  std::map<std::string, std::string> kernels;
  for (size_t at = 0; (at = ptx.find(kEntry, at)) != std::string_view::npos;) {
    at += kEntry.size();
    const size_t name_end = ptx.find('(', at);
    kernels.emplace(ptx.substr(at, name_end - at),
                    ptx.substr(name_end + 1, ptx.find("\n}\n", at) - name_end));
  }
  return kernels;
}

Result<Kernel> Kernel::Parse(std::string_view text) {
  Kernel kernel;
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos;
       text.remove_prefix(end + 1)) {
    const std::string_view line = text.substr(0, end);
    RECKV_RETURN_IF_ERROR(kernel.AddLine(line.substr(0, line.find("//"))));
  }
  return kernel;
}

Status Kernel::AddLine(std::string_view line) {
  const std::vector<std::string> all_words = Words(line);
  std::span<const std::string> words = all_words;
  if (absl::StripAsciiWhitespace(std::string(line)) == "}") inner_registers_.clear();
  if (words.empty() || words[0] == ")" || words[0] == ".loc" || words[0] == ".pragma" ||
      words[0] == ".maxntid" || words[0] == ".minnctapersm")
    return {};
  if (words[0] == ".reg") {
    if (!words.back().ends_with('>')) inner_registers_.insert(words.back());
    return {};
  }
  if (words[0] == ".param") {
    argument_bytes_ = std::stoul(words.back().substr(words.back().find('[') + 1));
    return {};
  }
  if (words[0].ends_with(':')) {
    RECKV_ASSIGN_OR_RETURN(const uint32_t label, SlotOf(words[0].substr(0, words[0].size() - 1)));
    initial_values_[label] = code_.size();
    return {};
  }

  Instruction instruction;
  const bool guarded = words[0].starts_with('@');
  instruction.runs_if = !words[0].starts_with("@!");
  RECKV_ASSIGN_OR_RETURN(instruction.guard,
                         SlotOf(guarded ? words[0].substr(words[0].find('%')) : "1"));
  words = words.subspan(guarded ? 1 : 0);
  const Opcode* const opcode = FindOpcode(OpcodeName(words[0], line));
  if (opcode == nullptr) {
    return InvalidArgument("unknown instruction %s; add it to tests/cuda/ptx/instructions.cc",
                           words[0]);
  }
  instruction.run = opcode->run;
  for (const std::string& word : words.subspan(1))
    RECKV_RETURN_IF_ERROR(AddOperand(word, instruction));
  if (instruction.operands.size() != opcode->operands)
    return InvalidArgument("%s has %d operands here", words[0], instruction.operands.size());
  code_.push_back(std::move(instruction));
  return {};
}

// An address gives two operands, its base and its offset. So does a result with a predicate.
Status Kernel::AddOperand(std::string_view word, Instruction& instruction) {
  const bool address = word.starts_with('[');
  if (address) word = word.substr(1, word.size() - 2);
  const size_t split = word.find(address ? '+' : '|');
  RECKV_ASSIGN_OR_RETURN(instruction.operands.emplace_back(), SlotOf(word.substr(0, split)));
  if (!address && split == std::string_view::npos) return {};
  RECKV_ASSIGN_OR_RETURN(instruction.operands.emplace_back(),
                         SlotOf(split == std::string_view::npos ? "0" : word.substr(split + 1)));
  return {};
}

Result<uint32_t> Kernel::SlotOf(std::string_view word) {
  const std::string name = (inner_registers_.contains(word) ? "inner " : "") + std::string(word);
  if (const auto known = slots_.find(name); known != slots_.end()) return known->second;
  RECKV_ASSIGN_OR_RETURN(const uint64_t value, name == word ? InitialValue(word) : kUnwritten);
  initial_values_.push_back(value);
  return slots_.emplace(name, initial_values_.size() - 1).first->second;
}

void Kernel::Run(std::span<const std::byte> argument) const {
  sim::Require(argument.size() == argument_bytes_, "the compilers disagree on an argument's size");
  Thread thread = {.slots = initial_values_, .argument = argument};
  for (const auto& [name, value] : kSpecialRegisters) {
    if (const auto slot = slots_.find(name); slot != slots_.end())
      thread.slots[slot->second] = *value;
  }
  while (!thread.ended) {
    sim::Require(thread.next < code_.size(), "a thread ran off the end of its code");
    const Instruction& instruction = code_[thread.next++];
    if ((thread.slots[instruction.guard] != 0) != instruction.runs_if) continue;
    thread.operands = instruction.operands.data();
    instruction.run(thread);
  }
}

}  // namespace reckv::ptx
