#include "hstu/run/audit.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "device/codec.h"
#include "hstu/run/runner.h"

namespace reckv {
namespace {

void Audit(const Batch& batch, const HistoryGroup& group, WrapSources wrap, ModelStats& counted) {
  std::vector<std::pair<std::vector<float>, TokenCounts>> cached;
  for (PreparedRequest* const request : group.members)
    cached.emplace_back(request->outputs, request->sources);
  ModelStats ignored;
  const Batch uncached = {
      .runner = batch.runner, .groups = {&group, 1}, .slice_seconds = batch.slice_seconds};
  const bool ran = batch.runner->Run(wrap(ScratchPages(uncached)), ignored).ok();
  counted.audits += ran ? 1 : 0;

  const ModelConfig& config = batch.runner->config();
  bool matched = true;
  for (size_t i = 0; ran && i < cached.size(); ++i) {
    matched &= AgreeWithinRounding(cached[i].first, group.members[i]->outputs, config.dtype,
                                   batch.cache->offload_codec());
  }
  if (matched) {
    for (size_t i = 0; i < cached.size(); ++i)
      std::tie(group.members[i]->outputs, group.members[i]->sources) = std::move(cached[i]);
    return;
  }
  ++counted.audit_mismatches;
  const Status dropped = batch.cache->ForgetWriters(HistoryOf(config, group.first()));
  LogWarning(
      "an audit found a wrong hit, and %s; make sure that keys and model_version change whenever "
      "the inputs and the weights do",
      dropped.ok() ? "dropped its blocks"
                   : "could not drop all its blocks (" + dropped.message() + ")");
}

}  // namespace

bool AgreeWithinRounding(std::span<const float> cached, std::span<const float> uncached,
                         DType dtype, OffloadCodec codec) {
  float tolerance = dtype == DType::kFp32 ? 0.002F : dtype == DType::kFp16 ? 0.01F : 0.05F;
  if (RoundingOf(codec) != OffloadCodec::kNone)
    tolerance += RoundingOf(codec) == OffloadCodec::kInt8 ? 0.02F : 0.3F;
  float largest = 0;
  for (const float value : uncached) largest = std::max(largest, std::abs(value));
  // Small outputs may be small differences of large ones.
  tolerance *= std::max(largest, 0.25F);
  return std::ranges::equal(cached, uncached, [&](float one, float other) {
    return one == other || std::abs(one - other) <= tolerance ||
           (std::isnan(one) && std::isnan(other));
  });
}

void Auditor::Check(const Batch& batch, WrapSources wrap, ModelStats& counted) {
  if (!enabled()) return;
  for (const HistoryGroup& group : batch.groups) {
    const TokenCounts& from = group.first().sources;
    const bool hit = from.gpu + from.cpu + from.ssd + from.remote > 0;
    if (hit && group.candidates() > 0 && Picks()) Audit(batch, group, wrap, counted);
  }
}

bool Auditor::Picks() {
  const auto earlier = static_cast<double>(hits_++);
  return std::ceil((earlier + 1) * share_) > std::ceil(earlier * share_);
}

}  // namespace reckv
