// A model and its cache, answering lines of JSON.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "reckv/hstu.h"
#include "reckv/kv_cache.h"

namespace reckv::tools {

struct Scorer {
  // Runs a line's requests or its op, and gives one line of JSON without the newline.
  Result<std::string> AnswerLine(std::string_view text);

  Options options;
  Model model;
  std::optional<KvCache> cache;  // There is no cache under --no-cache.
  CacheStats uncached_stats = {.device = model.device(), .io_engine = "none"};
};

}  // namespace reckv::tools
