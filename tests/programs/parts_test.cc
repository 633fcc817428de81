// The parts of the programs that a command line cannot reach.
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>

#include "base/json.h"
#include "benchmarks/report/report.h"
#include "benchmarks/scenarios/check.h"
#include "cli/commands/answer_json.h"
#include "cli/commands/request_line.h"
#include "tests/support/status.h"

namespace reckv {
namespace {

using testing::ElementsAre;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

TEST(RequestLineTest, IdsHaveAll64BitsInEitherSpelling) {
  const tools::RequestLine line = Must(tools::ParseRequestLine(
      R"([{"user": 18446744073709551615, "items": [9223372036854775808, 9007199254740993]},)"
      R"( {"user": -1, "items": [-9223372036854775808]}])"));
  EXPECT_EQ(line.forms[0].user, "18446744073709551615");
  EXPECT_EQ(line.forms[1].user, "-1");
  EXPECT_EQ(line.requests[0].user, line.requests[1].user);
  EXPECT_THAT(line.requests[0].items, ElementsAre(INT64_MIN, 9007199254740993));
  EXPECT_THAT(line.requests[1].items, ElementsAre(INT64_MIN));
}

TEST(RequestLineTest, RefusalNamesPlaceAndValue) {
  std::string huge_batch = "[";
  for (size_t i = 0; i <= tools::kMaxBatchRequests; ++i) huge_batch += R"({"user":1},)";
  const std::pair<std::string, std::string> kCases[] = {
      {R"({"user": 1, "itmes": []})", R"(unknown key "itmes"; did you mean items?)"},
      {R"({"user": 1, "items": [], "items": [2]})", R"("items" appears twice)"},
      {R"({"user": "1"})", R"(user is "1"; give an integer)"},
      {R"({"user": 1, "items": [1, 2.5]})", "items[1] is 2.5"},
      {R"({"user": 1, "items": [18446744073709551616]})", "at most 64 bits"},
      {R"({"user": 1, "items": [-9223372036854775809]})", "at most 64 bits"},
      {R"({"user": 1, "items": [[1]]})", "items[0] is [1]"},
      {R"({"user": 1, "items": 3})", "items is 3; give a list"},
      {R"({"user": 1, "actions": [null]})", "actions[0] is null"},
      {R"({"user": {}})", "user is {}"},
      {R"({"op": "evict", "user": null})", "user is null"},
      {R"({"items": [1]})", R"(no "user")"},
      {R"({"user": 1, "tier": "gpu"})", R"(takes no "tier")"},
      {R"({"op": true})", "op is true; give a string"},
      {R"([{"user": 1}, 5])", "request 1: it is 5"},
      {R"([{"op": "flush"}])", "a line of its own"},
      {"7", "the line is 7"},
      {R"({"user": 1)", "cut short"},
      {R"({"user": 1, "items": [1, 2, 3,]})", "not valid JSON at byte 31"},
      {R"({"user": 1} {"user": 2})", "not valid JSON at byte 13"},
      {"{\"op\": \"\xC3\x28\"}", "not valid UTF-8"},
      {std::string("{\"user\": 1}\0x", 13), "byte 12 is zero"},
      {std::string(1000000, '['), "nests deeper"},
      {huge_batch + "{}]", "over the limit of 65536 requests"}};
  for (const auto& [text, message] : kCases) {
    EXPECT_TRUE(Fails(tools::ParseRequestLine(text), StatusCode::kInvalidArgument, message));
  }
}

TEST(RequestLineTest, ReadsListsOfIdsAsAGeneralParserDoes) {
  const std::vector<std::string> pieces = {"7,",
                                           "12, ",
                                           "-3,",
                                           "0,",
                                           "5",
                                           "0",
                                           "-",
                                           ",",
                                           " ",
                                           "\t",
                                           "+",
                                           ".",
                                           "e",
                                           "9223372036854775808",
                                           "18446744073709551615"};
  std::mt19937 random(1);
  int accepted = 0;
  for (int i = 0; i < 10000; ++i) {
    std::string text = R"({"user": 1, "items": [)";
    for (uint32_t count = random() % 6; count > 0; --count)
      text += pieces[random() % pieces.size()];
    text += random() % 4 == 0 ? "]}" : "1]}";
    const auto general = nlohmann::json::parse(text, nullptr, false);
    const bool valid = !general.is_discarded() &&
                       std::all_of(general["items"].begin(), general["items"].end(),
                                   [](const auto& id) { return id.is_number_integer(); });
    const Result<tools::RequestLine> line = tools::ParseRequestLine(text);
    ASSERT_EQ(line.ok(), valid) << text;
    if (!valid) continue;
    ASSERT_EQ(line->requests[0].items, general["items"].get<std::vector<int64_t>>()) << text;
    ++accepted;
  }
  EXPECT_GT(accepted, 1000);
}

nlohmann::json ToGeneralJson(JsonValue value) {
  if (value.is_list() || value.is_object()) {
    auto general = value.is_list() ? nlohmann::json::array() : nlohmann::json::object();
    for (const JsonValue inner : value) {
      (value.is_list() ? general.emplace_back() : general[inner.key()]) = ToGeneralJson(inner);
    }
    return general;
  }
  if (const std::optional<int64_t> integer = value.integer()) {
    if (value.is_negative()) return *integer;
    return static_cast<uint64_t>(*integer);
  }
  if (const std::optional<double> number = value.number()) return *number;
  if (const std::optional<bool> on = value.boolean()) return *on;
  return value.string() ? nlohmann::json(value.Text()) : nlohmann::json();
}

TEST(JsonReaderTest, AgreesWithAnotherParserOnDamagedTexts) {
  const std::string whole =
      R"({"a": [0, -0, 18446744073709551615, -9223372036854775808, 0.1, 2.5e-3, 1E+22, [], {}],)"
      R"( /* c */ "b\n": {"c": [true, false, null], "c": "\u00e9\ud83d\ude00\"\\"}} // d)";
  const std::string letters = "[]{}\",:\\/*-+.019eEtnu \t\r\n\x01\xC3\xA9";
  std::mt19937 random(1);
  int accepted = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string text = whole;
    for (uint32_t edits = 1 + random() % 2; edits > 0; --edits) {
      const size_t at = random() % text.size();
      const size_t erased = random() % 3;
      const size_t added = random() % 2;
      text.replace(at, erased, added, letters[random() % letters.size()]);
    }
    if (random() % 8 == 0) text.resize(random() % text.size());
    const auto general = nlohmann::json::parse(text, nullptr, false, /*ignore_comments=*/true);
    const Result<JsonDocument> json =
        JsonDocument::Parse(text, {.remedy = "mend it", .allow_comments = true});
    ASSERT_EQ(json.ok(), !general.is_discarded()) << text;
    if (!json.ok()) continue;
    ASSERT_EQ(ToGeneralJson(json->root()).dump(), general.dump()) << text;
    ++accepted;
  }
  EXPECT_GT(accepted, 1000);
}

