// The JSON inside a model's files.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv {

using Json = nlohmann::json;

// Parses one object. Refuses a key given twice, nesting deeper than 8 and more than 2^18 values.
Result<Json> ParseJsonObject(std::string_view text);

// `value` as JSON on one short line, for a message.
std::string Excerpt(const Json& value);

}  // namespace reckv
