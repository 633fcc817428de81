// Answers from outputs, beside a twin that sorts everything; and what finishing takes.
#include "hstu/output/finisher.h"

#include <bit>
#include <numeric>
#include <set>

#include "hstu/output/ranking.h"
#include "tests/hstu/model_test.h"

namespace reckv {
namespace {

// The rules of RankingOptions, as they are written.
std::vector<RankedItem> RankSlowly(const Request& request, std::vector<RankedItem> items) {
  const RankingOptions options = Must(ResolveRanking(request.ranking, {}, 1));
  const std::set<int64_t> seen(request.items.begin(), request.items.end());
  if (request.exclude_seen)
    std::erase_if(items, [&](const RankedItem& one) { return seen.contains(one.item); });
  for (auto& [item, score] : items) {
    if (!seen.contains(item)) continue;
    score = score > 0 ? score / *options.repetition_penalty : score * *options.repetition_penalty;
    score -= *options.presence_penalty;
  }
  std::stable_sort(items.begin(), items.end(), [](const RankedItem& a, const RankedItem& b) {
    return a.score > b.score || (std::isnan(b.score) && !std::isnan(a.score));
  });
  const auto odds = [&](const RankedItem& one) {
    if (one.score == items[0].score || std::isnan(items[0].score)) return 1.0;
    return std::isnan(one.score) ? 0
                                 : std::exp((one.score - items[0].score) / *options.temperature);
  };
  double total = 0;
  for (const RankedItem& one : items) total += odds(one);
  std::vector<RankedItem> head;
  double sum = 0;
  for (const RankedItem& one : items) {
    const bool full = std::ssize(head) == options.top_k || std::ssize(head) == request.retrieve ||
                      options.temperature == 0 || odds(one) < options.min_p ||
                      (options.top_p != 1 && sum >= *options.top_p * total);
    if (!head.empty() && full) break;
    head.push_back(one);
    sum += odds(one);
  }
  return head;
}

testing::AssertionResult SameRanking(const std::vector<RankedItem>& ranked,
                                     const std::vector<RankedItem>& expected) {
  if (ranked.size() != expected.size() || ranked.capacity() != ranked.size()) {
    return testing::AssertionFailure() << ranked.size() << " items with room for "
                                       << ranked.capacity() << ", not " << expected.size();
  }
  for (size_t i = 0; i < ranked.size(); ++i) {
    const auto [item, score] = ranked[i];
    const bool same = std::isnan(score) ? std::isnan(expected[i].score)
                                        : std::bit_cast<uint64_t>(score) ==
                                              std::bit_cast<uint64_t>(expected[i].score);
    if (same && item == expected[i].item) continue;
    return testing::AssertionFailure()
           << "place " << i << " has " << item << " at " << score << ", not " << expected[i].item
           << " at " << expected[i].score;
  }
  return testing::AssertionSuccess();
}

enum class ScoreMix { kSpread, kTied, kRising, kSomeNotFinite, kMostlyNan, kAllNan };

class FinisherTest : public testing::TestWithParam<ScoreMix> {
 protected:
  static constexpr int64_t kItems = 5003;

  template <typename T>
  T Pick(std::initializer_list<T> values) {
    return values.begin()[random_() % values.size()];
  }

  std::vector<float> Scores(size_t count) {
    std::vector<float> scores(count);
    const ScoreMix mix = GetParam();
    for (float& score : scores) {
      score = std::normal_distribution<float>(0, 2)(random_);
      if (mix == ScoreMix::kTied) score = std::round(score);  // Both zeros are among these.
      if (mix == ScoreMix::kSomeNotFinite && random_() % 500 == 0)
        score = Pick({NAN, -NAN, INFINITY, -INFINITY, 3e38F, -3e38F, 1e-44F});
      if (mix == ScoreMix::kMostlyNan) score = random_() % 2000 == 0 ? -INFINITY : NAN;
      if (mix == ScoreMix::kAllNan) score = NAN;
    }
    if (mix == ScoreMix::kRising) std::ranges::sort(scores);
    return scores;
  }

  // The catalogue's ids are even, so that half of these are not listed.
  std::vector<int64_t> Ids(size_t count) {
    std::vector<int64_t> ids(count);
    for (int64_t& id : ids) id = static_cast<int64_t>(random_() % (2 * kItems));
    return ids;
  }

  Request AnyRanking() {
    return {.items = Ids(Pick({1, 30, 4000})),
            .ranking = {.repetition_penalty = Pick({1.0, 1.0, 1.3, 0.01, 1e300}),
                        .presence_penalty = Pick({0.0, 0.0, 0.5, -7.0, -1e30}),
                        .temperature = Pick({1.0, 1.0, 1.0, 0.0, 0.01, 30.0}),
                        .top_k = Pick({0, 0, 0, 1, 7, 900}),
                        .top_p = Pick({1.0, 1.0, 0.0, 0.03137, 0.9173}),
                        .min_p = Pick({0.0, 0.0, 0.0, 0.02, 1.0})}};
  }

