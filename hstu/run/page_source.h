// Where the K and V of a batch's histories live while the runner computes them: in steps of a
// cache, or in scratch pages.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/time.h"
#include "hstu/backend/backend.h"
#include "hstu/input/history_group.h"
#include "hstu/run/pass_plan.h"
#include "reckv/kv_cache.h"

namespace reckv {

class Runner;

// Histories that are run together. It borrows everything.
struct Batch {
  Batch Part(size_t first, size_t count = std::dynamic_extent) const {
    return {runner, groups.subspan(first, count), cache, arrived, slice_seconds};
  }

  Runner* runner;
  std::span<const HistoryGroup> groups;
  KvCache* cache = nullptr;
  Time arrived = {};         // The parts of a split batch share the time at which it arrived.
  double slice_seconds = 0;  // Unless this is 0, the batch is cut into passes of about so long.
};

// What is left to compute, and where.
struct PagedWorks {
  PagePool pool;
  std::vector<RequestWork> works;
  bool loading = false;     // The first pass must wait for each layer.
  bool pausing = false;     // Every pass calls WaitLayer, even with nothing to wait for.
  bool overlapped = false;  // It shares the device with other passes, so its time says nothing.
  OffloadCodec codec = OffloadCodec::kNone;
  const InputPlan* inputs = nullptr;  // It is null unless `codec` stores inputs.
};

class PageSource;
using PageSources = std::vector<std::unique_ptr<PageSource>>;
using WrapSources = absl::FunctionRef<PageSources(PageSources)>;

// The runner calls these in order. Dropping a source lets go of its pages.
class PageSource {
 public:
  virtual ~PageSource() = default;

  // Takes hold of the pages, and gives the index of their device.
  virtual Result<size_t> Acquire() = 0;
  // It is called again after a replan.
  virtual Result<PagedWorks> Works(Pass& pass) = 0;
  // Behaves as Step::WaitLayer does.
  virtual Result<LayerPages> WaitLayer(int layer, Stream stream) = 0;
  // Sets each request's `sources`, and keeps the new blocks if it can.
  virtual void Commit(Stream stream) = 0;

  // Gives the sources to run in this one's place after a failure, or none if the failure stands.
  virtual PageSources Substitutes(const Status& failure) = 0;
};

// Computes every token, in pages of the pass's own. If the batch has a cache, its statistics count
// the requests as uncached.
PageSources ScratchPages(const Batch& batch);

// Uses the batch's cache. `steps` has one step for each history, all on one device. Without any,
// the source begins a step of its own. Its substitutes end in scratch pages, so that a failure of
// the cache costs only time.
PageSources CachePages(const Batch& batch, std::span<Step* const> steps = {});

// Begins one step for the whole batch. It fills in the `options` that follow from the batch.
Result<Step> BeginStep(const Batch& batch, BeginOptions options = {});
History HistoryOf(const ModelConfig& config, const PreparedRequest& request);

// Gives the sources that `make` gives for each half of `batch`, if halving it may cure `failure`.
template <typename Make>
PageSources Halves(const Batch& batch, const Status& failure, Make make) {
  const size_t half = batch.groups.size() / 2;
  if (failure.code() != StatusCode::kResourceExhausted || half == 0) return {};
  PageSources sources = make(batch.Part(0, half));
  for (auto& source : make(batch.Part(half))) sources.push_back(std::move(source));
  return sources;
}

}  // namespace reckv
