// Runs the real programs, as a user's script would.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

#include "tests/support/temp_folder.h"

namespace reckv {

struct Outcome {
  int status = 0;  // The exit status, or minus the signal that ended the process.
  std::string out;
  std::string err;
};

class Process {
 public:
  // `command` is a line for /bin/sh, which the program replaces. It runs in `folder`, and that is
  // also its TMPDIR. stdin and stdout are pipes.
  Process(const TempFolder& folder, const std::string& command);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  void Send(std::string_view text) const;
  // Waits for one line of stdout.
  std::string ReceiveLine() const;
  // Waits until stderr holds `text`.
  void AwaitLog(std::string_view text) const;
  void StopReading();
  // Sends the signal with stdin still open, and waits for the end.
  Outcome Kill(int signal);
  // Closes stdin, and waits for the end.
  Outcome Finish();

 private:
  Outcome Wait();

  TempFolder log_;
  pid_t id_ = 0;
  int input_ = -1;
  int output_ = -1;
};

// Whether the program ended with status 2 and just one line, on stderr, that contains `text`.
testing::AssertionResult Refused(const Outcome& outcome, std::string_view text);

std::vector<std::string> Lines(const std::string& text);

// In single quotes, for the shell.
inline std::string Quoted(const std::string& path) { return "'" + path + "'"; }

}  // namespace reckv
