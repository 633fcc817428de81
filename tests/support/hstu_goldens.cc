#include "tests/support/hstu_goldens.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace reckv {

std::filesystem::path GoldenModelFolder(const std::string& name) {
  const std::filesystem::path extra = RECKV_EXTRA_DATA_DIR;
  if (name != "movielens") return std::filesystem::path(RECKV_TEST_DATA_DIR) / "models" / name;
  return !extra.empty() && exists(extra / "models" / name) ? extra / "models" / name : "";
}

Goldens ReadGoldens(const std::filesystem::path& folder) {
  Goldens goldens;
  std::ifstream file(folder / "golden.jsonl");
  for (std::string line; std::getline(file, line);) {
    const auto golden = nlohmann::json::parse(line);
    const auto& request = golden.at("request");
    const auto ids = [&](const char* key) { return request.value(key, std::vector<int64_t>()); };
    goldens.requests.push_back({request.at("user").get<UserId>(), ids("context"), ids("items"),
                                ids("actions"), ids("candidates")});
    std::vector<double>& logits = goldens.logits.emplace_back();
    for (const auto& candidate : golden.at("logits")) {
      for (const auto& logit : candidate) logits.push_back(logit.get<double>());
    }
  }
  if (goldens.requests.empty()) throw std::runtime_error("no goldens in " + folder.string());
  return goldens;
}

}  // namespace reckv
