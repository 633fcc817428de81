#include "cli/serve/json_models.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/bad_alloc.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/commands/answer_json.h"
#include "serving/server/submission.h"

namespace reckv::tools {
namespace {

using Lines = std::span<const std::string_view>;
using serving::Call;
using serving::ModelLease;
using serving::Submission;
using serving::Tensor;

// The most that a parsed line or request holds besides its ids, with its vectors' room to grow.
constexpr uint64_t kBytesPerRequest = 2 * kKiB;
// What a user who is being forgotten takes, here and in the caches.
constexpr uint64_t kBytesPerErasure = 128;

// Gives the tensor `answer`, whose strings `append` adds to it in place, one for each index.
std::vector<Tensor> AnswerTensor(size_t count, size_t max_bytes,
                                 absl::FunctionRef<void(size_t, std::string&)> append) {
  std::vector<Tensor> outputs = {{"answer", "BYTES", {static_cast<int64_t>(count), 1}}};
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

// The most that parsing one line after another takes, if `max_requests` of them are kept.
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

// A line may name its op, if that is the model's.
Result<RequestLine> Parse(std::string_view text, const std::optional<std::string>& op) {
  RECKV_ASSIGN_OR_RETURN(RequestLine line, ParseRequestLine(text, op));
  if (line.op == op) return line;
  return InvalidArgument("the op is %s; leave it out, and call rank, prefetch or forget",
                         Quote(line.op.value_or("")));
}

Status Prefetch(Lines lines, const ModelLease& served, Call& call) {
  uint64_t reserved_bytes = 0;
  for (const std::string_view text : lines) {
    if (call.cancelled()) return Call::Cancelled();
    RECKV_ASSIGN_OR_RETURN(const RequestLine line, Parse(text, "prefetch"));
    if (!line.Has("user"))
      return InvalidArgument(R"(the request has no "user"; add the user's id)");
    if (!served->cache) continue;
    if (const uint64_t bytes = served->model->PeakBytes(line.requests[0]); bytes > reserved_bytes)
      RECKV_RETURN_IF_ERROR(call.Grow(bytes - std::exchange(reserved_bytes, bytes)));
    RECKV_RETURN_IF_ERROR(served->model->Prefetch(line.requests[0], *served->cache));
  }
  return call.Finish(
      AnswerTensor(lines.size(), 0, [](size_t, std::string& json) { json += R"({"ok":true})"; }));
}

Result<std::vector<Tensor>> EncodeRanked(Call& call, std::span<const Result<RequestLine>> lines,
                                         size_t outputs, std::span<const Result<Answer>> answers) {
  uint64_t bytes = 0;
  for (const Result<Answer>& answer : answers) {
    if (!answer.ok()) call.CountAsFailed();
    bytes += MaxJsonBytes(answer);
  }
  for (const Result<RequestLine>& line : lines) {
    if (!line.ok()) call.CountAsFailed();
    bytes += line.ok() ? sizeof(uint32_t) + sizeof("[]") : MaxJsonBytes(line.status());
  }
  if (bytes > UINT32_MAX) return InvalidArgument("the answers may take over 4 GiB; split the call");
  RECKV_RETURN_IF_ERROR(call.Grow(bytes));
  return AnswerTensor(lines.size(), bytes, [&](size_t i, std::string& json) {
    if (!lines[i].ok()) {
      json += ErrorJson(lines[i].status());
      return;
    }
    AppendAnswersJson(*lines[i], answers.first(lines[i]->forms.size()), outputs, json);
    answers = answers.subspan(lines[i]->forms.size());
  });
}

// A bad line gets {"error": ...} for its answer, and does not fail the others.
Status Rank(Lines lines, const ModelLease& served, Call& call) {
  std::vector<Result<RequestLine>> parsed;
  std::vector<Request> requests;
  for (const std::string_view text : lines) {
    Result<RequestLine>& line = parsed.emplace_back(Parse(text, std::nullopt));
    // A line that found no memory is not a bad one.
    if (line.status().code() == StatusCode::kResourceExhausted) return line.status();
    if (!line.ok()) continue;
    if (requests.size() + line->requests.size() > served->max_queued_requests) {
      return InvalidArgument("the call has over %d requests (max_queued_requests); split it",
                             served->max_queued_requests);
    }
    std::ranges::move(line->requests, std::back_inserter(requests));
  }
  const uint64_t held_bytes = kBytesPerRequest * (parsed.size() + requests.size());
  return Submission::Start(call, served, std::move(requests),
                           {std::bind_front(EncodeRanked, std::ref(call), std::move(parsed),
                                            served->model->num_outputs()),
                            held_bytes, Submission::BadRequests::kFailAlone});
}

using Run = std::function<Status(Lines, const ModelLease&, Call&)>;

Status RunOnLines(const Run& run, const ModelLease& served, Call& call) {
  const serving::InferRequest& request = call.request();
  if (!request.parameters.empty()) {
    return InvalidArgument("the parameter %s has no meaning here; put it in the request's JSON",
                           Quote(request.parameters.front().name));
  }
  const Tensor& input = request.inputs[0];
  RECKV_ASSIGN_OR_RETURN(std::vector<std::string_view> lines,
                         input.Strings(served->max_queued_requests));
  const uint64_t work_bytes = input.bytes.size() + serving::kWorkBytesPerRequest * lines.size();
  call.Then(work_bytes, [&run, &call, served, lines = std::move(lines)]() -> Status {
    RECKV_RETURN_IF_ERROR(call.Grow(ParsingBytes(lines, served->max_queued_requests)));
    return run(lines, served, call);
  });
  return {};
}

}  // namespace

JsonModels::JsonModels(serving::Repository& repository)
    : repository_(repository), eraser_(&JsonModels::Erase, this) {}

JsonModels::~JsonModels() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  eraser_.join();
}

std::vector<serving::Alias> JsonModels::Aliases() {
  const auto alias = [](const std::string& name, Run run) {
    return serving::Alias{
        {name, "", {{"request", "BYTES", {-1, 1}}}, {{"answer", "BYTES", {-1, 1}}}},
        std::bind_front(RunOnLines, std::move(run))};
  };
  serving::Alias forget =
      alias(kJsonModelNames[2],
            [this](Lines lines, const ModelLease&, Call& call) { return Forget(lines, call); });
  forget.any_model_will_do = true;
  return {alias(kJsonModelNames[0], Rank), alias(kJsonModelNames[1], Prefetch), forget};
}

Status JsonModels::Forget(Lines lines, Call& call) {
  Erasure erasure = {{}, {}, call.shared_from_this()};
  for (const std::string_view text : lines) {
    RECKV_ASSIGN_OR_RETURN(const RequestLine line, Parse(text, "forget"));
    RECKV_ASSIGN_OR_RETURN(const std::span<const UserId> users, line.UsersToForget());
    RECKV_RETURN_IF_ERROR(call.Grow(kBytesPerErasure * users.size()));
    erasure.users.insert(erasure.users.end(), users.begin(), users.end());
    erasure.users_by_line.push_back(users.size());
  }
  RECKV_RETURN_IF_ERROR(call.DropInputs(kBytesPerErasure * (erasure.users.size() + lines.size())));
  const MutexLock lock(mutex_);
  erasures_.push_back(std::move(erasure));
  changed_.NotifyOne();
  return {};
}

void JsonModels::Erase() {
  const MutexLock lock(mutex_);
  while (!stopping_ || !erasures_.empty()) {
    if (erasures_.empty()) {
      changed_.Wait(mutex_);
      continue;
    }
    const std::vector<Erasure> erasures = std::exchange(erasures_, {});
    const MutexUnlock unlock(mutex_);
    std::vector<uint64_t> erased;
    const Status status = CatchingBadAlloc([&] {
      std::vector<UserId> users;
      for (const Erasure& erasure : erasures)
        users.insert(users.end(), erasure.users.begin(), erasure.users.end());
      erased.resize(users.size());
      return repository_.caches().Forget(users, erased);
    });
    std::span<const uint64_t> rest = erased;
    for (const Erasure& erasure : erasures) {
      std::span<const uint64_t> own = rest.first(status.ok() ? erasure.users.size() : 0);
      rest = rest.subspan(own.size());
      erasure.call->Then(0, [&]() -> Status {
        RECKV_RETURN_IF_ERROR(status);
        return erasure.call->Finish(
            AnswerTensor(erasure.users_by_line.size(), 0, [&](size_t i, std::string& json) {
              json += ErasureJson(own.first(erasure.users_by_line[i]));
              own = own.subspan(erasure.users_by_line[i]);
            }));
      });
    }
  }
}

}  // namespace reckv::tools
