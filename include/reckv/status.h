// How RecKV reports failure. The library never exits or aborts because of input or I/O.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace reckv {

enum class StatusCode : uint8_t {
  kOk,
  kInvalidArgument,    // The caller's options, files or request are wrong; retrying will not help.
  kResourceExhausted,  // There is no room now; less work, or a later try, may fit.
  kUnavailable,        // A disk, a device or the operating system failed.
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  // One line that names the cause, the value seen and what to do.
  const std::string& message() const { return message_; }

  // The same status, with "`place`: " before an error's message.
  Status At(std::string_view place) const {
    return ok() ? *this : Status(code_, std::string(place) + ": " + message_);
  }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

// A value, or the error that prevented it. Check ok() before using * or ->.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error) : status_(std::move(error)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  T& operator*() & { return value_.value(); }
  const T& operator*() const& { return value_.value(); }
  T&& operator*() && { return std::move(value_).value(); }
  T* operator->() { return &value_.value(); }
  const T* operator->() const { return &value_.value(); }

 private:
  Status status_;
  std::optional<T> value_;
};

}  // namespace reckv
