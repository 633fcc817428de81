// A step, and its pool and page tables as DLPack tensors.
#include <nanobind/stl/unique_ptr.h>

#include <array>

#include "python/src/calls.h"
#include "python/src/streams.h"

namespace reckv::python {
namespace {

using Tensor = nb::ndarray<nb::array_api>;
using Cost = std::tuple<double, double, double>;

Tensor MakeTensor(void* data, std::span<const size_t> shape, nb::dlpack::dtype dtype, int device,
                  nb::handle owner) {
  RequireHeadroom();
  return {data,
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          dtype,
          device < 0 ? nb::device::cpu::value : nb::device::cuda::value,
          std::max(device, 0)};
}

// kv_indices, kv_indptr and kv_last_page_len, end to end, on the step's device.
class Tables {
 public:
  Tables(const Plan& plan, std::shared_ptr<Streams> streams) : streams_(std::move(streams)) {
    for (const auto* table : {&plan.kv_indices, &plan.kv_indptr, &plan.kv_last_page_len}) {
      host_.insert(host_.end(), table->begin(), table->end());
    }
    data_ = streams_->on_gpu() ? Take(gpu::Upload(streams_->device(), host_, streams_->own()))
                               : host_.data();
  }
  ~Tables() {
    // If the streams cannot be ordered, a leak is safer than freeing under a kernel.
    UnlessOutOfMemory([&] {
      if (streams_->on_gpu() && streams_->Gather().ok()) {
        gpu::Free(streams_->device(), data_, streams_->own());
      }
    });
  }
  Tables(const Tables&) = delete;
  Tables& operator=(const Tables&) = delete;

  int32_t* data() const { return data_; }

 private:
  std::shared_ptr<Streams> streams_;
  std::vector<int32_t> host_;
  int32_t* data_ = nullptr;
};

// reckv.Step lets one thread in at a time.
class PyStep {
 public:
  PyStep(const Handle<KvCache>& cache, Step step)
      : pool_(step.pool()),
        streams_(std::make_shared<Streams>(pool_.cuda_device, nullptr)),
        open_(Open{cache, Handle<Step>(std::move(step))}) {}
  ~PyStep() {
    UnlessOutOfMemory([&] { Cancel(); });
  }
  PyStep(const PyStep&) = delete;
  PyStep& operator=(const PyStep&) = delete;

  int device() const { return pool_.cuda_device; }
  // Only Begin knows the device, and so which of the caller's streams is meant.
  void SetStream(uintptr_t stream) { *streams_ = Streams(device(), ToStream(stream)); }
  void Join(uintptr_t stream) { Check(streams_->Join(ToStream(stream))); }

  // Its owner is the cache, not the step: a tensor keeps memory alive, but holds no page.
  Tensor Pool(std::optional<int> layer) const {
    const KvLayout& layout = Current().cache.Get()->layout();
    const std::array<size_t, 6> shape = {static_cast<size_t>(layout.num_layers),
                                         static_cast<size_t>(pool_.pages),
                                         2,
                                         static_cast<size_t>(pool_.page_size),
                                         static_cast<size_t>(layout.num_heads),
                                         static_cast<size_t>(layout.head_dim)};
    return MakeTensor(pool_.layer(layer.value_or(0)), std::span(shape).subspan(layer ? 1 : 0),
                      DlpackType(layout.dtype), device(), Owner(Current().cache));
  }

  nb::list PageTables() const {
    const std::shared_ptr<Step> step = Current().step.Get();
    const Plan& plan = step->plan();
    auto tables = std::make_unique<Tables>(plan, streams_);
    int32_t* data = tables->data();
    const nb::capsule owner = Owner(std::move(tables));
    nb::list tensors;
    for (const size_t size :
         {plan.kv_indices.size(), plan.kv_indptr.size(), plan.kv_last_page_len.size()}) {
      tensors.append(MakeTensor(data, {&size, 1}, nb::dtype<int32_t>(), device(), owner));
      data += size;
    }
    return tensors;
  }

