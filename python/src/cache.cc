#include <nanobind/stl/array.h>

#include <numeric>

#include "python/src/calls.h"

namespace reckv::python {
namespace {

using Cache = Handle<KvCache>;

nb::dict ToDict(const LatencyHistogram& histogram) {
  nb::dict dict;
  dict["bounds_us"] = LatencyHistogram::kBoundsUs;
  dict["counts"] = histogram.counts;
  dict["sum_us"] = histogram.sum_us;
  return dict;
}

nb::dict ToDict(const CacheStats& stats) {
  RequireHeadroom();
  nb::dict dict;
  dict["device"] = Text(stats.device);
  dict["io_engine"] = Text(stats.io_engine);
  dict["direct_io"] = stats.direct_io;
  dict["registered_buffers"] = stats.registered_buffers;
  dict["offload_codec"] = Text(stats.offload_codec);
  dict["tokens"] = ByTier(stats.tokens);
  dict["blocks"] = ByTier(stats.blocks);
  dict["capacity_blocks"] = ByTier(stats.capacity_blocks);
  dict["evicted_blocks"] = ByTier(stats.evicted_blocks);
  dict["block_bytes"] = ByTier(stats.block_bytes);
  dict["bytes_loaded_from"] = ByTier(stats.bytes_loaded_from);
  dict["request_latency"] = ToDict(stats.request_latency);
  dict["stall"] = ToDict(stats.stall);
  for (const auto& [name, value] : stats.Counters()) dict[Text(name)] = value;
  return dict;
}

KvLayout ToLayout(const LayoutFields& fields) {
  const auto [layers, heads, head_dim, dtype, version, arithmetic, width, input_type] = fields;
  const LayerInputs inputs = {width, LayerInputs::Type{input_type}};
  return {layers, heads, head_dim, DType{dtype}, std::string(version), arithmetic, inputs};
}

void Open(Cache* self, const Options& options, const LayoutFields& layout) {
  new (self) Cache(Take(Unlocked([&] { return KvCache::Open(options, ToLayout(layout)); })));
}

// Gives two flags for each block: whether it is on the gpu, and whether it is below.
nb::object Peek(const Cache& self, UserId user, nb::handle tokens) {
  const History history = {user, SpanOf<uint64_t>(tokens)};
  std::vector<uint8_t> flags;
  for (const BlockPresence& block : Take(self.Call(&KvCache::Peek, history))) {
    flags.insert(flags.end(), {block.on_gpu, block.below});
  }
  return ToNumpy(std::move(flags), 2);
}

uint64_t Forget(const Cache& self, nb::handle array) {
  const std::span<const UserId> users = SpanOf<UserId>(array);
  std::vector<uint64_t> erased(users.size());
  Check(self.Call([&](KvCache& cache) { return cache.ForgetUsers(users, erased); }));
  return std::reduce(erased.begin(), erased.end());
}

}  // namespace

nb::tuple FieldsOf(const KvLayout& layout) {
  RequireHeadroom();
  return nb::make_tuple(layout.num_layers, layout.num_heads, layout.head_dim,
                        static_cast<int>(layout.dtype), Text(layout.model_version),
                        layout.arithmetic_version, layout.inputs.width,
                        static_cast<int>(layout.inputs.type));
}

void BindCache(nb::module_& module) {
  nb::class_<Cache>(module, "KvCache")
      .def("__init__", Open)
      .def("close",
           [](Cache& self) {
             self.Close();
             DeliverLogs();
           })
      .def("share",
           [](const Cache& self, const LayoutFields& layout) {
             return Cache(Take(self.Call(&KvCache::Share, ToLayout(layout))));
           })
      .def("peek", Peek)
      .def("prefetch",
           [](const Cache& self, UserId user, nb::handle tokens) {
             self.Call(&KvCache::Prefetch, History{user, SpanOf<uint64_t>(tokens)});
           })
      .def("evict",
           [](const Cache& self, uint8_t tier, std::optional<UserId> user) {
             Check(self.Call(&KvCache::Evict, Tier{tier}, user));
           })
      .def("forget", Forget)
      .def("flush", [](const Cache& self) { Check(self.Call(&KvCache::Flush)); })
      .def("stats", [](const Cache& self) { return ToDict(self.Call(&KvCache::Stats)); })
      .def("metrics",
           [](const Cache& self) { return Text(PrometheusText(self.Call(&KvCache::Stats))); });
}

}  // namespace reckv::python
