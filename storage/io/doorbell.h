#pragma once

#include <chrono>
#include <memory>

#include "reckv/status.h"
#include "storage/io/file.h"

namespace reckv {

// Wakes one sleeping thread. It is an eventfd, so the kernel can ring it as well as other threads.
class Doorbell {
 public:
  static Result<std::shared_ptr<Doorbell>> Create();

  explicit Doorbell(int fd) : file_(fd) {}

  int fd() const { return file_.fd(); }
  void Ring() const;
  // True once the bell has rung since the last return. False after `timeout`, or on a signal.
  bool Wait(std::chrono::nanoseconds timeout) const;

 private:
  const File file_;
};

}  // namespace reckv
