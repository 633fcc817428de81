#include "cli/serve/json_models.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <utility>
#include <variant>

#include "base/bad_alloc.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/commands/answer_json.h"
#include "cli/json.h"
#include "cli/serve/json_lines.h"
#include "cli/serve/json_rank.h"
#include "serving/server/submission.h"

namespace reckv::tools {
namespace {

using serving::Call;
using serving::ModelLease;
using serving::Service;
using serving::SharedLineup;
using serving::Tensor;

// What a user who is being forgotten takes, here and in the caches.
constexpr uint64_t kBytesPerErasure = 128;

// Behind a proxy, a bare "ok" would pass for the whole fleet's.
std::string ScopeKeys() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  return R"(,"scope":"replica","replica":)" +
         cli::StringJson(Formatted("%s/%d", host.data(), getpid()));
}

Status Prefetch(Lines lines, const Service& service, Call& call) {
  CalledModels models(service, call.request().version);
  std::vector<ModelLease> newest;
  uint64_t reserved_bytes = 0;
  for (const std::string_view text : lines) {
    if (call.cancelled()) return Call::Cancelled();
    RECKV_ASSIGN_OR_RETURN(RequestLine line, ParseLine(text, "prefetch"));
    if (!line.Has("user"))
      return InvalidArgument(R"(the request has no "user"; add the user's id)");
    const auto& found = models.Find(line.model);
    if (const auto* const error = std::get_if<serving::Error>(&found)) {
      call.Fail(*error);
      return {};
    }
    const serving::Lineup& lineup = *std::get<SharedLineup>(found);
    if (std::ranges::count(newest, lineup.served().front()) == 0) {
      newest.push_back(lineup.served().front());
      call.SetModels(newest);
    }
    if (const uint64_t bytes = lineup.newest().model->PeakBytes(line.requests[0]);
        bytes > reserved_bytes) {
      RECKV_RETURN_IF_ERROR(call.Grow(bytes - std::exchange(reserved_bytes, bytes)));
    }
    RECKV_RETURN_IF_ERROR(lineup.Prefetch(std::move(line.requests[0]), call.arrived()));
  }
  return call.Finish(
      AnswerTensor(lines.size(), 0, [](size_t, std::string& json) { json += R"({"ok":true})"; }));
}

using Run = std::function<Status(Lines, const Service&, Call&)>;

Status RunOnLines(const Run& run, const Service& service, Call& call) {
  const serving::InferRequest& request = call.request();
  if (!request.parameters.empty()) {
    return InvalidArgument("the parameter %s has no meaning here; put it in the request's JSON",
                           Quote(request.parameters.front().name));
  }
  const Tensor& input = request.inputs[0];
  const size_t max_requests = service.options().max_queued_requests;
  RECKV_ASSIGN_OR_RETURN(std::vector<std::string_view> lines, input.Strings(max_requests));
  const uint64_t work_bytes = input.bytes.size() + serving::kWorkBytesPerRequest * lines.size();
  call.Then(work_bytes,
            [&run, &service, &call, max_requests, lines = std::move(lines)]() -> Status {
              RECKV_RETURN_IF_ERROR(call.Grow(ParsingBytes(lines, max_requests)));
              return run(lines, service, call);
            });
  return {};
}

}  // namespace

JsonModels::JsonModels(serving::Repository& repository)
    : repository_(repository), scope_keys_(ScopeKeys()), eraser_(&JsonModels::Erase, this) {}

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
            [this](Lines lines, const Service&, Call& call) { return Forget(lines, call); });
  forget.needs_model = false;
  return {alias(kJsonModelNames[0], RankLines), alias(kJsonModelNames[1], Prefetch), forget};
}

Status JsonModels::Forget(Lines lines, Call& call) {
  Erasure erasure = {{}, {}, call.shared_from_this()};
  for (const std::string_view text : lines) {
    RECKV_ASSIGN_OR_RETURN(const RequestLine line, ParseLine(text, "forget"));
    RECKV_ASSIGN_OR_RETURN(const std::span<const UserId> users, line.UsersToForget());
    RECKV_RETURN_IF_ERROR(call.Grow(kBytesPerErasure * users.size()));
    erasure.users.insert(erasure.users.end(), users.begin(), users.end());
    erasure.users_by_line.push_back(users.size());
  }
  RECKV_RETURN_IF_ERROR(call.DropInputs(kBytesPerErasure * erasure.users.size() +
                                        (kBytesPerErasure + scope_keys_.size()) * lines.size()));
  if (erasure.users.empty()) return Answer(erasure, {});
  const MutexLock lock(mutex_);
  erasures_.push_back(std::move(erasure));
  changed_.NotifyOne();
  return {};
}

Status JsonModels::Answer(const Erasure& erasure, std::span<const uint64_t> erased_blocks) const {
  return erasure.call->Finish(
      AnswerTensor(erasure.users_by_line.size(), 0, [&](size_t i, std::string& json) {
        json += ErasureJson(erased_blocks.first(erasure.users_by_line[i]), scope_keys_);
        erased_blocks = erased_blocks.subspan(erasure.users_by_line[i]);
      }));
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
      const std::span<const uint64_t> own = rest.first(status.ok() ? erasure.users.size() : 0);
      rest = rest.subspan(own.size());
      erasure.call->Then(0, [&]() -> Status {
        RECKV_RETURN_IF_ERROR(status);
        return Answer(erasure, own);
      });
    }
  }
}

}  // namespace reckv::tools
