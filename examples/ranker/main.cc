// The whole ranker, served from several threads that share one model and one cache.
// Usage: ranker tests/data/models/items-only
#include <future>
#include <iostream>
#include <vector>

#include "reckv/hstu.h"
#include "reckv/log.h"

namespace {

// One user's session: each visit ranks a slate, and the user takes its first items.
reckv::Status Serve(const reckv::Model& model, reckv::KvCache& cache, reckv::UserId user) {
  reckv::Request request = {.user = user};
  for (int event = 0; event < 256; ++event) request.items.push_back((user + 7 * event) % 200);
  for (int item = 200; item < 300; ++item) request.candidates.push_back(item);
  request.ranking.top_k = 5;
  request.ranking.presence_penalty = 10;  // Against showing an item again.

  for (int visit = 0; visit < 8; ++visit) {
    const auto answers = model.forward_with_kvcache({&request, 1}, cache);
    if (!answers.ok()) return answers.status();
    for (const auto& [item, score] : answers->front().ranked) request.items.push_back(item);
  }
  return {};
}

int Fail(const reckv::Status& status) {
  std::cerr << "ranker: " << status.message() << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: ranker MODEL_FOLDER\n";
    return 2;
  }
  reckv::SetLogSink([](reckv::LogLevel level, std::string_view line) {
    if (level == reckv::LogLevel::kWarning) std::cerr << "ranker: warning: " << line << '\n';
  });

  const reckv::Options options = {.gpu_cache_gb = 0.125, .cpu_cache_gb = 0.25};
  const reckv::Result<reckv::Model> model = reckv::Model::Load(argv[1], options);
  if (!model.ok()) return Fail(model.status());
  reckv::Result<reckv::KvCache> cache = reckv::KvCache::Open(options, model->kv_layout());
  if (!cache.ok()) return Fail(cache.status());

  std::vector<std::future<reckv::Status>> sessions;
  for (const reckv::UserId user : {1, 2, 3, 4}) {
    sessions.push_back(
        std::async(std::launch::async, [&, user] { return Serve(*model, *cache, user); }));
  }
  for (std::future<reckv::Status>& session : sessions) {
    if (const reckv::Status status = session.get(); !status.ok()) return Fail(status);
  }

  const reckv::CacheStats stats = cache->Stats();
  std::cout << stats.requests << " requests: " << stats.tokens.gpu << " history tokens reused, "
            << stats.tokens.computed << " computed\n";
}
