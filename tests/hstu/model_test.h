// The public Model over the real cache, with each answer checked against an uncached twin.
#pragma once

#include <gtest/gtest.h>

#include <thread>

#include "base/units.h"
#include "hstu/model.h"
#include "tests/support/hstu_models.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {

inline constexpr int kPageSize = 8;

inline Options CpuOptions(int threads = 2) {
  return {.device = "cpu",
          .threads = threads,
          .gpu_cache_gb = 0.01,
          .cpu_cache_gb = 0.01,
          .page_size = kPageSize,
          .prefix_cache_min_tokens = 0,
          .restore = Restore::kLoad};
}

inline ModelConfig TestConfig() {
  ModelConfig config = SmallModelConfig(DType::kBf16, 24, 2, 16);
  config.num_layers = 3;
  config.position_buckets = 64;
  config.context_tables = {"user"};
  return config;
}

inline Model MakeModel(uint64_t seed, const Options& options = CpuOptions(),
                       const ModelConfig& config = TestConfig()) {
  return Must(MakeModel(Must(RandomWeights(config, seed)), options));
}

inline double BlocksInGiB(const ModelConfig& config, int page_size, int blocks) {
  return ToGiB(2 * ElementBytes(config.dtype) * config.attention_width() * config.num_layers *
               page_size * blocks);
}

class ModelTest : public testing::Test {
 protected:
  Request NewRequest(int events, int candidates = 3) {
    return RandomRequest(weights_, events, candidates, random_);
  }

  Options SsdOptions() const {
    Options options = CpuOptions();
    options.ssd_cache_gb = 0.004;
    options.ssd_cache_dir = folder_.path();
    options.ssd_admission = SsdAdmission::kAll;
    return options;
  }

  KvCache Open(const Options& options) const {
    return Must(KvCache::Open(options, model_.kv_layout()));
  }

  // Checks each answer against the request alone, uncached, on one thread. Gives the sources.
  TokenCounts Score(const std::vector<Request>& batch, KvCache& cache) const {
    const std::vector<Answer> answers = Must(model_.forward_with_kvcache(batch, cache));
    TokenCounts total;
    for (size_t i = 0; i < batch.size(); ++i) {
      const Answer plain = Must(twin_.forward_nokvcache({&batch[i], 1}))[0];
      EXPECT_TRUE(LogitsIdentical(answers[i].logits, plain.logits)) << "request " << i;
      const TokenCounts& tokens = answers[i].tokens;
      EXPECT_EQ(tokens.gpu + tokens.cpu + tokens.ssd + tokens.computed, plain.tokens.computed);
      total += tokens;
    }
    return total;
  }

  // Leaves every block in the SSD tier alone.
  static void PushToSsd(KvCache& cache) {
    EXPECT_OK(cache.Flush());
    EXPECT_OK(cache.Evict(Tier::kGpu));
    EXPECT_OK(cache.Evict(Tier::kCpu));
  }

  // Users come back with longer, edited, shortened, slid and borrowed histories.
  TokenCounts Churn(KvCache& cache, uint64_t seed, int rounds) const {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937_64 random(seed);
    const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
    std::mt19937_64 shared(0);  // Every thread starts from the same users.
    std::vector<Request> users(6);
    for (Request& user : users) user = RandomRequest(weights_, shared() % 40, 0, shared);

    TokenCounts total;
    for (int round = 0; round < rounds && !HasFailure(); ++round) {
      std::vector<Request> batch(1 + below(3));
      for (Request& request : batch) {
        Request& user = users[below(users.size())];
        const int events = static_cast<int>(user.items.size());
        const int change = events > 60 ? 0 : below(14);
        if (change == 0) {
          user.items.resize(below(events + 1));
          user.actions.resize(user.items.size());
        } else if (change == 1 && events > 0) {
          user.actions[below(events)] ^= 1;
        } else if (change == 2 && events > 0) {
          user.items.erase(user.items.begin());
          user.actions.erase(user.actions.begin());
        } else if (change == 3) {
          user.user = users[below(users.size())].user;
        } else if (change == 4) {
          user.context[0] ^= 1;
        } else {
          AppendEvents(weights_, below(5), random, user);
        }
        request = user;
        request.candidates = RandomRequest(weights_, 0, below(4), random).candidates;
      }
      total += Score(batch, cache);
      if (below(3) == 0) {
        EXPECT_OK(cache.Flush());
      }
      if (below(4) == 0) {
        EXPECT_OK(cache.Evict(static_cast<Tier>(below(2))));
      }
      if (below(8) == 0) {
        EXPECT_OK(cache.Evict(static_cast<Tier>(below(3)), batch[0].user));
      }
    }
    return total;
  }

  void ChurnInThreads(KvCache& cache, int count, int rounds) const {
    std::vector<std::jthread> threads;
    for (int seed = 0; seed < count; ++seed)
      threads.emplace_back([&, seed] { Churn(cache, seed, rounds); });
  }

  // Room for about two long histories in memory, and not for all on the SSD.
  Options TightOptions(int page_size) const {
    Options options = SsdOptions();
    options.page_size = page_size;
    options.gpu_cache_gb = BlocksInGiB(weights_.config, page_size, 200 / page_size);
    options.cpu_cache_gb = BlocksInGiB(weights_.config, page_size, 300 / page_size);
    options.ssd_cache_gb = 0.002;
    return options;
  }

  // Its workspace is so small that most cold batches take several passes.
  Model model_ = Must(MakeModel(Must(RandomWeights(TestConfig(), 1)), CpuOptions(3),
                                100 * PassBudget(TestConfig()).Bytes(1, 0)));
  Model twin_ = MakeModel(1, CpuOptions(1));
  const Weights weights_ = WeightsOf(model_);
  std::mt19937_64 random_{7};
  TempFolder folder_;
};

}  // namespace reckv
