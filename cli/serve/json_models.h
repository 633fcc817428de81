// The models `rank`, `prefetch` and `forget`, whose tensors hold the JSON of `reckv score`.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "serving/server/service.h"

namespace reckv::tools {

inline const std::vector<std::string> kJsonModelNames = {"rank", "prefetch", "forget"};

class JsonModels {
 public:
  explicit JsonModels(serving::Repository& repository);
  // Finishes the erasures that have been asked for.
  ~JsonModels();

  // They refer to this object.
  std::vector<serving::Alias> Aliases();

 private:
  struct Erasure {
    std::vector<UserId> users;
    std::vector<size_t> users_by_line;
    std::shared_ptr<serving::Call> call;
  };

  Status Forget(std::span<const std::string_view> lines, serving::Call& call);
  Status Answer(const Erasure& erasure, std::span<const uint64_t> erased_blocks) const;
  // Forgetting waits for disks and servers. All that is asked for meanwhile shares the next turn.
  void Erase();

  serving::Repository& repository_;
  const std::string scope_keys_;  // They say which replica an answer speaks for.
  Mutex mutex_;
  CondVar changed_;
  std::vector<Erasure> erasures_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread eraser_;
};

}  // namespace reckv::tools
