// A model that uses time refuses another unit or another order, and takes what real logs hold.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "tests/hstu/model_test.h"

namespace reckv {
namespace {

class RequestTimesTest : public testing::Test {
 protected:
  using Times = std::vector<int64_t>;
  static constexpr int64_t kStart = 1'700'000'000;
  static constexpr int64_t kHour = 3600;

  static ModelConfig Timed() {
    ModelConfig config = TestConfig();
    config.format = 2;
    config.form.time_buckets = {10, 1000};
    return config;
  }

  static Times Every(int64_t step, int events) {
    Times times;
    for (int event = 0; event < events; ++event) times.push_back(kStart + event * step);
    return times;
  }

  // Gives the message of the refusal, or nothing if the request is scored.
  static std::string Refusal(const Model& model, const Times& times, std::optional<int64_t> time) {
    std::mt19937_64 random;
    Request request = RandomRequest(WeightsOf(model), static_cast<int>(times.size()), 1, random);
    request.timestamps = times;
    request.time = time;
    return model.forward_nokvcache({&request, 1}).status().message();
  }
  std::string Refusal(const Times& times, std::optional<int64_t> time = {}) const {
    return Refusal(model_, times, time);
  }

  const Model model_ = MakeModel(1, CpuOptions(), Timed());
};

TEST_F(RequestTimesTest, AFinerUnitIsRefusedByName) {
  int64_t time = kStart;
  for (const std::string unit : {"milliseconds", "microseconds", "nanoseconds"}) {
    time *= 1000;
    EXPECT_THAT(Refusal({time, time + 1}), testing::HasSubstr(unit));
    EXPECT_THAT(Refusal({kStart, time}), testing::StartsWith("timestamps[1] is"));
    EXPECT_THAT(Refusal({kStart}, time), testing::StartsWith("time is"));
    EXPECT_THAT(Refusal({}, time), testing::HasSubstr(unit));
  }
  EXPECT_THAT(Refusal({INT64_MIN, kStart}), testing::HasSubstr("no date"));
}

TEST_F(RequestTimesTest, AHistoryThatIsNotOldestFirstIsRefused) {
  Times tied = Every(-1, 20);
  for (int64_t& time : tied) time -= time % 4;
  Times pages = Every(kHour, 20);
  std::rotate(pages.begin(), pages.begin() + 10, pages.end());
  Times shuffled = Every(kHour, 20);
  std::ranges::shuffle(shuffled, std::mt19937_64(1));
  for (const Times& times :
       {Every(-kHour, 20), Every(-kHour, 2), Every(-1, 4), tied, pages, shuffled}) {
    EXPECT_THAT(Refusal(times), testing::HasSubstr("oldest first"))
        << testing::PrintToString(times);
  }
}

TEST_F(RequestTimesTest, DaysOrPagesThatAreNewestFirstAreRefused) {
  const auto joined = [](int64_t step, std::initializer_list<std::pair<int, int>> events_and_age) {
    Times times;
    for (const auto& [events, days] : events_and_age) {
      for (const int64_t time : Every(step, events)) times.push_back(time - 24 * kHour * days);
    }
    return times;
  };
  for (const Times& times :
       {joined(0, {{30, 0}, {10, 30}}), joined(0, {{12, 0}, {4, 1}, {4, 9}}),
        joined(0, {{2, 0}, {2, 1}}), joined(kHour, {{60, 0}, {40, 90}}),
        joined(kHour, {{90, 0}, {10, 90}}), joined(kHour, {{10, 0}, {90, 90}}), Every(-600, 3)}) {
    EXPECT_THAT(Refusal(times), testing::HasSubstr("oldest first"))
        << testing::PrintToString(times);
  }
}

TEST_F(RequestTimesTest, AFewEventsFromAWrongClockAreScored) {
  for (const auto& [events, strays] : {std::pair{4, 1}, {20, 1}, {20, 3}, {100, 1}, {100, 8}}) {
    for (const int first : {0, std::min(3, events - strays - 1), events - strays}) {
      for (const int64_t error : {2 * kHour, -2 * kHour, 9000 * kHour, -9000 * kHour}) {
        for (const int step : {0, 30}) {
          Times times = Every(step, events);
          for (int event = first; event < first + strays; ++event) times[event] += error;
          EXPECT_EQ(Refusal(times), "") << testing::PrintToString(times);
        }
      }
    }
  }
}

TEST_F(RequestTimesTest, ATimeLongBeforeTheHistoryIsRefused) {
  EXPECT_THAT(Refusal(Every(60, 3), 0), testing::HasSubstr("before the last event"));
  EXPECT_EQ(Refusal(Every(60, 3), kStart - kHour), "");
}

TEST_F(RequestTimesTest, TiesAndLateEventsAreScored) {
  Times one_late = Every(60, 20);
  one_late.back() -= 72 * kHour;
  Times jittered = Every(1, 40);
  std::mt19937_64 random(1);
  for (int64_t& time : jittered) time -= static_cast<int64_t>(random() % 120);
  for (const Times& times : {Times{}, Every(0, 20), Every(-5, 2), Every(-600, 2), Every(-120, 3),
                             Times{-9, 0, 7}, Times{0, 2 * kHour, 60}, one_late, jittered}) {
    EXPECT_EQ(Refusal(times), "") << testing::PrintToString(times);
  }
}

TEST_F(RequestTimesTest, AModelWithoutTimeIgnoresThem) {
  EXPECT_EQ(Refusal(MakeModel(1), {kStart * 1000, kStart, 5, 4, 3}, INT64_MAX), "");
}

}  // namespace
}  // namespace reckv
