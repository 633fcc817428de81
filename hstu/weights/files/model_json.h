// The JSON inside a model's files.
#pragma once

#include "base/json.h"
#include "base/status.h"

namespace reckv {

inline Result<JsonDocument> ParseModelJson(std::string_view text) {
  Result<JsonDocument> json =
      JsonDocument::Parse(text, {.remedy = "correct it, or export the model again",
                                 .max_depth = 8,
                                 .max_values = size_t{1} << 18,
                                 .allow_comments = true,
                                 .allow_repeated_keys = false});
  if (!json.ok() || json->root().is_object()) return json;
  return InvalidArgument("holds %s, not a JSON object", json->root().Excerpt());
}

}  // namespace reckv