  // An item scores its bias, plus -1, 0 or 1 times the first element of the state.
  std::unique_ptr<Catalogue> OpenCatalogue(int threads) {
    if (ids_.empty()) {
      for (int64_t row = 0; row < kItems; ++row) {
        ids_.push_back(2 * (kItems - 1 - row));
        matrix_[row * kWidth] = static_cast<float>(row % 3 - 1);
      }
      weights_.id_tables.push_back(Must(IdTable::Listed("item", std::as_bytes(std::span(ids_)))));
      weights_.catalogue = {
          {std::as_bytes(std::span(matrix_)).data(), DType::kFp32, kItems, kWidth},
          {std::as_bytes(std::span(bias_)).data(), DType::kFp32, 1, kItems}};
    }
    return Must(Catalogue::Open(weights_, threads));
  }

  float LogitOf(int64_t id, float state) const {
    const int64_t row = kItems - 1 - id / 2;
    return id % 2 != 0 ? 0 : (matrix_[row * kWidth] * state + 0.0F) + bias_[row];
  }

  static PreparedRequest WithOutputs(const Request& request, std::vector<float> outputs) {
    return {.given = &request,
            .ranking = Must(ResolveRanking(request.ranking, {}, 1)),
            .outputs = std::move(outputs)};
  }

