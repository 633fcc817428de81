#include "hstu/run/probes.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <random>

#include "base/status.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "hstu/input/vector_request.h"
#include "hstu/run/runner.h"

namespace reckv {
namespace {

constexpr int kProbeCandidates = 16;
constexpr size_t kProbedIds = 64;  // Of each table.

// Seeded inputs for a probe.
class ProbeInputs {
 public:
  // The vectors are small, so that the residual does not hide what the layers add to it.
  Vectors Noise(const ModelConfig& config, int64_t rows) {
    std::vector<float>& noise = noise_.emplace_back(rows * config.hidden_size);
    for (float& value : noise)
      value = static_cast<float>(static_cast<int16_t>(random_())) * 0x1p-17F / config.input_scale();
    return {noise.data(), rows};
  }

  std::vector<int64_t> Times(int events) {
    std::vector<int64_t> times(events);
    int64_t now = 0;
    for (int64_t& time : times) time = now += int64_t{1} << random_() % 20;
    return times;
  }

  std::vector<int64_t> Pick(std::span<const int64_t> ids, int count) {
    std::vector<int64_t> picked(count);
    for (int64_t& id : picked) id = ids[random_() % ids.size()];
    return picked;
  }

 private:
  std::mt19937_64 random_{1};
  std::vector<std::vector<float>> noise_;
};

// New and reordered rows seldom change these.
std::vector<int64_t> LowestIds(const IdTable& table) {
  std::vector<int64_t> lowest;  // A heap.
  const int64_t rows =
      table.listed_ids().empty() ? std::min<int64_t>(table.rows(), kProbedIds) : table.rows();
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t id = table.IdOfRow(row);
    if (lowest.size() == kProbedIds) {
      if (id > lowest.front()) continue;
      std::ranges::pop_heap(lowest);
      lowest.pop_back();
    }
    lowest.push_back(id);
    std::ranges::push_heap(lowest);
  }
  std::ranges::sort(lowest);
  return lowest;
}

}  // namespace

Result<std::vector<float>> ProbeTrunk(const ModelConfig& config, Backend& backend) {
  constexpr int kTokens = kMostProbeTokens;
  Weights layers = {.config = config};
  layers.config.context_tables.clear();
  layers.config.action_table.reset();
  ProbeInputs inputs;
  // A request without candidates keeps its last token out of the history.
  const std::vector<int64_t> times = inputs.Times(kTokens + 1);
  const PreparedRequest request = TrustVectors(
      layers.config, {.history = inputs.Noise(config, kTokens + 1), .timestamps = times});
  PassPlan plan = {.history_rows = kTokens, .runs = {{.rows = kTokens}}, .pages = {0}};
  AppendHistoryRows(layers, request, {0, kTokens}, plan.inputs);
  if (!config.form.time_buckets.empty()) plan.key_times = times;

  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<Pass> pass, backend.StartPass());
  RECKV_ASSIGN_OR_RETURN(const PagePool page, pass->ScratchPool(1, kTokens, /*layers=*/1));
  RECKV_RETURN_IF_ERROR(pass->Prepare(plan, page));
  RECKV_RETURN_IF_ERROR(pass->RunSegments(0, config.num_layers));
  const size_t width = config.attention_width();
  std::vector<float> values;
  for (size_t token = 0; token < kTokens; ++token) {
    for (const size_t row : {token, kTokens + token}) {
      for (size_t column = 0; column < width; ++column)
        values.push_back(LoadElement(config.dtype, page.data, row * width + column));
    }
  }
  return values;
}

Result<std::vector<float>> ProbeOutputs(const Weights& weights, Backend& backend) {
  const ModelConfig& config = weights.config;
  std::vector<std::vector<int64_t>> ids;
  std::ranges::transform(weights.id_tables, std::back_inserter(ids), LowestIds);
  ProbeInputs inputs;
  std::deque<Request> requests;
  std::vector<PreparedRequest> prepared;  // They borrow from `inputs` and `requests`.
  for (const int tokens : {2, 16, kMostProbeTokens}) {
    const int events = tokens / config.tokens_per_event();
    Request& request = requests.emplace_back();
    request.timestamps = inputs.Times(events);
    if (config.kind == ModelKind::kStack) {
      prepared.push_back(TrustVectors(config, {.history = inputs.Noise(config, events),
                                               .candidates = inputs.Noise(config, kProbeCandidates),
                                               .timestamps = request.timestamps}));
      continue;
    }
    const size_t items = config.context_tables.size();
    for (size_t table = 0; table < items; ++table)
      request.context.push_back(inputs.Pick(ids[table], 1).front());
    request.items = inputs.Pick(ids[items], events);
    request.candidates = inputs.Pick(ids[items], kProbeCandidates);
    if (config.action_table) request.actions = inputs.Pick(ids.back(), events);
    prepared.push_back(TrustIds(config, request));
  }

  RECKV_RETURN_IF_ERROR(Runner(weights, {&backend}).RunUncached(prepared));
  std::vector<float> outputs;
  for (const PreparedRequest& request : prepared)
    outputs.insert(outputs.end(), request.outputs.begin(), request.outputs.end());
  return outputs;
}

}  // namespace reckv