  // The fields of reckv.Plan, in order.
  nb::tuple PlanFields() const {
    const std::shared_ptr<Step> step = Current().step.Get();
    const Plan& plan = step->plan();
    std::vector<uint8_t> sources(plan.sources.size());
    std::ranges::transform(plan.sources, sources.begin(),
                           [](Source source) { return static_cast<uint8_t>(source); });
    RequireHeadroom();
    nb::list compute;
    nb::list tokens;
    for (size_t history = 0; history < plan.compute.size(); ++history) {
      RequireHeadroom();
      nb::list ranges;
      for (const auto [begin, end] : plan.compute[history]) {
        ranges.append(nb::handle(&PyRange_Type)(begin, end));
      }
      compute.append(ranges);
      tokens.append(ByTier(plan.tokens[history]));
    }
    return nb::make_tuple(ToNumpy(plan.kv_indices), ToNumpy(plan.kv_indptr),
                          ToNumpy(plan.kv_last_page_len), ToNumpy(std::move(sources)), compute,
                          tokens, plan.loading);
  }

  // False for a replan.
  bool WaitLayer(int layer) {
    const std::shared_ptr<Step> step = Current().step.Get();
    const Stream stream = streams_->own();
    Check(streams_->Gather());  // A replan gives up pages that any of them may be using.
    const LayerPages pages = Take(Unlocked([&] { return step->WaitLayer(layer, stream); }));
    Check(streams_->Spread());
    return !pages.replan;
  }

  void Commit() {
    const std::shared_ptr<Step> step = Current().step.Get();
    const Stream stream = streams_->own();
    Check(streams_->Gather());
    Check(Unlocked([&] { return step->Commit(stream); }));
    open_.reset();
  }

  void Cancel() {
    if (open_ && streams_->on_gpu()) {
      // Before the first WaitLayer the cache knows no stream, and would reuse the pages at once.
      static_cast<void>(streams_->Gather());
      const Stream stream = streams_->own();
      const WithoutGil released;
      static_cast<void>(gpu::Synchronize(device(), stream));
    }
    open_.reset();
  }

 private:
  struct Open {
    Handle<KvCache> cache;
    Handle<Step> step;
  };

  const Open& Current() const {
    if (!open_) Check(InvalidArgument("the step has ended; call begin for a new one"));
    return open_.value();
  }

  const PagePool pool_;
  const std::shared_ptr<Streams> streams_;
  std::optional<Open> open_;
};

std::unique_ptr<PyStep> Begin(const Handle<KvCache>& handle, const nb::list& histories,
                              bool prefix_only, std::optional<int64_t> max_wait_ms,
                              std::optional<Cost> cost, double arrived_seconds) {
  std::vector<History> batch;
  batch.reserve(histories.size());
  for (const nb::handle history : histories) {
    batch.push_back({nb::cast<UserId>(history[0]), SpanOf<uint64_t>(history[1])});
  }
  BeginOptions options = {.prefix_only = prefix_only};
  if (max_wait_ms) options.max_wait = std::chrono::milliseconds(*max_wait_ms);
  if (cost) options.cost = {std::get<0>(*cost), std::get<1>(*cost), std::get<2>(*cost)};
  // time.monotonic and steady_clock both read CLOCK_MONOTONIC.
  options.arrived.emplace(std::chrono::floor<std::chrono::steady_clock::duration>(
      std::chrono::duration<double>(arrived_seconds)));
  const std::shared_ptr<KvCache> cache = handle.Get();
  Step step = Take(Unlocked([&] { return cache->Begin(batch, options); }));
  RequireHeadroom();
  return std::make_unique<PyStep>(Handle<KvCache>(cache), std::move(step));
}

}  // namespace

void BindStep(nb::module_& module) {
  nb::class_<PyStep>(module, "Step")
      .def("device", &PyStep::device)
      .def("set_stream", &PyStep::SetStream)
      .def("join", &PyStep::Join)
      .def("pool", &PyStep::Pool)
      .def("page_tables", &PyStep::PageTables)
      .def("plan", &PyStep::PlanFields)
      .def("wait_layer", &PyStep::WaitLayer)
      .def("commit", &PyStep::Commit)
      .def("cancel", &PyStep::Cancel);
  module.def("begin", Begin);
}

}  // namespace reckv::python
