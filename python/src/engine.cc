// The engine's threads never take the GIL. They leave results here, and a Python thread collects
// them.
#include "reckv/engine.h"

#include <list>
#include <map>
#include <numeric>

#include "base/mutex.h"
#include "base/time.h"
#include "python/src/calls.h"

namespace reckv::python {
namespace {

class CollectedEngine {
 public:
  using Results = std::list<std::pair<uint64_t, Result<Answer>>>;

  CollectedEngine(Engine engine, size_t outputs) : outputs_(outputs), engine_(std::move(engine)) {}

  size_t outputs() const { return outputs_; }
  EngineStats Stats() const { return engine_.Stats(); }

  Status Prefetch(Request request) { return engine_.Prefetch(std::move(request)); }

  void Submit(uint64_t number, Request request, Deadline deadline) {
    // Made now, so that delivering allocates nothing.
    const auto slot = std::make_shared<Results>(Results{{number, Answer()}});
    {
      const MutexLock lock(mutex_);
      tickets_[number];
    }
    const Ticket ticket =
        engine_.Submit(std::move(request), deadline, [this, slot](Result<Answer> answer) {
          slot->front().second = std::move(answer);
          const MutexLock lock(mutex_);
          tickets_.erase(slot->front().first);
          results_.splice(results_.end(), *slot);
          changed_.NotifyOne();
        });
    const MutexLock lock(mutex_);
    if (const auto open = tickets_.find(number); open != tickets_.end()) open->second = ticket;
  }

  void Cancel(uint64_t number) {
    const MutexLock lock(mutex_);
    if (const auto open = tickets_.find(number); open != tickets_.end()) open->second.Cancel();
  }

  // Waits for some. There are none only after Close, when every request has ended.
  Results Take() {
    const MutexLock lock(mutex_);
    while (results_.empty() && !(closed_ && tickets_.empty())) changed_.Wait(mutex_);
    return std::exchange(results_, {});
  }

  void Close() {
    engine_.Close();
    const MutexLock lock(mutex_);
    closed_ = true;
    changed_.NotifyAll();
  }

 private:
  const size_t outputs_;
  Mutex mutex_;
  CondVar changed_;
  std::map<uint64_t, Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
  Results results_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  Engine engine_;  // Last, so that its callbacks find the rest.
};

using EngineHandle = Handle<CollectedEngine>;

void StartEngine(EngineHandle* self, const Handle<Model>& model_handle,
                 const Handle<KvCache>* cache_handle, const Options& options) {
  const std::shared_ptr<Model> model = model_handle.Get();
  const std::shared_ptr<KvCache> cache = cache_handle ? cache_handle->Get() : nullptr;
  Engine engine = Take(Unlocked([&] { return Engine::Start(*model, cache.get(), options); }));
  new (self)
      EngineHandle(std::make_shared<CollectedEngine>(std::move(engine), model->num_outputs()));
}

void SubmitRequest(const EngineHandle& self, uint64_t number, nb::handle capsule,
                   std::optional<double> seconds) {
  const Deadline deadline =
      seconds ? std::chrono::steady_clock::now() + FromSeconds(*seconds) : kNoDeadline;
  self.Call(&CollectedEngine::Submit, number, RequestIn(capsule), deadline);
}

// Gives a pair for each request that has ended: its number, and its answer's fields or its error.
nb::list TakeResults(const EngineHandle& self) {
  const size_t outputs = self.Get()->outputs();
  nb::list list;
  for (auto& [number, answer] : self.Call(&CollectedEngine::Take)) {
    list.append(nb::make_tuple(
        number, answer.ok() ? FieldsOf(*std::move(answer), outputs) : ErrorOf(answer.status())));
  }
  return list;
}

nb::dict EngineCounters(const EngineHandle& self) {
  const EngineStats stats = self.Get()->Stats();
  RequireHeadroom();
  nb::dict counters;
  counters["queued"] = stats.queued;
  counters["running"] = stats.running;
  counters["answered"] = stats.answered;
  counters["shed"] = stats.shed;
  counters["cancelled"] = stats.cancelled;
  counters["failed"] = stats.failed;
  counters["late"] = stats.late;
  counters["non_finite"] = stats.non_finite;
  counters["prefetches_pending"] = stats.prefetches.pending;
  counters["prefetches_ready"] = stats.prefetches.ready;
  counters["prefetches_used"] = stats.prefetches.used;
  counters["prefetches_late"] = stats.prefetches.late;
  counters["prefetches_wasted"] = stats.prefetches.wasted;
  counters["prefetches_dropped"] = stats.prefetches.dropped;
  counters["spare_tokens"] = stats.spare_tokens;
  counters["batches"] = std::reduce(stats.batches.begin(), stats.batches.end());
  return counters;
}

}  // namespace

void BindEngine(nb::module_& module) {
  nb::class_<EngineHandle>(module, "Engine")
      .def("__init__", StartEngine, nb::arg("model"), nb::arg("cache").none(), nb::arg("options"))
      .def("submit", SubmitRequest)
      .def("prefetch",
           [](const EngineHandle& self, nb::handle capsule) {
             Check(self.Call(&CollectedEngine::Prefetch, RequestIn(capsule)));
           })
      .def("cancel", [](const EngineHandle& self, uint64_t number) { self.Get()->Cancel(number); })
      .def("take", TakeResults)
      .def("stats", EngineCounters)
      .def("close", [](const EngineHandle& self) { self.Call(&CollectedEngine::Close); });
}

}  // namespace reckv::python
