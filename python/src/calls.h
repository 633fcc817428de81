// How the bindings call the library: without the GIL, with errors as exceptions.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <new>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status.h"
#include "reckv/hstu.h"
#include "reckv/kv_cache.h"

namespace reckv::python {

namespace nb = nanobind;

// nanobind aborts the process if an allocation fails inside it. So the bindings use none of its
// casters that copy (those of std::vector and std::string), and call this before they have it make
// or read an array or a container, which takes a few hundred bytes. It throws std::bad_alloc, which
// becomes MemoryError, unless much more than that is free.
void RequireHeadroom();

// The span is valid for as long as the caller holds `array`, which is never converted.
template <typename T>
std::span<const T> SpanOf(nb::handle array) {
  RequireHeadroom();
  using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  const auto values = nb::cast<Vector>(array, /*convert=*/false);
  return {values.data(), values.size()};
}

constexpr nb::dlpack::dtype DlpackType(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  return {static_cast<uint8_t>(dtype == DType::kBf16 ? Code::Bfloat : Code::Float),
          static_cast<uint8_t>(8 * ElementBytes(dtype)), 1};
}

// For a destructor's or a logger's work, where a lack of memory can be reported to nobody.
template <typename Call>
void UnlessOutOfMemory(const Call& call) {
  try {
    call();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
}

inline std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream as a number.
inline Stream ToStream(uintptr_t stream) { return reinterpret_cast<Stream>(stream); }

// Paths and quoted input may hold bytes that are not UTF-8.
nb::str Text(std::string_view text);

// An instance of the class that Check raises.
nb::object ErrorOf(const Status& status);
// Raises the class of reckv.errors that stands for the status's code.
void Check(const Status& status);
template <typename T>
T Take(Result<T> result) {
  Check(result.status());
  return *std::move(result);
}

// The library logs from its own threads and under its own locks, where waiting for the GIL could
// deadlock. So lines are queued, and the next call from Python hands them to `logging`.
void QueueLogs();
void DeliverLogs();

// Lets go of the GIL for its lifetime. Python before 3.14 ends a daemon thread that asks for it
// back during shutdown by unwinding its stack, which through nanobind's guard aborts the process.
// This one leaves such a thread asleep.
class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* const thread_ = PyEval_SaveThread();
};

// Runs `call`, which may not touch Python objects, while other Python threads run.
template <typename Call>
auto Unlocked(const Call& call) {
  RequireHeadroom();
  struct Delivery {
    ~Delivery() { DeliverLogs(); }
  } const delivery;
  const WithoutGil released;
  return call();
}

// Python's hold on an object that owns threads. They do not survive a fork, so in a child the
// object is neither used nor destroyed. Use it with the GIL held.
template <typename T>
class Handle {
 public:
  explicit Handle(T value) : Handle(std::make_shared<T>(std::move(value))) {}
  explicit Handle(std::shared_ptr<T> value) : value_(std::move(value)) {}
  Handle(const Handle&) = default;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { Close(); }

  // The copy keeps the object alive through a call, even if another thread closes it meanwhile.
  std::shared_ptr<T> Get() const {
    if (pid_ != getpid()) {
      Check(InvalidArgument(
          "this object was made before a fork, and its threads stayed behind; make it in the "
          "child process"));
    }
    if (!value_) Check(InvalidArgument("the cache is closed; open a new one"));
    return value_;
  }

  // Calls a method of the object, or a function that takes the object first, without the GIL.
  template <typename Method, typename... Arguments>
  auto Call(const Method& method, Arguments&&... arguments) const {
    const std::shared_ptr<T> value = Get();
    return Unlocked([&] { return std::invoke(method, *value, arguments...); });
  }

  void Close() {
    std::shared_ptr<T> last = std::move(value_);
    if (pid_ != getpid()) {
      // A reference that is never destroyed, and takes no memory to keep.
      alignas(std::shared_ptr<T>) static std::byte kept[sizeof(last)];
      new (kept) std::shared_ptr<T>(std::move(last));
    } else if (last.use_count() == 1) {
      const WithoutGil released;
      last.reset();
    }
  }

 private:
  std::shared_ptr<T> value_;
  pid_t pid_ = getpid();
};

// Moves `value` to the heap, for as long as an array that names the capsule as its owner.
template <typename T>
nb::capsule Owner(T value, const char* name = nullptr) {  // NOLINT(*-value-param): most T move.
  RequireHeadroom();
  return nb::capsule(new T(std::move(value)), name,
                     [](void* held) noexcept { delete static_cast<T*>(held); });
}

// Makes a NumPy array that takes over `values`. It is flat unless `columns` is given.
template <typename T>
nb::object ToNumpy(std::vector<T> values, std::optional<size_t> columns = std::nullopt) {
  values.reserve(1);  // Even an empty array needs an address.
  T* const data = values.data();
  const size_t shape[] = {values.size() / columns.value_or(1), columns.value_or(1)};
  return nb::ndarray<nb::numpy, T>(data, columns ? 2 : 1, shape, Owner(std::move(values))).cast();
}

template <typename Counts>
nb::dict ByTier(const Counts& counts) {
  RequireHeadroom();
  nb::dict dict;
  dict["gpu"] = counts.gpu;
  dict["cpu"] = counts.cpu;
  dict["ssd"] = counts.ssd;
  if constexpr (requires { counts.remote; }) dict["remote"] = counts.remote;
  if constexpr (requires { counts.computed; }) dict["computed"] = counts.computed;
  return dict;
}

// Python holds a layout as a tuple of its fields, in order, which ends with those of its inputs.
using LayoutFields = std::tuple<int, int, int, uint8_t, std::string_view, uint32_t, int, uint8_t>;
nb::tuple FieldsOf(const KvLayout& layout);

// Gives the request that a capsule from _native.Request holds.
const Request& RequestIn(nb::handle capsule);
// Gives the fields of the Python class Answer, in order.
nb::tuple FieldsOf(Answer answer, size_t outputs);

void BindCache(nb::module_& module);
void BindEngine(nb::module_& module);
void BindModel(nb::module_& module);
void BindStack(nb::module_& module);
void BindStep(nb::module_& module);

}  // namespace reckv::python