  static constexpr int kWidth = 40;  // With this, a few users are enough to call on the pool.
  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  const std::vector<float> bias_ = Scores(kItems);
  std::vector<float> matrix_ = std::vector<float>(kItems * kWidth);
  std::vector<int64_t> ids_;
  Weights weights_;
  Pacer pacer_;
};

TEST_P(FinisherTest, RankingEqualsItsSlowTwin) {
  const Finisher finisher(nullptr, 1);
  for (int round = 0; round < 60; ++round) {
    Request request = AnyRanking();
    request.candidates = Ids(round < 2 ? 9000 : Pick({0, 1, 2, 48, 49, 256, 513, 2500}));
    const std::vector<float> logits = Scores(request.candidates.size());
    std::vector<RankedItem> all;
    for (size_t i = 0; i < logits.size(); ++i) all.push_back({request.candidates[i], logits[i]});
    PreparedRequest prepared = WithOutputs(request, logits);
    ASSERT_TRUE(SameRanking(Must(finisher.Finish({&prepared, 1}, pacer_))[0].ranked,
                            RankSlowly(request, all)))
        << "round " << round;
  }
}

TEST_P(FinisherTest, RetrievalEqualsItsSlowTwinInAnyBatch) {
  const std::unique_ptr<Catalogue> catalogue = OpenCatalogue(3);
  const Finisher finisher(catalogue.get(), 1);
  for (const size_t users : {1, 1, 1, 1, 3, 20}) {
    std::vector<Request> requests(users);
    std::vector<PreparedRequest> batch;
    std::vector<std::vector<RankedItem>> expected;
    for (Request& request : requests) {
      request = AnyRanking();
      if (random_() % 4 == 0) {
        request.candidates = Ids(Pick({1, 60, 3000}));
      } else {
        request.retrieve = Pick<int64_t>({1, 10, 10, 300, 3000, kItems, INT64_MAX});
        request.exclude_seen = random_() % 2 == 0;
      }
      const float state = Pick({0.0F, 1.0F, -2.0F});
      batch.push_back(WithOutputs(request, std::vector<float>(kWidth, state)));
      std::vector<RankedItem> all;
      for (const int64_t id : request.retrieve > 0 ? ids_ : request.candidates)
        all.push_back({id, LogitOf(id, state)});
      expected.push_back(RankSlowly(request, all));
    }
    const std::vector<Answer> answers = Must(finisher.Finish(batch, pacer_));
    for (size_t user = 0; user < users; ++user)
      ASSERT_TRUE(SameRanking(answers[user].ranked, expected[user])) << user << " of " << users;
  }
}

INSTANTIATE_TEST_SUITE_P(, FinisherTest,
                         testing::Values(ScoreMix::kSpread, ScoreMix::kTied, ScoreMix::kRising,
                                         ScoreMix::kSomeNotFinite, ScoreMix::kMostlyNan,
                                         ScoreMix::kAllNan));

using LongFinishTest = FinisherTest;

TEST_P(LongFinishTest, MoreUsersThanOneScanTakesGetTheirOwnAnswers) {
  const std::unique_ptr<Catalogue> catalogue = OpenCatalogue(2);
  const Finisher finisher(catalogue.get(), 1);
  const Request request = {.retrieve = 20, .ranking = {.top_p = 0.1}};
  const auto user = [&](size_t index) {
    return WithOutputs(request, std::vector<float>(kWidth, index / 8.0F));
  };
  std::vector<PreparedRequest> batch;
  while (batch.size() < 66) batch.push_back(user(batch.size()));
  const std::vector<Answer> answers = Must(finisher.Finish(batch, pacer_));
  for (const size_t index : {0, 63, 64, 65}) {
    PreparedRequest alone = user(index);
    EXPECT_TRUE(
        SameRanking(answers[index].ranked, Must(finisher.Finish({&alone, 1}, pacer_))[0].ranked));
  }
}

TEST_P(LongFinishTest, StopsAtWhicheverCheckpointFails) {
  const std::unique_ptr<Catalogue> catalogue = OpenCatalogue(2);
  const Finisher finisher(catalogue.get(), 1);
  const std::thread::id caller = std::this_thread::get_id();
  for (const Request& request : {Request{.retrieve = kItems}, Request{.candidates = Ids(9000)}}) {
    int allowed = 0;
    for (bool finished = false; !finished; allowed += 2) {
      int calls = 0;
      const auto checkpoint = [&] {
        EXPECT_EQ(std::this_thread::get_id(), caller);
        return ++calls > allowed ? Unavailable("stop") : Status();
      };
      Pacer pacer(checkpoint, Duration::zero());
      PreparedRequest prepared = WithOutputs(request, std::vector<float>(kWidth));
      const Result<std::vector<Answer>> answers = finisher.Finish({&prepared, 1}, pacer);
      finished = calls <= allowed;
      ASSERT_EQ(answers.status().message(), finished ? "" : "stop");
      ASSERT_LE(calls, allowed + 1);
    }
    EXPECT_GT(allowed, 6);
  }
}

TEST_P(LongFinishTest, AScanTeachesOnlyWhatItMeasuredAndASlowdownIsForgotten) {
  const std::unique_ptr<Catalogue> catalogue = OpenCatalogue(1);
  FinishMeter meter(catalogue.get());
  const Request scan = {.retrieve = 10};
  const Request vector = {.user_vector = true};
  Time now = Time::clock::now();
  const auto cost = [&](const Request& request) {
    const FinishCost parts = meter.CostOf(WithOutputs(request, {}), now);
    return parts.shared_seconds + parts.seconds;
  };
  const auto teach = [&](const ScanWork& work) {
    for (int i = 0; i < 300; ++i) meter.Record(work, now);
  };
  const double usual = cost(scan);
  const double of_vector = cost(vector);
  EXPECT_EQ(meter.CostOf(WithOutputs(vector, {})).shared_seconds, 0);

  teach({.items = kItems, .users = 1, .singled_out = kItems, .seconds = 100});
  EXPECT_EQ(cost(scan), usual);
  teach({.items = kItems, .users = 1, .seconds = 100});
  EXPECT_NEAR(cost(scan), 100, 5);
  EXPECT_EQ(cost(vector), of_vector);
  now += std::chrono::minutes(1);
  EXPECT_LT(cost(scan), 1.5 * usual);
}

INSTANTIATE_TEST_SUITE_P(, LongFinishTest, testing::Values(ScoreMix::kSpread));

template <typename... Vectors>
uint64_t BytesHeldBy(const Vectors&... vectors) {
  return (0 + ... + (vectors.capacity() * sizeof(vectors[0])));
}

TEST(PeakBytes, CoversARequestAndItsAnswerWithLittleToSpare) {
  ModelConfig config = TestConfig();
  config.format = 2;
  config.kind = ModelKind::kRetrieval;
  config.head_sizes = {};
  const Model retriever = MakeModel(1, CpuOptions(), config);
  const Model ranker = MakeModel(1);
  std::mt19937_64 random;
  for (const auto& [model, candidates, retrieve] : {std::tuple{&ranker, 1000, int64_t{0}},
                                                    {&retriever, 20'000, 0},
                                                    {&retriever, 0, 10},
                                                    {&retriever, 0, INT64_MAX}}) {
    Request request = RandomRequest(WeightsOf(*model), 5, candidates, random);
    request.retrieve = retrieve;
    const Answer answer = std::move(Must(model->forward_nokvcache({&request, 1}))[0]);
    const uint64_t held = BytesHeldBy(request.candidates, answer.logits, answer.ranked);
    EXPECT_GT(model->PeakBytes(request), held);
    EXPECT_LT(model->PeakBytes(request), 4 * held + 48 * kKiB);
  }
  for (const Request& invalid : {Request{.retrieve = INT64_MIN}, Request{.exclude_seen = true},
                                 Request{.retrieve = INT64_MAX, .ranking = {.top_k = -1}}}) {
    EXPECT_LT(ranker.PeakBytes(invalid), 48 * kKiB);
    EXPECT_LT(retriever.PeakBytes(invalid), 48 * kKiB);
  }
}

}  // namespace
}  // namespace reckv
