// What became of one call, for the metrics, the statistics and the log of slow calls.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/time.h"
#include "reckv/hstu.h"

namespace reckv::serving {

enum class Outcome : uint8_t { kAnswered, kShed, kFailed, kCancelled };
inline constexpr std::array kOutcomeNames = {"answered", "shed", "failed", "cancelled"};

struct CallRecord {
  struct Version {
    std::string model;
    std::string version;
  };
  // One user's request.
  struct User {
    size_t model = 0;         // An index into `models`.
    Timings timings = {};     // They are zero unless it was submitted.
    TokenCounts tokens = {};  // They are zero unless it was answered.
  };
  struct Summary {
    uint64_t users = 0;
    Timings slowest;
    TokenCounts tokens;
  };

  // Covers the users of one of `models`, or else all. A call that submitted none has still queued
  // for worker threads.
  Summary Summarize(std::optional<size_t> model) const {
    Summary summary;
    for (const User& user : users) {
      if (model && user.model != *model) continue;
      ++summary.users;
      summary.tokens += user.tokens;
      if (user.timings.total() > summary.slowest.total()) summary.slowest = user.timings;
    }
    if (summary.slowest.total() == Duration::zero()) summary.slowest.queue = waited;
    return summary;
  }

  std::string_view alias;       // The alias that was called, if any. The service owns the text.
  std::vector<Version> models;  // Those that answer the call.
  std::vector<User> users;
  Outcome outcome = Outcome::kAnswered;
  Duration total = {};
  Duration waited = {};    // The part of `total` in which it waited for a worker thread.
  Duration encoding = {};  // The part of `total` after the last user's request had ended.
};

}  // namespace reckv::serving
