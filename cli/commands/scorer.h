// A model and its cache, answering lines of JSON.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "reckv/hstu.h"
#include "reckv/kv_cache.h"
#include "request_line.h"

namespace reckv::tools {

class Scorer {
 public:
  Scorer(Options options, Model model, std::optional<KvCache> cache);

  // One line of JSON, without its newline.
  Result<std::string> AnswerLine(std::string_view text);

  const Options& options() const { return options_; }
  const Model& model() const { return model_; }
  // Null under --no-cache.
  KvCache* cache() { return cache_ ? &*cache_ : nullptr; }
  CacheStats Stats() const { return cache_ ? cache_->Stats() : uncached_stats_; }

 private:
  Result<std::string> AnswerRequests(const RequestLine& line);

  Options options_;
  Model model_;
  std::optional<KvCache> cache_;
  CacheStats uncached_stats_;
};

}  // namespace reckv::tools
