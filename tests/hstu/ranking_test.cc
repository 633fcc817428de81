#include "hstu/output/ranking.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "tests/support/status.h"

namespace reckv {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// The candidates are 0, 1, 2 and so on.
std::vector<RankedItem> Ranked(const std::vector<float>& logits, const RankingOptions& options,
                               std::vector<int64_t> history = {}) {
  Request request{.items = std::move(history), .candidates = std::vector<int64_t>(logits.size())};
  std::iota(request.candidates.begin(), request.candidates.end(), 0);
  Pacer pacer;
  return Must(Rank(request, logits, 1, Must(ResolveRanking(options, {}, 1)), pacer));
}

std::vector<int64_t> Items(const std::vector<float>& logits, const RankingOptions& options = {}) {
  std::vector<int64_t> items;
  for (const RankedItem& ranked : Ranked(logits, options)) items.push_back(ranked.item);
  return items;
}

TEST(RankingTest, PenaltiesComeInOrderAndTiesKeepTheirs) {
  EXPECT_THAT(Ranked({4, -1, 1, 3}, {.repetition_penalty = 2, .presence_penalty = 1}, {0, 1, 0}),
              ElementsAre(RankedItem{3, 3}, RankedItem{0, 1}, RankedItem{2, 1}, RankedItem{1, -3}));
}

TEST(RankingTest, FiltersJudgeByProbabilitiesOverAllCandidates) {
  const std::vector<float> logits = {std::log(0.1F), std::log(0.4F), std::log(0.2F),
                                     std::log(0.3F)};
  EXPECT_THAT(Items(logits), ElementsAre(1, 3, 2, 0));
  EXPECT_THAT(Items(logits, {.top_k = 9}), ElementsAre(1, 3, 2, 0));
  EXPECT_THAT(Items(logits, {.top_p = 0.75}), ElementsAre(1, 3, 2));
  EXPECT_THAT(Items(logits, {.top_k = 2, .top_p = 0.5}), ElementsAre(1, 3));
  EXPECT_THAT(Items(logits, {.top_p = 0}), ElementsAre(1));
  EXPECT_THAT(Items(logits, {.min_p = 0.45}), ElementsAre(1, 3, 2));
  EXPECT_THAT(Items(logits, {.temperature = 0.5, .min_p = 0.45}), ElementsAre(1, 3));
  EXPECT_THAT(Items(logits, {.temperature = 0, .top_k = 3}), ElementsAre(1));
  EXPECT_THAT(Items({1, 1, 1, 1}, {.top_p = 0.5}), ElementsAre(0, 1));
  EXPECT_THAT(Items({0, -100}, {.min_p = 1e-60}), ElementsAre(0, 1));
  EXPECT_THAT(Items({}, {.temperature = 0}), IsEmpty());
}

TEST(RankingTest, ScoresThatAreNotFiniteHaveAPlace) {
  const std::vector<float> logits = {NAN, 1, INFINITY, -INFINITY, INFINITY};
  EXPECT_THAT(Items(logits), ElementsAre(2, 4, 1, 3, 0));
  EXPECT_THAT(Items(logits, {.top_p = 0.9}), ElementsAre(2, 4));
  EXPECT_THAT(Items({NAN, 2}, {.min_p = 0.1}), ElementsAre(1));
  EXPECT_THAT(Items({NAN, NAN}, {.top_p = 0.5}), ElementsAre(0));
}

TEST(RankingTest, ARequestBeatsADefaultAndZeroIsAValue) {
  const RankingOptions resolved =
      Must(ResolveRanking({.top_k = 0}, {.task = 1, .top_k = 20, .top_p = 0.5}, 2));
  EXPECT_EQ(resolved.top_k, 0);
  EXPECT_EQ(resolved.top_p, 0.5);
  EXPECT_EQ(resolved.temperature, 1);
  Pacer pacer;
  EXPECT_THAT(
      Must(Rank({.candidates = {7, 8}}, std::vector<float>{9, 0, 0, 5}, 2, resolved, pacer)),
      ElementsAre(RankedItem{8, 5}));
}

TEST(RankingTest, ValuesOutOfRangeAreErrors) {
  const std::pair<RankingOptions, const char*> kCases[] = {
      {{.task = 2}, "task is 2, but the model has 2 outputs"},
      {{.task = -1}, "task is -1"},
      {{.repetition_penalty = 0}, "repetition_penalty is 0"},
      {{.presence_penalty = INFINITY}, "presence_penalty is inf"},
      {{.temperature = NAN}, "temperature is nan"},
      {{.top_k = -1}, "top_k is -1"},
      {{.top_p = 1.5}, "top_p is 1.5"},
      {{.min_p = -0.1}, "min_p is -0.1"}};
  for (const auto& [options, message] : kCases) {
    EXPECT_TRUE(Fails(ResolveRanking(options, {}, 2), StatusCode::kInvalidArgument, message));
  }
  EXPECT_TRUE(Fails(RankingOptions().Set("top_k", "2.5"), StatusCode::kInvalidArgument, "whole"));
  EXPECT_TRUE(Fails(RankingOptions().Set("topk", "2"), StatusCode::kInvalidArgument, "top_k?"));
}

}  // namespace
}  // namespace reckv
