#include "cli/serve/json_models.h"

#include <algorithm>
#include <utility>

#include "base/bad_alloc.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/commands/answer_json.h"

namespace reckv::tools {
namespace {

using Lines = std::span<const std::string_view>;
using serving::Call;
using serving::ServedModel;
using serving::Tensor;

constexpr size_t kMaxWaitingUsers = size_t{1} << 22;

std::vector<Tensor> AnswerTensor(const std::vector<std::string>& answers) {
  Tensor tensor = {"answer", "BYTES", {std::ssize(answers), 1}};
  for (const std::string& answer : answers) tensor.AppendString(answer);
  return {std::move(tensor)};
}

// A line may name its op, if that is the model's.
Result<RequestLine> Parse(std::string_view text, const std::optional<std::string>& op) {
  RECKV_ASSIGN_OR_RETURN(RequestLine line, ParseRequestLine(text, op));
  if (line.op == op) return line;
  return InvalidArgument("the op is %s; leave it out, and call rank, prefetch or forget",
                         Quote(line.op.value_or("")));
}

Status Prefetch(Lines lines, ServedModel& served, Call& call) {
  for (const std::string_view text : lines) {
    RECKV_ASSIGN_OR_RETURN(const RequestLine line, Parse(text, "prefetch"));
    if (!line.Has("user"))
      return InvalidArgument(R"(the request has no "user"; add the user's id)");
    if (served.cache)
      RECKV_RETURN_IF_ERROR(served.model->Prefetch(line.requests[0], *served.cache));
  }
  call.Finish(AnswerTensor(std::vector<std::string>(lines.size(), R"({"ok":true})")));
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
  using Run = std::function<Status(Lines, ServedModel&, Call&)>;
  const auto alias = [this](const std::string& name, const Run& run) {
    return serving::Alias{
        {name, "", {{"request", "BYTES", {-1, 1}}}, {{"answer", "BYTES", {-1, 1}}}},
        [this, run](const serving::InferRequest& request, ServedModel& served,
                    Call& call) -> Status {
          if (!request.parameters.empty()) {
            return InvalidArgument(
                "the parameter %s has no meaning here; put it in the request's JSON",
                Quote(request.parameters.front().name));
          }
          RECKV_ASSIGN_OR_RETURN(const std::vector<std::string_view> lines,
                                 request.inputs[0].Strings());
          RECKV_RETURN_IF_ERROR(CheckCount(lines.size()));
          return run(lines, served, call);
        }};
  };
  serving::Alias forget = alias(kJsonModelNames[2], [this](Lines lines, ServedModel&, Call& call) {
    return Forget(lines, call);
  });
  forget.any_model_will_do = true;
  return {alias(kJsonModelNames[0], std::bind_front(&JsonModels::Rank, this)),
          alias(kJsonModelNames[1], Prefetch), forget};
}

Status JsonModels::CheckCount(size_t requests) const {
  const int most = repository_.options().max_queued_requests;
  if (std::cmp_less_equal(requests, most)) return {};
  return InvalidArgument("the call has over %d requests (max_queued_requests); split it", most);
}

// A bad line gets {"error": ...} for its answer, and does not fail the others.
Status JsonModels::Rank(Lines lines, ServedModel& served, Call& call) const {
  std::vector<Result<RequestLine>> parsed;
  std::vector<Request> requests;
  for (const std::string_view text : lines) {
    Result<RequestLine>& line = parsed.emplace_back(Parse(text, std::nullopt));
    if (!line.ok()) continue;
    std::ranges::move(line->requests, std::back_inserter(requests));
    RECKV_RETURN_IF_ERROR(CheckCount(requests.size()));
  }
  call.Rank(served.engine, std::move(requests), Call::BadRequests::kFailAlone,
            [&call, parsed = std::move(parsed),
             outputs = served.model->num_outputs()](std::span<Result<Answer>> answers) {
              if (!std::ranges::all_of(answers, &Result<Answer>::ok)) call.CountAsFailed();
              std::vector<std::string> texts;
              for (const Result<RequestLine>& line : parsed) {
                if (!line.ok()) call.CountAsFailed();
                const size_t count = line.ok() ? line->forms.size() : 0;
                texts.push_back(line.ok() ? AnswersJson(*line, answers.first(count), outputs)
                                          : ErrorJson(line.status()));
                answers = answers.subspan(count);
              }
              return AnswerTensor(texts);
            });
  return {};
}

Status JsonModels::Forget(Lines lines, Call& call) {
  Erasure erasure = {{}, {}, call.shared_from_this()};
  for (const std::string_view text : lines) {
    RECKV_ASSIGN_OR_RETURN(const RequestLine line, Parse(text, "forget"));
    RECKV_ASSIGN_OR_RETURN(const std::span<const UserId> users, line.UsersToForget());
    erasure.users.insert(erasure.users.end(), users.begin(), users.end());
    erasure.users_by_line.push_back(users.size());
  }
  const MutexLock lock(mutex_);
  if (waiting_users_ > kMaxWaitingUsers)
    return ResourceExhausted("%d users are waiting to be forgotten; try again later",
                             waiting_users_);
  waiting_users_ += erasure.users.size();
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
    waiting_users_ = 0;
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
      if (!status.ok()) {
        erasure.call->Fail(status);
        continue;
      }
      std::vector<std::string> answers;
      for (const size_t users : erasure.users_by_line) {
        answers.push_back(ErasureJson(rest.first(users)));
        rest = rest.subspan(users);
      }
      erasure.call->Finish(AnswerTensor(answers));
    }
  }
}

}  // namespace reckv::tools
