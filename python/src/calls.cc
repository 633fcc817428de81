#include "python/src/calls.h"

#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <mutex>
#include <string>

#include "base/bad_alloc.h"
#include "reckv/log.h"

namespace reckv::python {
namespace {

constexpr size_t kMaxQueuedLines = 1024;
constexpr size_t kHeadroomBytes = size_t{32} * 1024;

struct LogQueue {
  std::mutex mutex;
  std::vector<std::pair<LogLevel, std::string>> lines;
};

// Never destroyed: a cache that Python leaks at exit may still log.
LogQueue& Queue() {
  static auto* const queue = new LogQueue;
  return *queue;
}

const char* ErrorClass(StatusCode code) {
  if (code == StatusCode::kInvalidArgument) return "InvalidArgumentError";
  return code == StatusCode::kResourceExhausted ? "ResourceExhaustedError" : "UnavailableError";
}

[[noreturn]] void SleepUntilExit() {
  while (true) pause();
}

}  // namespace

void RequireHeadroom() {
  // Python's allocator falls back on malloc, which will reuse this block.
  void* volatile const block = std::malloc(kHeadroomBytes);
  if (block == nullptr) throw std::bad_alloc();
  std::free(block);
  PrepareThreadForBadAlloc();
}

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (abi::__forced_unwind&) {
    SleepUntilExit();
  }
}

nb::str Text(std::string_view text) {
  PyObject* const decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::object ErrorOf(const Status& status) {
  RequireHeadroom();
  return nb::module_::import_("reckv.errors")
      .attr(ErrorClass(status.code()))(Text(status.message()));
}

void Check(const Status& status) {
  if (status.ok()) return;
  const nb::object error = ErrorOf(status);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void QueueLogs() {
  Queue();  // Made now, since a destructor may be its first user.
  SetLogSink([](LogLevel level, std::string_view line) {
    const std::lock_guard lock(Queue().mutex);
    if (Queue().lines.size() >= kMaxQueuedLines) return;
    UnlessOutOfMemory([&] { Queue().lines.emplace_back(level, line); });
  });
}

void DeliverLogs() {
  decltype(LogQueue::lines) lines;
  {
    const std::lock_guard lock(Queue().mutex);
    lines.swap(Queue().lines);
  }
  for (const auto& [level, line] : lines) {
    try {
      RequireHeadroom();
      const nb::object logger = nb::module_::import_("logging").attr("getLogger")("reckv");
      logger.attr(level == LogLevel::kInfo ? "info" : "warning")("%s", Text(line));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("a handler of the logger 'reckv'");
    } catch (const std::bad_alloc&) {
      return;
    } catch (abi::__forced_unwind&) {  // As in WithoutGil: a handler may let go of the GIL.
      SleepUntilExit();
    }
  }
}

}  // namespace reckv::python
