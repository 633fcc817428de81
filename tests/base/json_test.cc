#include "base/json.h"

#include <limits>

#include "tests/support/status.h"

namespace reckv {
namespace {

constexpr JsonRules kPlainJson = {.remedy = "mend it"};

TEST(JsonTest, FindsValuesAtAnyDepthAndTheLastOfARepeatedKey) {
  const JsonDocument json = Must(JsonDocument::Parse(
      R"({"a": 1, "list": [[1, {"a": 2}], "x", {}], "\u0061": {"b": true}, "none": null})",
      kPlainJson));
  const JsonValue root = json.root();
  EXPECT_EQ(root.size(), 4);
  EXPECT_EQ(root["a"]["b"].boolean(), true);
  EXPECT_EQ(root["list"].size(), 3);
  EXPECT_EQ(root["list"].Excerpt(), R"([[1,{"a":2}],"x",{}])");
  EXPECT_TRUE(root["none"].is_null_or_absent() && !root["none"].is_absent());
  EXPECT_TRUE(root["list"]["a"]["b"].is_absent());
  EXPECT_EQ(root["other"].begin(), root["other"].end());
}

TEST(JsonTest, NumbersKeepTheirBitsAndTheirSpelling) {
  const JsonDocument json = Must(JsonDocument::Parse(
      R"({"top": 18446744073709551615, "bottom": -9223372036854775808, "zero": -0, "real": 1.50 ,
          "wide": 340282366920938463463374607431768211455})",
      kPlainJson));
  const JsonValue root = json.root();
  EXPECT_EQ(root["top"].integer(), -1);
  EXPECT_EQ(root["top"].Text(), "18446744073709551615");
  EXPECT_EQ(root["top"].natural(), std::nullopt);
  EXPECT_EQ(root["bottom"].integer(), INT64_MIN);
  EXPECT_TRUE(root["zero"].is_negative());
  EXPECT_EQ(root["real"].Text(), "1.50");
  EXPECT_EQ(root["real"].number(), 1.5);
  EXPECT_EQ(root["wide"].integer(), std::nullopt);
  EXPECT_EQ(root["wide"].Text(), "340282366920938463463374607431768211455");
}

TEST(JsonTest, PassesOverAByteOrderMarkAndZerosAtTheEnd) {
  const std::string text = "\xEF\xBB\xBF[7]\r\n" + std::string(3, '\0');
  EXPECT_EQ(Must(JsonDocument::Parse(text, kPlainJson)).root().Excerpt(), "[7]");
}

TEST(JsonTest, TakesCommentsOnlyIfAskedAndNotInStrings) {
  const std::string text = "// a \" \xE9\n[\"a//b\\\"/*\", /* \"c\", */ 1] // end";
  EXPECT_FALSE(JsonDocument::Parse(text, kPlainJson).ok());
  const JsonRules rules = {.remedy = "mend it", .allow_comments = true};
  EXPECT_EQ(Must(JsonDocument::Parse(text, rules)).root().Excerpt(), R"(["a//b\"/*",1])");
  EXPECT_FALSE(JsonDocument::Parse("[1] /* open", rules).ok());
}

TEST(JsonTest, ErrorsSayWhereAndWhatToDo) {
  const JsonRules rules = {
      .remedy = "mend it", .max_depth = 2, .max_values = 5, .allow_repeated_keys = false};
  const std::pair<std::string, std::string> kCases[] = {
      {"[1, NaN]", R"(not valid JSON at byte 5, near "[1, NaN]"; mend it)"},
      {"[1, nil]", "not valid JSON at byte 5"},
      {"[1 2]", "not valid JSON at byte 4"},
      {"[1]]", "not valid JSON at byte 4"},
      {"1, 2", "not valid JSON at byte 2"},
      {"{\n\"a\": 1,\n}", "not valid JSON at line 3"},
      {"{\n\"a: 1,\n\"b\": 2}", "not valid JSON at line 2"},
      {"[\"a\", \"caf\xE9\"]", R"(not valid UTF-8 at byte 12, near "[\"a\", \"caf\xe9\"]")"},
      {"", "cut short"},
      {"[[1]", R"(cut short after "[[1]"; mend it)"},
      {"[\"a", "cut short"},
      {"[[[]]]", "limit of 2 levels"},
      {"[1, 2, 3, 4, 5]", "limit of 5 values"},
      {R"([{"a": 1, "\u0061": 2}])", R"(the key "a" twice)"}};
  for (const auto& [text, message] : kCases) {
    EXPECT_TRUE(Fails(JsonDocument::Parse(text, rules), StatusCode::kInvalidArgument, message));
  }
  EXPECT_OK(JsonDocument::Parse(R"([{"a": 1}, {"a": 2}])", rules).status());
}

TEST(JsonTest, ExcerptsAreShort) {
  std::string list = "[[";
  for (int i = 0; i < 1000; ++i) list += "1,";
  for (const std::string& text :
       {list + "1], 2]", '"' + std::string(1000, 'a') + '"', "0." + std::string(1000, '1')}) {
    EXPECT_LT(Must(JsonDocument::Parse(text, kPlainJson)).root().Excerpt().size(), 100);
  }
}

TEST(JsonTest, WritesNumbersInTheFewestDigits) {
  std::string json;
  for (const float number : {0.1F, 2.0F, 1e30F, std::numeric_limits<float>::infinity()}) {
    AppendJsonNumber(number, json);
    json += ' ';
  }
  AppendJsonNumber(INT64_MIN, json);
  EXPECT_EQ(json, "0.1 2 1e+30 null -9223372036854775808");
}

}  // namespace
}  // namespace reckv
