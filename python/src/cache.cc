#include <nanobind/stl/optional.h>

#include <numeric>

#include "python/src/calls.h"

namespace reckv::python {
namespace {

using Cache = Handle<KvCache>;

nb::dict ToDict(const LatencyHistogram& histogram) {
  const auto to_list = [](const auto& values) {
    nb::list list;
    for (const uint64_t value : values) list.append(value);
    return list;
  };
  nb::dict dict;
  dict["bounds_us"] = to_list(LatencyHistogram::kBoundsUs);
  dict["counts"] = to_list(histogram.counts);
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

template <typename Call>
auto With(const Cache& handle, const Call& call) {
  const std::shared_ptr<KvCache> cache = handle.Get();
  return Unlocked([&] { return call(*cache); });
}

// bool [blocks][2]: whether each block is on the gpu, and whether it is below.
nb::object Peek(const Cache& self, UserId user, nb::handle array) {
  const auto tokens = ToVector<uint64_t>(array);
  const auto blocks = Take(With(self, [&](const KvCache& cache) {
    return cache.Peek({user, {tokens.data(), tokens.size()}});
  }));
  std::vector<uint8_t> flags;
  for (const BlockPresence& block : blocks) {
    flags.insert(flags.end(), {block.on_gpu, block.below});
  }
  return ToNumpy(std::move(flags), {blocks.size(), 2});
}

}  // namespace

void BindCache(nb::module_& module) {
  nb::class_<Cache>(module, "KvCache")
      .def("__init__",
           [](Cache* self, const Options& options, const KvLayout& layout) {
             new (self) Cache(Take(Unlocked([&] { return KvCache::Open(options, layout); })));
           })
      .def("close",
           [](Cache& self) {
             self.Close();
             DeliverLogs();
           })
      .def("share",
           [](const Cache& self, const KvLayout& layout) {
             return Cache(Take(With(self, [&](KvCache& cache) { return cache.Share(layout); })));
           })
      .def("peek", Peek)
      .def("prefetch",
           [](const Cache& self, UserId user, nb::handle array) {
             const auto tokens = ToVector<uint64_t>(array);
             With(self, [&](KvCache& cache) {
               cache.Prefetch({user, {tokens.data(), tokens.size()}});
             });
           })
      .def(
          "evict",
          [](const Cache& self, uint8_t tier, std::optional<UserId> user) {
            Check(With(self,
                       [&](KvCache& cache) { return cache.Evict(static_cast<Tier>(tier), user); }));
          },
          nb::arg("tier"), nb::arg("user").none())
      .def("forget",
           [](const Cache& self, nb::handle array) {
             const auto users = ToVector<UserId>(array);
             std::vector<uint64_t> erased(users.size());
             Check(With(self, [&](KvCache& cache) {
               return cache.ForgetUsers({users.data(), users.size()}, erased);
             }));
             return std::reduce(erased.begin(), erased.end());
           })
      .def("flush",
           [](const Cache& self) {
             Check(With(self, [](KvCache& cache) { return cache.Flush(); }));
           })
      .def("stats",
           [](const Cache& self) {
             return ToDict(With(self, [](KvCache& cache) { return cache.Stats(); }));
           })
      .def("metrics", [](const Cache& self) {
        return Text(With(self, [](KvCache& cache) { return PrometheusText(cache.Stats()); }));
      });
}

}  // namespace reckv::python
