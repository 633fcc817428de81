// What `rank`, `prefetch` and `forget` share: their lines, and the models that those name.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "cli/commands/request_line.h"
#include "serving/server/service.h"

namespace reckv::tools {

using Lines = std::span<const std::string_view>;

// The most that a parsed line or request holds besides its ids, with its vectors' room to grow.
inline constexpr uint64_t kBytesPerRequest = 2 * kKiB;

// The most that parsing one line after another takes, if `max_requests` of them are kept.
uint64_t ParsingBytes(Lines lines, size_t max_requests);
// A line may name its op, if that is the model's.
Result<RequestLine> ParseLine(std::string_view text, const std::optional<std::string>& op);

// Gives the tensor `answer`, whose strings `append` adds to it in place, one for each index.
std::vector<serving::Tensor> AnswerTensor(size_t count, size_t max_bytes,
                                          absl::FunctionRef<void(size_t, std::string&)> append);

// Looks each model up only once for a call, so that all its lines see the same versions.
class CalledModels {
 public:
  using Found = std::variant<serving::SharedLineup, serving::Error>;

  CalledModels(const serving::Service& service, std::string version)
      : service_(service), version_(std::move(version)) {}

  // Without a `name` it finds the default model.
  const Found& Find(const std::optional<std::string>& name);

 private:
  const serving::Service& service_;
  const std::string version_;
  std::map<std::optional<std::string>, Found> found_;
};

}  // namespace reckv::tools
