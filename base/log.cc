#include "base/log.h"

#include <cstdio>
#include <utility>

#include "base/mutex.h"

namespace reckv {
namespace {

struct Logger {
  Mutex mutex;
  LogSink sink ABSL_GUARDED_BY(mutex);
};

// Never destroyed: a cache with static lifetime still logs while the process exits.
Logger& TheLogger() {
  static auto* const logger = new Logger;
  return *logger;
}

}  // namespace

void SetLogSink(LogSink sink) {
  Logger& logger = TheLogger();
  MutexLock lock(logger.mutex);
  logger.sink = std::move(sink);
}

void Log(LogLevel level, std::string_view line) {
  Logger& logger = TheLogger();
  MutexLock lock(logger.mutex);
  if (logger.sink) {
    logger.sink(level, line);
    return;
  }
  std::fprintf(stderr, "reckv: %s%.*s\n", level == LogLevel::kWarning ? "warning: " : "",
               static_cast<int>(line.size()), line.data());
}

}  // namespace reckv
