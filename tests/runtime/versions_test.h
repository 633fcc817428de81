// A fixture for tests of which users' blocks stay, under several versions of the toy model.
#pragma once

#include "tests/support/cache_test.h"

namespace reckv {

class VersionsTest : public CacheTest {
 protected:
  VersionsTest() { machine.emplace(/*seed=*/1); }

  // Histories here have eight blocks.
  static ToyHistory Of(UserId user) { return HistoryOf(user, 256); }
  std::vector<BlockPresence> Peek(UserId user) {
    return Must(cache().Peek({user, Of(user).tokens}));
  }
  int64_t OnGpu(UserId user) {
    return std::ranges::count(Peek(user), true, &BlockPresence::on_gpu);
  }
  int64_t Below(UserId user) { return std::ranges::count(Peek(user), true, &BlockPresence::below); }
  TokenCounts ServeOn(KvCache& version, UserId user, const BeginOptions& begin = {}) {
    ToyPass pass(version.layout(), {Of(user)});
    Must(pass.Begin(version, begin));
    Must(pass.Finish());
    return pass.tokens();
  }
  KvCache Share(const char* version) {
    KvLayout other = layout;
    other.model_version = version;
    return Must(cache().Share(other));
  }
};

}  // namespace reckv
