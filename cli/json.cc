#include "cli/json.h"

#include <nlohmann/json.hpp>

#include "base/format.h"

namespace reckv::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json ToJson(const BlockCounts& blocks) {
  return {{"gpu", blocks.gpu}, {"cpu", blocks.cpu}, {"ssd", blocks.ssd}};
}

Json ToJson(const OptionInfo& option) {
  return std::visit([](const auto& value) { return Json(value); }, option.value);
}

}  // namespace

std::string StringJson(std::string_view text) { return Dump(text); }

// Part of every answer, so it builds no tree.
std::string TokensJson(const TokenCounts& tokens) {
  return Formatted(R"({"gpu":%d,"cpu":%d,"ssd":%d,"remote":%d,"computed":%d})", tokens.gpu,
                   tokens.cpu, tokens.ssd, tokens.remote, tokens.computed);
}

std::string StatsJson(const CacheStats& stats) {
  Json json = {{"device", stats.device},
               {"io_engine", stats.io_engine},
               {"direct_io", stats.direct_io},
               {"offload_codec", stats.offload_codec},
               {"registered_buffers", stats.registered_buffers},
               {"tokens", Json::parse(TokensJson(stats.tokens))},
               {"blocks", ToJson(stats.blocks)},
               {"capacity_blocks", ToJson(stats.capacity_blocks)},
               {"evicted_blocks", ToJson(stats.evicted_blocks)}};
  for (const auto& [name, value] : stats.Counters()) json[std::string(name)] = value;
  return Dump(json);
}

std::string OptionsJson(const Options& options) {
  Json json;
  for (const OptionInfo& option : DescribeOptions(options)) {
    json[std::string(option.name)] = ToJson(option);
  }
  return Dump(json);
}

std::string OptionsText(const Options& options) {
  std::string text;
  for (const OptionInfo& option : DescribeOptions(options)) {
    if (!text.empty()) text += ' ';
    text += std::string(option.name) + '=' + Dump(ToJson(option));
  }
  return text;
}

}  // namespace reckv::cli
