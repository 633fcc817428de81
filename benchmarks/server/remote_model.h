// A model that a running server or proxy serves. It is only asked, scored with and told to
// prefetch, so nothing on the server is erased or flushed.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "benchmarks/replay/send_load.h"
#include "benchmarks/server/tensors.h"
#include "benchmarks/settings/workload_flags.h"

namespace reckv::bench {

// What a server says of a model.
struct ModelFacts {
  std::string name;
  bool retrieves = false;
  bool uses_time = false;
  bool gives_timings = false;
  std::map<std::string, std::string> parameters;  // Those of the model's config.
};

// How all calls ended, those of a warm-up included. No call is tried twice.
struct CallCounts {
  struct Cause {
    uint64_t calls = 0;
    std::string first;  // A line about the first of them.
  };

  uint64_t answered = 0;
  uint64_t prefetches = 0;  // That the server accepted.
  uint64_t shed = 0;
  uint64_t failed = 0;
  std::map<std::string, Cause> causes;       // Of the shed and the failed.
  std::map<std::string, uint64_t> versions;  // Of the answered.
};

class RemoteModel final : public Target {
 public:
  // Fails unless the server has the model ready. With no name, that is its only one.
  static Result<std::unique_ptr<RemoteModel>> Connect(const ServerSettings& settings);

  const ModelFacts& facts() const { return facts_; }
  // Call this before the first request.
  void set_takes_actions(bool takes) { takes_actions_ = takes; }

  // A prefetch that fails is only counted.
  Status Prefetch(Request request) override;
  void Submit(Request request, Deadline deadline, Engine::Done done) override;

  // Waits for the open calls.
  CallCounts Counts();

 private:
  RemoteModel(ServerSettings settings, std::unique_ptr<cli::HttpClient> client)
      : settings_(std::move(settings)), client_(std::move(client)) {}

  Result<std::string> FindOnlyModel();
  Status ReadFacts();
  void Send(const Request& request, Wanted wanted, Engine::Done done);
  Result<Answer> Count(const cli::HttpReply& reply, Wanted wanted, size_t candidates);

  const ServerSettings settings_;
  ModelFacts facts_;
  std::string model_url_;
  bool takes_actions_ = false;
  Mutex mutex_;
  CallCounts counts_ ABSL_GUARDED_BY(mutex_);
  // It comes last, so that its calls end before the rest is destroyed.
  const std::unique_ptr<cli::HttpClient> client_;
};

}  // namespace reckv::bench
