#include "cli/serve/json_rank.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "cli/commands/answer_json.h"
#include "serving/server/submission.h"

namespace reckv::tools {
namespace {

using serving::Call;
using serving::ModelLease;
using serving::SharedLineup;
using serving::Submission;
using serving::Tensor;

// A line of `rank`, and what its answer needs to know of the version that gives it.
struct RankLine {
  Result<RequestLine> parsed;
  size_t outputs = 0;
  std::string origin_keys = {};
};

Result<std::vector<Tensor>> EncodeRanked(Call& call, std::span<const RankLine> lines,
                                         std::span<const Result<Answer>> answers) {
  uint64_t bytes = 0;
  for (const Result<Answer>& answer : answers) {
    if (!answer.ok()) call.CountAsFailed();
    bytes += MaxJsonBytes(answer);
  }
  for (const auto& [line, outputs, origin_keys] : lines) {
    if (!line.ok()) call.CountAsFailed();
    bytes += line.ok() ? sizeof(uint32_t) + sizeof("[]") + line->forms.size() * origin_keys.size()
                       : MaxJsonBytes(line.status());
  }
  if (bytes > UINT32_MAX) return InvalidArgument("the answers may take over 4 GiB; split the call");
  RECKV_RETURN_IF_ERROR(call.Grow(bytes));
  return AnswerTensor(lines.size(), bytes, [&](size_t i, std::string& json) {
    const auto& [line, outputs, origin_keys] = lines[i];
    if (!line.ok()) {
      json += ErrorJson(line.status());
      return;
    }
    AppendAnswersJson(*line, answers.first(line->forms.size()), outputs, json, origin_keys);
    answers = answers.subspan(line->forms.size());
  });
}

// Gives the one version that answers all these lines.
ModelLease RouteLines(const serving::Lineup& lineup, std::span<RankLine* const> lines, Call& call) {
  std::vector<Request> requests;
  for (RankLine* const line : lines)
    std::ranges::move(line->parsed->requests, std::back_inserter(requests));
  ModelLease served = lineup.Route(requests, call.arrived());
  auto next = requests.begin();
  for (RankLine* const line : lines) {
    for (Request& request : line->parsed->requests) request = std::move(*next++);
  }
  return served;
}

Result<std::vector<RankLine>> ParseRankLines(Lines texts, size_t max_requests) {
  std::vector<RankLine> lines;
  size_t requests = 0;
  for (const std::string_view text : texts) {
    const Result<RequestLine>& line =
        lines.emplace_back(RankLine{ParseLine(text, std::nullopt)}).parsed;
    // A line that found no memory is not a bad one.
    if (line.status().code() == StatusCode::kResourceExhausted) return line.status();
    if (line.ok() && (requests += line->requests.size()) > max_requests) {
      return InvalidArgument("the call has over %d requests (max_queued_requests); split it",
                             max_requests);
    }
  }
  return lines;
}

}  // namespace

Status RankLines(Lines texts, const serving::Service& service, Call& call) {
  RECKV_ASSIGN_OR_RETURN(std::vector<RankLine> lines,
                         ParseRankLines(texts, service.options().max_queued_requests));
  const bool names_models = std::ranges::any_of(
      lines, [](const RankLine& line) { return line.parsed.ok() && line.parsed->model; });
  CalledModels called(service, call.request().version);
  if (!names_models) {
    if (const auto* const error = std::get_if<serving::Error>(&called.Find(std::nullopt))) {
      call.Fail(*error);
      return {};
    }
  }
  std::map<SharedLineup, std::vector<RankLine*>> lines_by_model;
  for (RankLine& line : lines) {
    if (!line.parsed.ok()) continue;
    const auto& found = called.Find(line.parsed->model);
    if (const auto* const error = std::get_if<serving::Error>(&found)) {
      line.parsed = InvalidArgument("%s", error->message);
    } else {
      lines_by_model[std::get<SharedLineup>(found)].push_back(&line);
    }
  }

  std::vector<ModelLease> answering;
  std::vector<ModelLease> line_models(lines.size());
  for (const auto& [lineup, own] : lines_by_model) {
    const ModelLease& served = answering.emplace_back(RouteLines(*lineup, own, call));
    call.SetModels(answering);
    for (RankLine* const line : own) {
      line_models[line - lines.data()] = served;
      line->outputs = served->model->num_outputs();
      if (!names_models) continue;
      line->origin_keys = Formatted(R"(,"model":"%s","model_version":"%s")", served->info.name,
                                    served->info.version);
    }
  }

  std::vector<Request> requests;
  std::vector<ModelLease> models;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (!lines[i].parsed.ok()) continue;
    std::ranges::move(lines[i].parsed->requests, std::back_inserter(requests));
    models.resize(requests.size(), line_models[i]);
  }
  const uint64_t held_bytes = kBytesPerRequest * (lines.size() + requests.size());
  return Submission::Start(call, std::move(models), std::move(requests),
                           {std::bind_front(EncodeRanked, std::ref(call), std::move(lines)),
                            held_bytes, Submission::BadRequests::kFailAlone});
}

}  // namespace reckv::tools
