// Assertions on Status and Result.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string_view>
#include <utility>

#include "reckv/status.h"

namespace reckv {

inline constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;

inline const Status& StatusOf(const Status& status) { return status; }
template <typename T>
const Status& StatusOf(const Result<T>& result) {
  return result.status();
}

template <typename T>
testing::AssertionResult IsOk(const T& outcome) {
  if (StatusOf(outcome).ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << StatusOf(outcome).message();
}

// Whether `outcome` failed with `code` and a message that contains `text`.
template <typename T>
testing::AssertionResult Fails(const T& outcome, StatusCode code, std::string_view text = "") {
  const Status& status = StatusOf(outcome);
  if (status.code() == code && status.message().find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got code " << static_cast<int>(status.code()) << ": " << status.message();
}

// The value; an error ends the test, also from inside a helper.
template <typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().message());
  return *std::move(result);
}

inline void Must(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

}  // namespace reckv

#define ASSERT_OK(outcome) ASSERT_TRUE(::reckv::IsOk(outcome))
#define EXPECT_OK(outcome) EXPECT_TRUE(::reckv::IsOk(outcome))
