#include "cli/program.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/status.h"
#include "cli/cleanup.h"
#include "cli/json.h"

namespace reckv::cli {
namespace {

struct ProgramLog {
  std::string program;
  std::mutex mutex;
  bool started = false;
  bool stamped = false;
  std::string held;
};

// Set by CatchStopSignal, and taken by the signal.
std::atomic<std::promise<int>*> stop_request = nullptr;

// Never destroyed: other threads may log while the process exits.
ProgramLog& TheLog() {
  static auto* const log = new ProgramLog;
  return *log;
}

// A path or a value may hold a line break, and must not split the line.
std::string AsLine(std::string_view text) {
  std::string line = TheLog().program + ": " + std::string(text);
  std::replace_if(
      line.begin(), line.end(), [](unsigned char c) { return c < ' '; }, ' ');
  return line + '\n';
}

std::string AsStampedLine(const char* level, std::string_view text) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()) +
         AsLine(level + std::string(text));
}

// The next file opened would take the number of a closed stream, and receive its output. /dev/null
// opened the wrong way round keeps the number taken, and every use of it an error.
void PlugClosedStreams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

// Threads inherit the mask, so only this one receives the signals, and outside a handler it may do
// anything. Nothing need be drained first: the SSD format tolerates a kill at any moment.
void WatchForSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  struct sigaction hang_up {};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // nohup ignores it.
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals] {
    int number = 0;
    sigwait(&signals, &number);
    if (std::promise<int>* const request = stop_request.exchange(nullptr)) {
      request->set_value(number);
      sigwait(&signals, &number);
    }
    Cleanup::RunAllForExit();
    // Dying of the signal itself tells a calling script to stop as well.
    std::signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    std::raise(number);
    _exit(128 + number);  // A container's first process is immune to its own signals.
  }).detach();
}

}  // namespace

int Main(std::string_view name, int argc, char** argv, Status (*body)(Arguments)) {
  TheLog().program = name;
  SetLogSink([](LogLevel level, std::string_view line) { Log(line, level); });
  PlugClosedStreams();
  // A closed pipe or a file-size limit then fails the write, which says so and cleans up.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  Status status;
  try {
    WatchForSignals();
    status = body(std::vector<std::string>(argv + std::min(argc, 1), argv + argc));
  } catch (const std::bad_alloc&) {
    status = Unavailable("out of memory; ask for less work, or for smaller tiers");
  } catch (const std::exception& error) {
    status = Unavailable("%s", error.what());
  }
  if (status.ok()) return 0;
  const bool stamped = TheLog().stamped && TheLog().started;
  const std::string& why = status.message();
  std::fputs((stamped ? AsStampedLine("error: ", why) : AsLine(why)).c_str(), stderr);
  return status.code() == StatusCode::kUnavailable ? 1 : 2;
}

std::future<int> CatchStopSignal() {
  static auto* const request = new std::promise<int>;
  std::future<int> stopped = request->get_future();
  stop_request = request;
  return stopped;
}

void StartLog() {
  ProgramLog& log = TheLog();
  const std::lock_guard lock(log.mutex);
  log.started = true;
  std::fputs(std::exchange(log.held, {}).c_str(), stderr);
}

void StartLog(const Options& options) {
  Log("options: " + OptionsText(options));
  StartLog();
}

void StampLog() {
  ProgramLog& log = TheLog();
  const std::lock_guard lock(log.mutex);
  log.stamped = true;
}

void Log(std::string_view line, LogLevel level) {
  ProgramLog& log = TheLog();
  const std::lock_guard lock(log.mutex);
  const bool warns = level == LogLevel::kWarning;
  const std::string text = log.stamped ? AsStampedLine(warns ? "warning: " : "info: ", line)
                                       : AsLine((warns ? "warning: " : "") + std::string(line));
  if (log.started) {
    std::fputs(text.c_str(), stderr);
  } else {
    log.held += text;
  }
}

}  // namespace reckv::cli
