#include "base/time.h"
#include "python/src/calls.h"

namespace reckv::python {
namespace {

// A request is a capsule, not a bound class. nanobind lists every instance of those in one table,
// which a large batch would grow, and it cannot survive a failure to grow it.
constexpr const char* kRequestName = "reckv.Request";

std::vector<int64_t> CopyIds(nb::handle array) {
  const std::span<const int64_t> ids = SpanOf<int64_t>(array);
  return {ids.begin(), ids.end()};
}

nb::capsule MakeRequest(UserId user, nb::handle context, nb::handle items, nb::handle actions,
                        nb::handle candidates, const RankingOptions& ranking, nb::handle timestamps,
                        std::optional<int64_t> time, int64_t retrieve, bool exclude_seen,
                        bool user_vector) {
  return Owner(Request{.user = user,
                       .context = CopyIds(context),
                       .items = CopyIds(items),
                       .actions = CopyIds(actions),
                       .candidates = CopyIds(candidates),
                       .timestamps = CopyIds(timestamps),
                       .time = time,
                       .retrieve = retrieve,
                       .exclude_seen = exclude_seen,
                       .user_vector = user_vector,
                       .ranking = ranking},
               kRequestName);
}

// Unlike nb::make_tuple, this reports a lack of memory, and so needs no headroom.
nb::object ToPair(const RankedItem& ranked) {
  const auto take = [](PyObject* made) {
    if (made == nullptr) throw nb::python_error();
    return nb::steal(made);
  };
  const nb::object item = take(PyLong_FromLongLong(ranked.item));
  const nb::object score = take(PyFloat_FromDouble(ranked.score));
  return take(PyTuple_Pack(2, item.ptr(), score.ptr()));
}

// Only an engine's answers have been in a batch, and have timings.
nb::object ToDict(const Timings& timings) {
  if (timings.batch_size == 0) return nb::none();
  RequireHeadroom();
  nb::dict dict;
  dict["queue_ms"] = 1000 * ToSeconds(timings.queue);
  dict["loads_ms"] = 1000 * ToSeconds(timings.loads);
  dict["compute_ms"] = 1000 * ToSeconds(timings.compute);
  dict["batch_size"] = timings.batch_size;
  return dict;
}

nb::list Forward(const Handle<Model>& self, const nb::list& requests,
                 const Handle<KvCache>* cache_handle) {
  std::vector<Request> batch;
  batch.reserve(requests.size());
  for (const nb::handle request : requests) batch.push_back(RequestIn(request));
  const std::shared_ptr<Model> model = self.Get();
  const std::shared_ptr<KvCache> cache = cache_handle ? cache_handle->Get() : nullptr;
  std::vector<Answer> answers = Take(Unlocked([&] {
    return cache ? model->forward_with_kvcache(batch, *cache) : model->forward_nokvcache(batch);
  }));
  RequireHeadroom();
  nb::list list;
  for (Answer& answer : answers) list.append(FieldsOf(std::move(answer), model->num_outputs()));
  return list;
}

void Prefetch(const Handle<Model>& self, nb::handle request, const Handle<KvCache>& cache) {
  Check(self.Call(&Model::Prefetch, RequestIn(request), *cache.Get()));
}

nb::tuple LayoutOf(const Handle<Model>& self) {
  const KvLayout layout = self.Call(&Model::kv_layout);
  Check(self.Call(&Model::CheckHealth));  // Reading the tables may have failed.
  return FieldsOf(layout);
}

}  // namespace

const Request& RequestIn(nb::handle capsule) {
  const void* const request = PyCapsule_GetPointer(capsule.ptr(), kRequestName);
  if (request == nullptr) throw nb::python_error();
  return *static_cast<const Request*>(request);
}

nb::tuple FieldsOf(Answer answer, size_t outputs) {
  RequireHeadroom();
  nb::list ranked;
  for (const RankedItem& item : answer.ranked) ranked.append(ToPair(item));
  const nb::object user_vector =
      answer.user_vector.empty() ? nb::none() : ToNumpy(std::move(answer.user_vector));
  return nb::make_tuple(ToNumpy(std::move(answer.logits), outputs), ByTier(answer.tokens), ranked,
                        user_vector, ToDict(answer.timings));
}

void BindModel(nb::module_& module) {
  nb::class_<RankingOptions>(module, "RankingOptions")
      .def(nb::init<>())
      .def("set", [](RankingOptions& options, std::string_view name, const nb::bytes& text) {
        Check(options.Set(name, View(text)));
      });

  module.def("Request", MakeRequest);

  nb::class_<Handle<Model>>(module, "Model")
      .def("__init__",
           [](Handle<Model>* self, const nb::bytes& folder, const Options& options,
              const RankingOptions& defaults) {
             const std::string_view path = View(folder);
             new (self) Handle<Model>(
                 Take(Unlocked([&] { return Model::Load(path, options, defaults); })));
           })
      .def("kv_layout", LayoutOf)
      .def("num_outputs", [](const Handle<Model>& self) { return self.Get()->num_outputs(); })
      .def("device", [](const Handle<Model>& self) { return Text(self.Get()->device()); })
      .def("cpu_math", [](const Handle<Model>& self) { return self.Get()->cpu_math(); })
      .def("stats",
           [](const Handle<Model>& self) {
             const ModelStats stats = self.Get()->Stats();
             return nb::make_tuple(stats.unknown_ids, stats.audits, stats.audit_mismatches);
           })
      .def("forward", Forward, nb::arg("batch"), nb::arg("cache").none())
      .def("prefetch", Prefetch);
}

}  // namespace reckv::python
