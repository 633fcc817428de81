#include "tests/programs/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <stdexcept>
#include <thread>
#include <utility>

#include "absl/strings/str_split.h"

namespace reckv {
namespace {

void Require(bool condition, const char* action) {
  if (!condition) throw std::runtime_error(std::string("cannot ") + action);
}

void Close(int& descriptor) {
  if (descriptor >= 0) close(std::exchange(descriptor, -1));
}

}  // namespace

Process::Process(const TempFolder& folder, const std::string& command) {
  std::string line = "cd " + Quoted(folder.path()) +
                     " && unset RECSYS_FLEXKV_CONFIG_PATH && TMPDIR=$PWD exec env " + command +
                     " 2>" + Quoted(log_.Write("stderr", ""));
  std::array<int, 2> in{};
  std::array<int, 2> out{};
  Require(pipe2(in.data(), O_CLOEXEC) == 0 && pipe2(out.data(), O_CLOEXEC) == 0, "make a pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, in[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, out[1], STDOUT_FILENO);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> arguments = {shell.data(), flag.data(), line.data(), nullptr};
  const int error = posix_spawn(&id_, shell.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  Close(in[0]);
  Close(out[1]);
  input_ = in[1];
  output_ = out[0];
  Require(error == 0, "start a shell");
}

Process::~Process() {
  if (id_ > 0) {
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }
  Close(input_);
  Close(output_);
}

void Process::Send(std::string_view text) const {
  Require(write(input_, text.data(), text.size()) == std::ssize(text), "write to the program");
}

std::string Process::ReceiveLine() const {
  std::string line;
  for (char next = 0; read(output_, &next, 1) == 1 && next != '\n';) line += next;
  return line;
}

void Process::AwaitLog(std::string_view text) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (ReadWholeFile(log_.path() / "stderr").find(text) == std::string::npos) {
    Require(std::chrono::steady_clock::now() < deadline, "find the line in the log");
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

void Process::StopReading() { Close(output_); }

Outcome Process::Kill(int signal) {
  kill(id_, signal);
  return Wait();
}

Outcome Process::Finish() {
  Close(input_);
  return Wait();
}

Outcome Process::Wait() {
  Outcome outcome;
  std::array<char, 4096> piece{};
  for (ssize_t bytes = 0; (bytes = read(output_, piece.data(), piece.size())) > 0;) {
    outcome.out.append(piece.data(), bytes);
  }
  int status = 0;
  Require(waitpid(std::exchange(id_, 0), &status, 0) > 0, "wait for the program");
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  outcome.err = ReadWholeFile(log_.path() / "stderr");
  return outcome;
}

testing::AssertionResult Refused(const Outcome& outcome, std::string_view text) {
  if (outcome.status == 2 && outcome.out.empty() && Lines(outcome.err).size() == 1 &&
      outcome.err.find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "wanted " << text << "; got status " << outcome.status
                                     << ", stdout " << outcome.out << ", stderr " << outcome.err;
}

std::vector<std::string> Lines(const std::string& text) {
  return absl::StrSplit(text, '\n', absl::SkipEmpty());
}

}  // namespace reckv
