// The remote tier through the public API, beside a plain hiredis client on the same server. These
// suites exist only if RECKV_MICROBENCH_REMOTE_URL names one server, without a password.
#include <hiredis.h>

#include <memory>

#include "base/config/remote_url.h"
#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/scratch/scratch_cache.h"

namespace reckv::micro {
namespace {

constexpr int64_t kLayerBytes = 128 * kKiB;
constexpr int64_t kBlockBytes = 8 * kLayerBytes;
constexpr int kRemoteUsers = 4;

const char* Url() { return std::getenv("RECKV_MICROBENCH_REMOTE_URL"); }

Options RemoteOptions() {
  Options options = CpuOptions(0.125, 0.125);
  options.remote_url = Url();
  options.remote_ttl_s = 600;
  return options;
}

// A number for names that are this run's own. It is negative, where few real user ids are.
int64_t RandomId() {
  std::random_device entropy;
  return std::uniform_int_distribution<int64_t>(INT64_MIN, INT64_MIN / 2)(entropy);
}

// Read, verified and copied into the pool.
void RemoteRead(benchmark::State& state) {
  auto scratch = OrExit(bench::ScratchCache::Open(RemoteOptions(), LayoutOf(kLayerBytes)));
  KvCache& cache = scratch.cache();
  FillPool(cache);
  for (UserId user = 0; user < kRemoteUsers; ++user) {
    Serve(cache, user, TokensOf(user));
    OrExit(cache.Flush());
  }
  TimeLoads(state, cache, &TokenCounts::remote, kRemoteUsers);
  OrExit(scratch.Close());
}

using Client = std::unique_ptr<redisContext, void (*)(redisContext*)>;

Client Connect(const Endpoint& server) {
  return {redisConnect(server.host.c_str(), server.port), redisFree};
}

// As many values of the same size, so many GETs at a time, and thrown away unchecked.
void PlainRead(benchmark::State& state) {
  constexpr int kValues = kRemoteUsers * kHistoryBlocks;
  const Endpoint server = OrExit(RemoteUrl::Parse(Url())).endpoints.front();
  const std::string prefix = "reckv_microbench" + std::to_string(RandomId());
  // It has a connection of its own, because a signal may come while the other is in use.
  const cli::Cleanup erase([&] {
    const Client eraser = Connect(server);
    for (int i = 0; eraser && eraser->err == 0 && i < kValues; ++i) {
      freeReplyObject(redisCommand(eraser.get(), "DEL %s:%d", prefix.c_str(), i));
    }
  });
  const Client client = Connect(server);
  Require(client && client->err == 0, "cannot connect to the server");
  client->reader->maxbuf = 0;  // Or it would free and grow its buffer for every value.
  const auto receive = [&](int type) {
    void* reply = nullptr;
    Require(redisGetReply(client.get(), &reply) == REDIS_OK &&
                static_cast<redisReply*>(reply)->type == type,
            "a command failed; name one server, without a password");
    freeReplyObject(reply);
  };
  const std::string value(kBlockBytes, 'v');
  for (int i = 0; i < kValues; ++i) {
    const auto deferred = cli::Cleanup::DeferSignals();  // Or a value could follow its erasure.
    redisAppendCommand(client.get(), "SET %s:%d %b EX 600", prefix.c_str(), i, value.data(),
                       value.size());
    receive(REDIS_REPLY_STATUS);
  }
  int next = 0;
  for (auto _ : state) {
    for (int done = 0; done < kHistoryBlocks; done += state.range(0)) {
      for (int i = 0; i < state.range(0); ++i) {
        redisAppendCommand(client.get(), "GET %s:%d", prefix.c_str(), next++ % kValues);
      }
      for (int i = 0; i < state.range(0); ++i) receive(REDIS_REPLY_STRING);
    }
  }
  state.SetBytesProcessed(state.iterations() * kHistoryBlocks * kBlockBytes);
}

// Forget's walk over other users' values, whose size does not matter to it.
void RemoteForget(benchmark::State& state) {
  constexpr int kBlocks = 16384;
  auto scratch = OrExit(bench::ScratchCache::Open(RemoteOptions(), LayoutOf(128)));
  Serve(scratch.cache(), 0, TokensOf(0, kBlocks));
  OrExit(scratch.cache().Flush());
  // Only an ordinary cache walks the store. It writes nothing, and forgets a user who has nothing.
  KvCache cache = OrExit(KvCache::Open(RemoteOptions(), LayoutOf(128)));
  const UserId nobody = RandomId();
  for (auto _ : state) OrExit(cache.Forget(nobody));
  state.SetItemsProcessed(state.iterations() * kBlocks);
  OrExit(scratch.Close());
}

[[maybe_unused]] const bool kRemoteRegistered = [] {
  if (Url() == nullptr) return false;
  for (auto* suite : {benchmark::RegisterBenchmark("remote/verified_read", RemoteRead),
                      benchmark::RegisterBenchmark("remote/plain_read", PlainRead)
                          ->ArgName("depth")
                          ->Arg(4)
                          ->Arg(16)
                          ->Arg(64),
                      benchmark::RegisterBenchmark("remote/forget", RemoteForget)}) {
    suite->Iterations(8)->UseRealTime()->Unit(benchmark::kMillisecond);
  }
  return true;
}();

}  // namespace
}  // namespace reckv::micro
