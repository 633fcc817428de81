// How every program starts, logs and ends.
#pragma once

#include <future>
#include <span>
#include <string>
#include <string_view>

#include "reckv/log.h"
#include "reckv/options.h"
#include "reckv/status.h"

namespace reckv::cli {

using Arguments = std::span<const std::string>;

// Runs `body` on the arguments after the program's name, and gives the exit status: 0; 1 for
// kUnavailable; 2 for bad input or a size that cannot fit. An error becomes one line on stderr.
// SIGINT, SIGTERM and SIGHUP run every Cleanup and end the process, whatever `body` is doing.
int Main(std::string_view name, int argc, char** argv, Status (*body)(Arguments));

// From now on the first of those signals only gives the future its number. A second ends the
// process.
std::future<int> CatchStopSignal();

// Log lines are held back at first, so that a refusal is the only line on stderr. Call this when
// the input has passed its checks; it prints them, and all later ones as they come.
void StartLog();
// The same, after a line with the effective options.
void StartLog(const Options& options);

// For a program that runs for days. From now on each log line has the time and its level, and no
// thread waits for a stderr that is not being read.
void StampLog();

// Logs one line, under the program's name.
void Log(std::string_view line, LogLevel level = LogLevel::kInfo);

}  // namespace reckv::cli
