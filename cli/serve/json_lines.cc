#include "cli/serve/json_lines.h"

#include <algorithm>
#include <cstring>

#include "base/quote.h"
#include "base/status.h"

namespace reckv::tools {

uint64_t ParsingBytes(Lines lines, size_t max_requests) {
  constexpr size_t kIdBytesPerLetter = sizeof(int64_t) / 2;
  size_t letters = 0;
  size_t longest = 0;
  size_t objects = 0;
  for (const std::string_view text : lines) {
    letters += text.size();
    objects += std::ranges::count(text, '{');
    longest = std::max(longest, text.size());
  }
  const size_t requests = std::min(objects, max_requests + kMaxBatchRequests);
  return serving::kParsedJsonFactor * longest + kIdBytesPerLetter * letters +
         kBytesPerRequest * (lines.size() + requests);
}

Result<RequestLine> ParseLine(std::string_view text, const std::optional<std::string>& op) {
  RECKV_ASSIGN_OR_RETURN(RequestLine line,
                         ParseRequestLine(text, {op, /*takes_model=*/op != "forget"}));
  if (line.op == op) return line;
  return InvalidArgument("the op is %s; leave it out, and call rank, prefetch or forget",
                         Quote(line.op.value_or("")));
}

std::vector<serving::Tensor> AnswerTensor(size_t count, size_t max_bytes,
                                          absl::FunctionRef<void(size_t, std::string&)> append) {
  std::vector<serving::Tensor> outputs = {{"answer", "BYTES", {static_cast<int64_t>(count), 1}}};
  std::string& bytes = outputs.front().bytes;
  bytes.reserve(max_bytes);
  for (size_t i = 0; i < count; ++i) {
    const size_t start = bytes.append(sizeof(uint32_t), '\0').size();
    append(i, bytes);
    const auto length = static_cast<uint32_t>(bytes.size() - start);
    std::memcpy(&bytes[start - sizeof(length)], &length, sizeof(length));
  }
  return outputs;
}

const CalledModels::Found& CalledModels::Find(const std::optional<std::string>& name) {
  if (const auto known = found_.find(name); known != found_.end()) return known->second;
  Found found = service_.FindForAlias(name, version_);
  // Other lines may call the default model by its name.
  if (const auto* const lineup = std::get_if<serving::SharedLineup>(&found);
      lineup != nullptr && !name)
    found = found_.emplace((*lineup)->newest().info.name, *lineup).first->second;
  return found_.emplace(name, std::move(found)).first->second;
}

}  // namespace reckv::tools