std::string LogitsJson(std::span<const float> logits, size_t outputs) {
  std::string json;
  tools::AppendLogitsJson(logits, outputs, json);
  return json;
}

TEST(LogitsJsonTest, ReadsBackToTheSameBits) {
  std::mt19937 random(1);
  for (int i = 0; i < 20000; ++i) {
    const auto bits = static_cast<uint32_t>(random());
    const auto logit = std::bit_cast<float>(bits);
    if (!std::isfinite(logit)) continue;
    const std::string json = LogitsJson({&logit, 1}, 1);
    ASSERT_EQ(std::bit_cast<uint32_t>(static_cast<float>(std::strtod(&json[2], nullptr))), bits);
  }
}

TEST(LogitsJsonTest, IsAlwaysJson) {
  const std::vector<float> logits = {-0.0F, 2, 0.1F, kNan, INFINITY, -1e30F};
  EXPECT_EQ(LogitsJson(logits, 2), "[[-0.0,2.0],[0.1,null],[null,-1e+30]]");
  EXPECT_EQ(LogitsJson({}, 2), "[]");
}

TEST(BenchCheckTest, OneBlockFromAnywhereElseFailsTheSample) {
  const bench::SweepPoint point{.request_tokens = 300, .cached_tokens = 128};
  const auto check = [&](TokenCounts tokens, Restore restore = Restore::kLoad) {
    const std::vector<Answer> answers = {{.tokens = {.cpu = 128, .computed = 172}},
                                         {.tokens = tokens}};
    return bench::CheckSources(answers, Source::kCpu, point, restore);
  };
  EXPECT_OK(check({.cpu = 128, .computed = 172}));
  for (const TokenCounts tokens :
       {TokenCounts{.gpu = 32, .cpu = 96, .computed = 172}, TokenCounts{.cpu = 96, .computed = 204},
        TokenCounts{.cpu = 160, .computed = 140}}) {
    EXPECT_TRUE(Fails(check(tokens), StatusCode::kUnavailable, "another tier served it"));
  }
  EXPECT_OK(check({.cpu = 96, .computed = 204}, Restore::kAuto));
  EXPECT_FALSE(check({.gpu = 32, .cpu = 96, .computed = 172}, Restore::kAuto).ok());
  EXPECT_FALSE(check({.cpu = 160, .computed = 140}, Restore::kAuto).ok());
}

TEST(BenchCheckTest, OneBitOfOneLogitFailsTheSample) {
  const auto check = [](std::vector<float> logits, double tolerance) {
    return bench::CheckLogits(std::vector<Answer>{{{3}}, {std::move(logits)}},
                              std::vector<Answer>{{{3}}, {{1, 2}}}, tolerance);
  };
  constexpr StatusCode kFailed = StatusCode::kUnavailable;
  EXPECT_EQ(Must(check({1, 2}, 0)), 0);
  EXPECT_TRUE(Fails(check({1, std::nextafter(2.0F, 3.0F)}, 0), kFailed, "logit 1 of request 1"));
  EXPECT_EQ(Must(check({1.0625, 2}, bench::ToleranceOf({}, "cuda:0"))), 0.0625);
  EXPECT_TRUE(Fails(check({1.5, 2}, bench::ToleranceOf({}, "cuda:0")), kFailed, "differ"));
  EXPECT_TRUE(Fails(check({1, kNan}, bench::ToleranceOf({}, "cuda:0")), kFailed, "differ"));
  EXPECT_TRUE(Fails(check({1}, 0), kFailed, "number of logits"));
}

TEST(BenchSummaryTest, PercentilesInterpolate) {
  const bench::Summary summary = bench::Summarize({110, 2, 10, 4});
  EXPECT_EQ(summary.mean_ms, 31.5);
  EXPECT_EQ(summary.min_ms, 2);
  EXPECT_EQ(summary.p50_ms, 7);
  EXPECT_NEAR(summary.p99_ms, 107, 1e-9);
  EXPECT_EQ(summary.max_ms, 110);
}

}  // namespace
}  // namespace reckv
