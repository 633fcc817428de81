// An answer as `reckv score` writes it.
#pragma once

#include <span>
#include <string>

#include "reckv/hstu.h"
#include "request_line.h"

namespace reckv::tools {

// What an answer takes from the way in which its request was written.
struct AnswerForm {
  static AnswerForm Of(const RequestLine& line, size_t index);

  std::string user;
  bool signed_items = false;
  bool user_vector = false;
};

std::string AnswerJson(const AnswerForm& form, const Answer& answer, size_t outputs);
std::string ErrorJson(const Status& error);
// The answer to `forget`, from the count of each of its users.
std::string ErasureJson(std::span<const uint64_t> erased_blocks);

// Rows of `outputs` logits, each in the fewest digits that read back to the same float. JSON has no
// NaN or infinity, so those are null.
std::string LogitsJson(std::span<const float> logits, size_t outputs);

}  // namespace reckv::tools
