// An answer as `reckv score` writes it.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "reckv/hstu.h"
#include "request_line.h"

namespace reckv::tools {

// The answer to a line of requests, from the outcome of each. It does not read `line.requests`.
// Each answer ends with `more_keys`, which starts with a comma if it is not empty.
void AppendAnswersJson(const RequestLine& line, std::span<const Result<Answer>> answers,
                       size_t outputs, std::string& json, std::string_view more_keys = "");
// The most that the outcome of one request adds to it, besides `more_keys`.
uint64_t MaxJsonBytes(const Result<Answer>& answer);
std::string ErrorJson(const Status& error);
// The answer to `forget`, from the count of each of its users. It ends with `more_keys`.
std::string ErasureJson(std::span<const uint64_t> erased_blocks, std::string_view more_keys = "");

// Rows of `outputs` logits, each in the fewest digits that read back to the same float. JSON has no
// NaN or infinity, so those are null.
void AppendLogitsJson(std::span<const float> logits, size_t outputs, std::string& json);

}  // namespace reckv::tools
