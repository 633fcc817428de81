#include "reckv/stack.h"

#include "python/src/calls.h"

namespace reckv::python {
namespace {

using Rows = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig>;
// It is never converted, since a copy would be written in its place.
using States = nb::ndarray<float, nb::ndim<2>, nb::c_contig>;

// Keeps a batch's arrays alive while the library uses them in place.
class Borrower {
 public:
  explicit Borrower(size_t width) : width_(width) {}

  // Each may be None. Sets the request's vectors, its states and their device.
  void Borrow(nb::handle history, nb::handle candidates, nb::handle states, StackRequest& request) {
    device_.reset();
    request.history = Read("history", history);
    request.candidates = Read("candidates", candidates);
    request.states = Write(states, std::max<size_t>(request.candidates.rows, 1));
    request.cuda_device = device_.value_or(-1);
  }

  // Does the same for a batch that shares one matrix of vectors and one of states. `packed` is the
  // fields of the Python class Packed.
  void BorrowPacked(nb::handle packed, std::span<StackRequest> batch) {
    StackRequest whole;
    Borrow(nb::none(), packed[0], packed[1], whole);
    const Vectors& all = whole.candidates;
    const auto rows = [&](int64_t first, int64_t count) {
      const size_t offset = first * width_ * ElementBytes(all.dtype);
      return Vectors{static_cast<const std::byte*>(all.data) + offset, count, all.dtype};
    };
    const nb::object places = packed[2];
    for (size_t i = 0; i < batch.size(); ++i) {
      const auto [first, end, candidates] =
          nb::cast<std::tuple<int64_t, int64_t, int64_t>>(places[i]);
      if (first < 0 || end < first || end > all.rows || candidates < 0 ||
          candidates > all.rows - end || (first == end && candidates == 0)) {
        Check(InvalidArgument(
            "request %d has the rows %d to %d and %d candidates; give at least one of the %d rows",
            i, first, end, candidates, all.rows));
      }
      batch[i].history = rows(first, end - first);
      batch[i].candidates = rows(end, candidates);
      batch[i].states = whole.states + (candidates > 0 ? end : end - 1) * width_;
      batch[i].cuda_device = whole.cuda_device;
    }
  }

 private:
  Vectors Read(const char* name, nb::handle array) {
    if (array.is_none()) return {};
    RequireHeadroom();
    Rows& rows = rows_.emplace_back();
    const std::optional<DType> dtype = nb::try_cast(array, rows) ? TypeOf(rows) : std::nullopt;
    if (!dtype || rows.shape(1) != width_) {
      Check(InvalidArgument(
          "%s is not a matrix of %d columns; give one of float32, float16 or bfloat16", name,
          width_));
    }
    NoteDevice(name, rows.device_type(), rows.device_id());
    return {rows.data(), static_cast<int64_t>(rows.shape(0)), dtype.value_or(DType::kFp32)};
  }

  float* Write(nb::handle array, size_t rows) {
    if (array.is_none()) return nullptr;
    RequireHeadroom();
    States& states = states_.emplace_back();
    if (!nb::try_cast(array, states, /*convert=*/false) || states.shape(0) != rows ||
        states.shape(1) != width_) {
      Check(InvalidArgument(
          "states cannot be written; give a contiguous float32 matrix of %d by %d", rows, width_));
    }
    NoteDevice("states", states.device_type(), states.device_id());
    return states.data();
  }

  void NoteDevice(const char* name, int type, int id) {
    const bool on_host = type == nb::device::cpu::value || type == nb::device::cuda_host::value;
    const int device = on_host ? -1 : id;
    if ((!on_host && type != nb::device::cuda::value) || device_.value_or(device) != device) {
      Check(InvalidArgument(
          "%s is on the wrong device; give all of a request in host memory, or all on one CUDA GPU",
          name));
    }
    device_ = device;
  }

  static std::optional<DType> TypeOf(const Rows& rows) {
    for (const DType dtype : {DType::kFp32, DType::kFp16, DType::kBf16}) {
      if (rows.dtype() == DlpackType(dtype)) return dtype;
    }
    return std::nullopt;
  }

  size_t width_;
  std::optional<int> device_;  // Of the request that is being read.
  std::vector<Rows> rows_;
  std::vector<States> states_;
};

// Takes tuples of StackRequest's fields, and gives a tuple (states, tokens) for each.
nb::list ForwardStack(const Handle<Stack>& self, const nb::list& requests,
                      const Handle<KvCache>* cache_handle, uintptr_t stream, nb::handle packed) {
  const size_t width = self.Get()->hidden_size();
  const std::shared_ptr<KvCache> cache = cache_handle ? cache_handle->Get() : nullptr;
  Borrower borrower(width);
  std::vector<StackRequest> batch;
  for (const nb::handle fields : requests) {
    batch.push_back({.user = nb::cast<UserId>(fields[0]),
                     .timestamps = SpanOf<int64_t>(fields[3]),
                     .time = nb::cast<std::optional<int64_t>>(fields[4]),
                     .keys = SpanOf<uint64_t>(fields[5]),
                     .scaling_seqlen = nb::cast<float>(fields[6])});
    borrower.Borrow(fields[1], fields[2], fields[7], batch.back());
  }
  if (!packed.is_none()) borrower.BorrowPacked(packed, batch);
  std::vector<StackAnswer> answers =
      Take(self.Call(&Stack::Forward, batch, cache.get(), ToStream(stream)));
  RequireHeadroom();
  nb::list list;
  for (StackAnswer& answer : answers) {
    list.append(nb::make_tuple(ToNumpy(std::move(answer.states), width), ByTier(answer.tokens)));
  }
  return list;
}

}  // namespace

void BindStack(nb::module_& module) {
  nb::class_<Handle<Stack>>(module, "Stack")
      .def("__init__",
           [](Handle<Stack>* self, const nb::bytes& folder, const Options& options) {
             const std::string_view path = View(folder);
             new (self) Handle<Stack>(Take(Unlocked([&] { return Stack::Load(path, options); })));
           })
      .def("kv_layout",
           [](const Handle<Stack>& self) { return FieldsOf(self.Call(&Stack::kv_layout)); })
      .def("device", [](const Handle<Stack>& self) { return Text(self.Get()->device()); })
      .def("hidden_size", [](const Handle<Stack>& self) { return self.Get()->hidden_size(); })
      .def("forward", ForwardStack, nb::arg("batch"), nb::arg("cache").none(), nb::arg("stream"),
           nb::arg("packed").none());
}

}  // namespace reckv::python
