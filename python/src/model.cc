#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/src/calls.h"
#include "reckv/hstu.h"

namespace reckv::python {
namespace {

using Ids = Vector<int64_t>;

std::vector<int64_t> Copy(const Ids& ids) { return {ids.data(), ids.data() + ids.size()}; }

// One tuple (logits, tokens, ranked) for each request.
nb::list Forward(const Handle<Model>& self, const std::vector<Request>& batch,
                 const Handle<KvCache>* cache_handle) {
  const std::shared_ptr<Model> model = self.Get();
  const std::shared_ptr<KvCache> cache = cache_handle ? cache_handle->Get() : nullptr;
  std::vector<Answer> answers = Take(Unlocked([&] {
    return cache ? model->forward_with_kvcache(batch, *cache) : model->forward_nokvcache(batch);
  }));
  const size_t outputs = model->num_outputs();
  nb::list list;
  for (Answer& answer : answers) {
    const size_t candidates = answer.logits.size() / outputs;
    nb::list ranked;
    for (const auto& [item, score] : answer.ranked) ranked.append(nb::make_tuple(item, score));
    list.append(nb::make_tuple(ToNumpy(std::move(answer.logits), {candidates, outputs}),
                               ByTier(answer.tokens), ranked));
  }
  return list;
}

void Prefetch(const Handle<Model>& self, const Request& request, const Handle<KvCache>& handle) {
  const std::shared_ptr<Model> model = self.Get();
  const std::shared_ptr<KvCache> cache = handle.Get();
  Check(Unlocked([&] { return model->Prefetch(request, *cache); }));
}

}  // namespace

void BindModel(nb::module_& module) {
  nb::class_<RankingOptions>(module, "RankingOptions")
      .def(nb::init<>())
      .def("set", [](RankingOptions& options, std::string_view name, const nb::bytes& text) {
        Check(options.Set(name, View(text)));
      });

  nb::class_<Request>(module, "Request")
      .def("__init__",
           [](Request* self, UserId user, const Ids& context, const Ids& items, const Ids& actions,
              const Ids& candidates, const RankingOptions& ranking) {
             new (self) Request{.user = user,
                                .context = Copy(context),
                                .items = Copy(items),
                                .actions = Copy(actions),
                                .candidates = Copy(candidates),
                                .ranking = ranking};
           });

  nb::class_<Handle<Model>>(module, "Model")
      .def("__init__",
           [](Handle<Model>* self, const nb::bytes& folder, const Options& options,
              const RankingOptions& defaults) {
             const std::string_view path = View(folder);
             new (self) Handle<Model>(
                 Take(Unlocked([&] { return Model::Load(path, options, defaults); })));
           })
      .def("kv_layout",
           [](const Handle<Model>& self) {
             const std::shared_ptr<Model> model = self.Get();
             return Unlocked([&] { return model->kv_layout(); });
           })
      .def("num_outputs", [](const Handle<Model>& self) { return self.Get()->num_outputs(); })
      .def("device", [](const Handle<Model>& self) { return Text(self.Get()->device()); })
      .def("forward", Forward, nb::arg("batch"), nb::arg("cache").none())
      .def("prefetch", Prefetch);
}

}  // namespace reckv::python
