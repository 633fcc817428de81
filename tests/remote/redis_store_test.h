// A fixture for the Redis client alone, without a cache above it.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "reckv/log.h"
#include "storage/remote_store.h"
#include "tests/remote/redis_server.h"
#include "tests/support/status.h"

namespace reckv {

class RedisStoreTest : public testing::Test {
 protected:
  using Op = RemoteRequest::Op;
  using Outcomes = std::vector<RemoteOutcome>;

  RedisStoreTest() {
    SetLogSink([this](LogLevel, std::string_view line) {
      const std::scoped_lock lock(log_mutex_);
      log_.append(line).push_back('\n');
    });
  }
  ~RedisStoreTest() override {
    store.reset();
    SetLogSink(nullptr);
  }
  void SetUp() override {
    if (!HaveRedisServer()) GTEST_SKIP() << "redis-server is not installed";
  }

  // `address` may start with credentials.
  Status Open(const std::string& address) { return OpenUrl("redis://" + address); }
  Status OpenUrl(const std::string& url) {
    store.reset();
    Result<std::unique_ptr<RemoteStore>> opened =
        OpenRedisStore({.url = url, .timeout = timeout, .doorbell = Must(Doorbell::Create())});
    if (!opened.ok()) return opened.status();
    store = *std::move(opened);
    return {};
  }
  // Makes a user who may run only what moves blocks, and `more`. Gives the credentials.
  static std::string Restrict(const RedisServer& server, const RedisServer::Words& more = {}) {
    RedisServer::Words rules = {"ACL",   "SETUSER", "ranker", "on",        ">word",  "~reckv:*",
                                "+ping", "+set",    "+scan",  "+getrange", "+unlink"};
    rules.insert(rules.end(), more.begin(), more.end());
    server.Call(rules);
    return "ranker:word@";
  }

  // Submits `ops` on one key together.
  void Submit(const std::vector<Op>& ops, uint64_t key) {
    std::vector<RemoteRequest> requests;
    requests.reserve(ops.size());
    for (const Op op : ops) {
      requests.push_back({.op = op, .key = {1, key}, .bytes = value_, .tag = requests.size()});
    }
    store->Submit(requests);
  }
  Outcomes Await(size_t count) {
    std::vector<RemoteCompletion> completions;
    Eventually("completed", [&] {
      store->Reap(completions);
      return completions.size() >= count;
    });
    Outcomes outcomes(count);
    for (const auto [tag, outcome] : completions) outcomes.at(tag) = outcome;
    return outcomes;
  }
  RemoteOutcome Do(Op op, uint64_t key = 0) {
    Submit({op}, key);
    return Await(1).front();
  }
  void AwaitStored(uint64_t key) {
    Eventually("stored", [&] { return Do(Op::kWrite, key) == RemoteOutcome::kDone; });
  }

  // Erases every value. `meanwhile` runs once, when the first has been read.
  Status Sweep(const std::function<void()>& meanwhile = [] {}) {
    std::once_flag once;
    return store->EraseIf(1, [&](std::span<const std::byte>) {
      std::call_once(once, meanwhile);
      return true;
    });
  }

  size_t TimesLogged(const std::string& text) {
    const std::scoped_lock lock(log_mutex_);
    return std::vector<std::string>(absl::StrSplit(log_, text)).size() - 1;
  }

  std::chrono::milliseconds timeout{20000};
  std::unique_ptr<RemoteStore> store;

 private:
  std::vector<std::byte> value_ = std::vector<std::byte>(64);
  std::mutex log_mutex_;
  std::string log_;
};

}  // namespace reckv
