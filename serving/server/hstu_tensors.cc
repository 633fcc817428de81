#include "serving/server/hstu_tensors.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "base/config/option_table.h"
#include "base/quote.h"
#include "base/status.h"
#include "serving/server/submission.h"

namespace reckv::serving {
namespace {

using Ids = std::vector<int64_t>;

// What every user's request starts from.
Result<Request> ReadParameters(std::span<const Parameter> parameters) {
  Request common;
  for (const auto& [name, text] : parameters) {
    if (name == "retrieve") {
      if (!absl::SimpleAtoi(text, &common.retrieve))
        return InvalidArgument("retrieve is %s; give the number of items to keep", Quote(text));
    } else if (name == "exclude_seen") {
      const std::optional<bool> on = ParseSwitch(text);
      if (!on) return InvalidArgument("exclude_seen is %s; give true or false", Quote(text));
      common.exclude_seen = *on;
    } else {
      RECKV_RETURN_IF_ERROR(common.ranking.Set(name, text).At("parameters"));
    }
  }
  return common;
}

// An input that must have `count` values. It is empty if it is absent.
Result<Ids> Sized(const InferRequest& request, const char* name, size_t count, const char* why) {
  const Tensor* const tensor = request.Input(name);
  if (tensor == nullptr) return Ids();
  RECKV_ASSIGN_OR_RETURN(Ids values, tensor->Integers());
  if (values.size() == count) return values;
  return InvalidArgument("%s has %d values; give %d, %s", name, values.size(), count, why);
}

// Hands out TOKENS, feature by feature and user by user.
Status SplitTokens(const ModelDescription& model, std::span<const int64_t> lengths,
                   std::span<const int64_t> tokens, std::span<const int64_t> candidates,
                   std::span<Request> requests) {
  const size_t item_feature = model.context_tables.size();
  for (size_t i = 0; i < lengths.size(); ++i) {
    const size_t feature = i / requests.size();
    const size_t user = i % requests.size();
    if (lengths[i] < 0 || lengths[i] > std::ssize(tokens)) {
      return InvalidArgument("TOKEN_LENGTHS[%d] is %d, but TOKENS has %d left; make them agree", i,
                             lengths[i], tokens.size());
    }
    const std::span<const int64_t> own = tokens.first(lengths[i]);
    tokens = tokens.subspan(own.size());
    Request& request = requests[user];
    if (feature < item_feature) {
      if (own.size() != 1) {
        return InvalidArgument("TOKEN_LENGTHS[%d] is %d; give each user one id of the table %s", i,
                               own.size(), Quote(model.context_tables[feature]));
      }
      request.context.push_back(own[0]);
    } else if (feature == item_feature) {
      if (candidates[user] < 0 || candidates[user] > std::ssize(own)) {
        return InvalidArgument(
            "NUM_CANDIDATES[%d] is %d, and that user has %d items; end the items with the "
            "candidates",
            user, candidates[user], own.size());
      }
      request.items.assign(own.begin(), own.end() - candidates[user]);
      request.candidates.assign(own.end() - candidates[user], own.end());
    } else {
      const bool has_dummies = own.size() == request.items.size() + request.candidates.size();
      request.actions.assign(own.begin(), own.end() - (has_dummies ? candidates[user] : 0));
    }
  }
  if (tokens.empty()) return {};
  return InvalidArgument("TOKENS has %d more ids than TOKEN_LENGTHS counts; make them agree",
                         tokens.size());
}

Status SplitTimes(const InferRequest& request, std::span<Request> requests) {
  size_t events = 0;
  for (const Request& one : requests) events += one.items.size();
  RECKV_ASSIGN_OR_RETURN(const Ids timestamps,
                         Sized(request, "TIMESTAMPS", events, "one for each item of each history"));
  RECKV_ASSIGN_OR_RETURN(const Ids times,
                         Sized(request, "TIME", requests.size(), "one for each user"));
  auto next = timestamps.begin();
  for (size_t user = 0; user < requests.size(); ++user) {
    Request& one = requests[user];
    if (!times.empty()) one.time = times[user];
    if (timestamps.empty()) continue;
    one.timestamps.assign(next, next + std::ssize(one.items));
    next += std::ssize(one.items);
  }
  return {};
}

// Gives one request for each user.
Result<std::vector<Request>> ReadRequests(Call& call, const ServedModel& served) {
  const ModelDescription& model = served.model->description();
  const size_t max_users = served.options.max_queued_requests;
  const InferRequest& request = call.request();
  // Each id is widened to 64 bits, and then copied to its request.
  for (const Tensor& input : request.inputs)
    RECKV_RETURN_IF_ERROR(call.Grow(input.bytes.size() * (input.datatype == "INT32" ? 4 : 2)));
  RECKV_ASSIGN_OR_RETURN(const Ids users, request.Input("USER_IDS")->Integers());
  if (users.empty() || users.size() > max_users) {
    return InvalidArgument("USER_IDS has %d values; give from 1 to %d (max_queued_requests)",
                           users.size(), max_users);
  }
  RECKV_ASSIGN_OR_RETURN(Request common, ReadParameters(request.parameters));
  common.user_vector = std::ranges::count(request.outputs, "USER_VECTOR") > 0;
  RECKV_RETURN_IF_ERROR(call.Grow(users.size() * sizeof(Request)));
  std::vector requests(users.size(), common);
  for (size_t i = 0; i < users.size(); ++i) requests[i].user = users[i];

  RECKV_ASSIGN_OR_RETURN(Ids candidates,
                         Sized(request, "NUM_CANDIDATES", users.size(), "one for each user"));
  candidates.resize(users.size());
  const size_t features = model.context_tables.size() + (model.takes_actions ? 2 : 1);
  RECKV_ASSIGN_OR_RETURN(
      const Ids lengths,
      Sized(request, "TOKEN_LENGTHS", users.size() * features,
            "one for each user and feature: every context table, then items, then any actions"));
  RECKV_ASSIGN_OR_RETURN(const Ids tokens, request.Input("TOKENS")->Integers());
  RECKV_RETURN_IF_ERROR(SplitTokens(model, lengths, tokens, candidates, requests));
  if (model.uses_time) RECKV_RETURN_IF_ERROR(SplitTimes(request, requests));
  return requests;
}

// How many elements AppendAnswer appends.
size_t CountElements(const Answer& answer, const TensorInfo& output) {
  if (output.name == "OUTPUT") return answer.logits.size();
  if (output.name == "RANKED_ITEMS" || output.name == "RANKED_SCORES") return answer.ranked.size();
  return output.shape.size() > 1 ? output.shape[1] : 1;
}

// Appends one user's part of an output.
void AppendAnswer(const Answer& answer, Tensor& output) {
  if (output.name == "OUTPUT") {
    output.AppendFloats(answer.logits);
  } else if (output.name == "USER_VECTOR") {
    output.AppendFloats(answer.user_vector);
  } else if (output.name == "RANKED_ITEMS") {
    for (const RankedItem& ranked : answer.ranked) output.AppendInteger(ranked.item);
  } else if (output.name == "RANKED_SCORES") {
    for (const RankedItem& ranked : answer.ranked)
      output.AppendFloats(std::array{static_cast<float>(ranked.score)});
  } else if (output.name == "RANKED_LENGTHS") {
    output.AppendInteger(std::ssize(answer.ranked));
  } else if (output.name == "TIMINGS") {
    const auto ms = [](Duration time) { return static_cast<float>(1000 * ToSeconds(time)); };
    const Timings& timings = answer.timings;
    output.AppendFloats(std::array{ms(timings.queue), ms(timings.loads), ms(timings.compute)});
  } else {
    const auto& [gpu, cpu, ssd, remote, computed] = answer.tokens;
    for (const uint64_t count : {gpu, cpu, ssd, remote, computed})
      output.AppendInteger(static_cast<int64_t>(count));
  }
}

Result<std::vector<Tensor>> WriteOutputs(Call& call, std::span<const TensorInfo> wanted,
                                         std::span<const Result<Answer>> answers) {
  std::vector<Tensor> outputs;
  for (const TensorInfo& info : wanted) {
    size_t elements = 0;
    for (const Result<Answer>& answer : answers) elements += CountElements(*answer, info);
    const size_t bytes = elements * (info.datatype == "FP32" ? sizeof(float) : sizeof(int64_t));
    RECKV_RETURN_IF_ERROR(call.Grow(bytes));
    Tensor& output = outputs.emplace_back(Tensor{info.name, info.datatype, info.shape});
    output.bytes.reserve(bytes);
    for (const Result<Answer>& answer : answers) AppendAnswer(*answer, output);
    output.shape[0] = static_cast<int64_t>(elements) / (info.shape.size() > 1 ? info.shape[1] : 1);
  }
  return outputs;
}

// Gives whether the call is a prefetch.
Result<bool> TakePrefetchParameter(InferRequest& request) {
  const auto found = std::ranges::find(request.parameters, "prefetch", &Parameter::name);
  if (found == request.parameters.end()) return false;
  const std::optional<bool> on = ParseSwitch(found->text);
  if (!on) return InvalidArgument("prefetch is %s; give true or false", Quote(found->text));
  request.parameters.erase(found);
  return *on;
}

Status RankTensors(const Lineup& lineup, Call& call) {
  RECKV_RETURN_IF_ERROR(CheckTensorNames(call.request(), lineup.newest().info));
  RECKV_ASSIGN_OR_RETURN(std::vector<Request> requests, ReadRequests(call, lineup.newest()));
  const ModelLease served = lineup.Route(requests, call.arrived());
  call.SetModels({&served, 1});
  const InferRequest& request = call.request();
  std::vector<std::string> names = request.outputs;
  if (names.empty() && request.parameters.empty()) names = {"OUTPUT"};
  if (names.empty()) names = {"OUTPUT", "RANKED_ITEMS", "RANKED_SCORES", "RANKED_LENGTHS"};
  std::vector<TensorInfo> wanted;
  for (const std::string& name : names)
    wanted.push_back(*std::ranges::find(served->info.outputs, name, &TensorInfo::name));
  std::vector models(requests.size(), served);
  return Submission::Start(call, std::move(models), std::move(requests),
                           {std::bind_front(WriteOutputs, std::ref(call), std::move(wanted))});
}

Status PrefetchTensors(const Lineup& lineup, Call& call) {
  const ServedModel& newest = lineup.newest();
  ModelInfo info = newest.info;
  std::ranges::find(info.inputs, "NUM_CANDIDATES", &TensorInfo::name)->optional = true;
  RECKV_RETURN_IF_ERROR(CheckTensorNames(call.request(), info));
  RECKV_ASSIGN_OR_RETURN(std::vector<Request> requests, ReadRequests(call, newest));
  uint64_t most_bytes = 0;
  for (const Request& request : requests)
    most_bytes = std::max(most_bytes, newest.model->PeakBytes(request));
  RECKV_RETURN_IF_ERROR(call.Grow(most_bytes));
  for (size_t i = 0; i < requests.size(); ++i) {
    if (call.cancelled()) return Call::Cancelled();
    RECKV_RETURN_IF_ERROR(
        AtRequest(lineup.Prefetch(std::move(requests[i]), call.arrived()), i, requests.size()));
  }
  return call.Finish({});
}

}  // namespace

Status RunTensors(const Lineup& lineup, Call& call) {
  RECKV_ASSIGN_OR_RETURN(const bool prefetches, TakePrefetchParameter(call.request()));
  return prefetches ? PrefetchTensors(lineup, call) : RankTensors(lineup, call);
}

}  // namespace reckv::serving
