#include "cli/program.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/cleanup.h"
#include "cli/json.h"

namespace reckv::cli {
namespace {

constexpr size_t kMaxHeldBytes = kMiB;
constexpr int kForever = -1;
// A server ends without its last lines if stderr takes none of them for so long.
constexpr int kLastLinesMs = 1000;

struct ProgramLog {
  std::string program;
  std::mutex mutex;
  bool started = false;
  bool for_server = false;
  bool stalled = false;     // A thread waits to write what is held.
  std::string held;         // The lines that stderr has yet to get.
  uint64_t lost_lines = 0;  // Those that found `held` full, since the log last said so.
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

bool StderrHasRoom(int wait_ms) {
  pollfd out = {STDERR_FILENO, POLLOUT, 0};
  return poll(&out, 1, wait_ms) != 0;
}

// Gives false if stderr has had no room for `wait_ms`. Call it with the log's lock.
bool WriteHeld(ProgramLog& log, int wait_ms) {
  while (!log.held.empty() && StderrHasRoom(wait_ms)) {
    // A pipe that has any room takes PIPE_BUF bytes at once. Other programs may write to it too, so
    // a piece ends with a line if it can.
    const size_t bytes = std::min<size_t>(log.held.rfind('\n', PIPE_BUF - 1), PIPE_BUF - 1) + 1;
    std::fwrite(log.held.data(), 1, bytes, stderr);
    log.held.erase(0, bytes);
  }
  return log.held.empty();
}

// A server never waits for the reader of its log, since the threads that log also load its models,
// erase its users and stop it. Call this with the log's lock.
void SendHeld(ProgramLog& log) {
  if (!log.started || log.stalled || WriteHeld(log, log.for_server ? 0 : kForever)) return;
  try {
    std::thread([&log] {
      for (bool stalled = true; stalled;) {
        StderrHasRoom(kForever);
        const std::lock_guard lock(log.mutex);
        stalled = log.stalled = !WriteHeld(log, 0);
      }
    }).detach();
    log.stalled = true;
  } catch (const std::system_error&) {  // The next line tries again.
  }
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
  ProgramLog& log = TheLog();
  const std::lock_guard lock(log.mutex);
  if (!log.started) log.held.clear();
  if (const std::string& why = status.message(); !status.ok())
    log.held += log.for_server && log.started ? AsStampedLine("error: ", why) : AsLine(why);
  WriteHeld(log, log.for_server ? kLastLinesMs : kForever);
  if (status.ok()) return 0;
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
  SendHeld(log);
}

void StartLog(const Options& options) {
  Log("options: " + OptionsText(options));
  StartLog();
}

void StampLog() {
  ProgramLog& log = TheLog();
  const std::lock_guard lock(log.mutex);
  log.for_server = true;
}

void Log(std::string_view line, LogLevel level) {
  ProgramLog& log = TheLog();
  const std::lock_guard lock(log.mutex);
  if (log.held.size() >= kMaxHeldBytes) {
    ++log.lost_lines;
    return;
  }
  const auto hold = [&](std::string_view text, LogLevel its_level) {
    const bool warns = its_level == LogLevel::kWarning;
    log.held += log.for_server ? AsStampedLine(warns ? "warning: " : "info: ", text)
                               : AsLine((warns ? "warning: " : "") + std::string(text));
  };
  if (const uint64_t lost = std::exchange(log.lost_lines, 0); lost > 0)
    hold(Formatted("lost %d lines of the log; check what reads stderr", lost), LogLevel::kWarning);
  hold(line, level);
  SendHeld(log);
}

}  // namespace reckv::cli
