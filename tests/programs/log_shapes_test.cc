// Logs in the shapes that public data sets have. Each is read rightly, or refused with a way on.
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "benchmarks/workload/trace.h"
#include "hstu/weights/random_weights.h"
#include "reckv/log.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv::bench {
namespace {

class LogShapesTest : public testing::Test {
 protected:
  LogShapesTest() {
    SetLogSink([this](LogLevel level, std::string_view line) {
      (level == LogLevel::kInfo ? notes_ : warnings_).append(line).append("\n");
    });
  }
  ~LogShapesTest() override { SetLogSink(nullptr); }

  static std::string Shape(const std::string& name) {
    return ReadWholeFile(RECKV_TEST_DATA_DIR "/more-shapes/" + name);
  }
  Result<WorkloadFacts> Read(const std::string& text) {
    const Result<Workload> workload =
        ReadTrace(folder_.Write("log", text), trace_, Vocabulary(shape_), UINT64_MAX);
    if (!workload.ok()) return workload.status();
    return workload->facts;
  }
  std::string CountsOf(const std::string& text) {
    const WorkloadFacts facts = Must(Read(text));
    return absl::StrCat(facts.events, " ", facts.users, " ", facts.requests);
  }
  uint64_t DigestOf(const std::string& text) { return Must(Read(text)).digest; }
  // Of a file that must be refused, when it is read with the --columns that the error gives.
  std::string CountsAfterTheHint(const std::string& text) {
    trace_.log.columns = {};
    const std::string message = Read(text).status().message();
    const size_t start = message.find("--columns ");
    if (start == std::string::npos) return "no hint in: " + message;
    std::string hint = message.substr(start + 10, message.find(' ', start + 10) - start - 10);
    if (hint.ends_with(',')) hint.pop_back();
    trace_.log.columns = Must(ParseColumnChoices(hint));
    return CountsOf(text);
  }

  TempFolder folder_;
  std::string notes_;
  std::string warnings_;
  const Weights shape_ = {.config = DefaultModelConfig(),
                          .id_tables = RandomIdTables(DefaultModelConfig())};
  TraceOptions trace_ = {.fold_ids = true};
};

TEST_F(LogShapesTest, ListsJsonGzipAndOtherNamesGiveTheSameEvents) {
  const uint64_t digest = DigestOf(Shape("reference.csv"));
  for (const char* name :
       {"lists-per-user.csv", "time-name-unknown.csv", "log.csv.gz", "chinese-header.csv"}) {
    EXPECT_EQ(DigestOf(Shape(name)), digest) << name;
  }
  EXPECT_EQ(
      DigestOf(
          R"({"uid": 1, "items": [11, 12, 13], "ratings": [4, 2, 3], "ts": [1700000000, 1700000060, 1700090000]}
{"ts": [1700000500, 1700000560], "uid": 2, "items": [12, 14], "ratings": [1, 4]})"),
      digest);
  for (const char* name : {"lists-per-user-ms.csv", "compact.jsonl", "month-name.csv"}) {
    EXPECT_EQ(CountsOf(Shape(name)), "5 2 3") << name;
  }
  EXPECT_EQ(CountsOf(Shape("line-per-user.txt")), "5 2 2");
  EXPECT_EQ(CountsOf(Shape("log.csv.gz") + Shape("log.csv.gz")), "10 2 3");
  EXPECT_THAT(notes_, testing::HasSubstr("用户ID"));
  EXPECT_EQ(warnings_, "");
}

TEST_F(LogShapesTest, NanosecondsKeepTheirOrder) {
  EXPECT_EQ(DigestOf(Shape("nanoseconds.csv")), DigestOf(Shape("nanoseconds-sorted.csv")));
  EXPECT_EQ(
      DigestOf(
          "user,item,time\n1,6,2023-11-14 22:13:20.000000002\n1,5,2023-11-14 22:13:20.000000001\n"),
      DigestOf("user,item\n1,5\n1,6\n"));
}

TEST_F(LogShapesTest, SpellingsOfADateAgree) {
  for (const std::string date :
       {"14 Nov 2023 22:13:20",
        "Nov 14, 2023 10:13:20 PM",
        "Tue, 14 Nov 2023 22:13:20 GMT",
        "Tue Nov 14 22:13:20 +0000 2023",
        "14/Nov/2023:23:13:20 +0100",
        "14.11.2023 22:13:20",
        "14.11.23 22:13:20",
        "Tue Nov 14 14:13:20 PST 2023",
        "November 14, 2023 at 10:13:20 pm",
        "14-Nov-23 22:13:20",
        "20231114T221320Z",
        "2023-11-14 22:13:20,5",
        "2023-11-15T03:43:20+05:30",
        "2023-11-14 15:13:20 -0700 MST",
        "2023-11-14T23:13:20+01:00[Europe/Paris]",
        "2023-11-14T22:13:20Z[UTC]",
        "November 14th 2023, 22:13:20.000",
        "Tues, Nov. 14, 2023 10:13:20 PM",
        "14NOV2023:22:13:20",
        "2023. 11. 14. 22:13:20",
        "22:13:20, 14.11.2023",
        "2023-11-14 23:13:20 GMT+1",
        "2023-11-14 23:13:20 CET +0100",
        "Tue Nov 14 2023 23:13:20 GMT+0100 (Central European Standard Time)",
        "2023\u5e7411\u670814\u65e5 22:13:20"}) {
    trace_.session_gap_s = 1;
    EXPECT_EQ(CountsOf("user\titem\ttime\n1\t5\t2023-11-14T22:13:20Z\n1\t6\t" + date + "\n"),
              "2 1 1")
        << date;
  }
}

TEST_F(LogShapesTest, WhatOnlyResemblesADateIsNone) {
  for (const char* cell :
       {"", "20231114", "1234 5 6", "1.2.333", "1.2.3", "0001-01-01", "Nov 2023", "[2023-11-14]",
        "14 Nov 22:13:20", "2023-11-45", "2023-02-30", "2023-11-14 2023-11-15",
        "2023-11-14 13:00 PM", "2023-11-14 10:00 CST", "Nov 14 22:13:20"}) {
    EXPECT_FALSE(IsDate(cell)) << cell;
  }
}

TEST_F(LogShapesTest, QuotesEncloseCellsAndAreOtherwiseText) {
  const uint64_t digest = DigestOf("user\titem\nann\t12\" mix\nann\ta, b\n");
  for (const char* text :
       {"user,item\nann,12\" mix\nann, \"a, b\" \n",
        "\"user\"  \"x\" \"item\"\nann \"\"  \"12\"\" mix\"\n  ann y \"a, b\"\n",
        "user;\"a\r\nnote\";item\r\nann;\"x\r\n\r\ny\";12\" mix\r\nann;;a, b\r\n"}) {
    EXPECT_EQ(DigestOf(text), digest) << text;
  }
}

TEST_F(LogShapesTest, TextAfterAClosingQuoteDoesNotSwallowTheRowsBelow) {
  const std::string text = "user,item\nann,\"Weird Al\" Yankovic\nbob,x\ncy,\"a, b\"\n";
  EXPECT_TRUE(Fails(Read(text), kInvalid, "line 2: text follows"));
  trace_.log.skip_bad_rows = true;
  EXPECT_EQ(CountsOf(text), "2 2 2");
}

TEST_F(LogShapesTest, AColumnThatDoesNotLookLikeItsRoleIsRefusedWithColumnsThatWork) {
  EXPECT_EQ(CountsAfterTheHint(Shape("date-in-column-2.dat")), "5 2 3");
  EXPECT_THAT(CountsAfterTheHint(Shape("na-users.csv")), testing::StartsWith("5 4 "));
  std::string numbered;
  for (int row = 0; row < 20; ++row)
    absl::StrAppend(&numbered, row, ",", 7 + row % 2, ",", 50 + row * 7 % 9, ",", 1700000000 + row,
                    "\n");
  EXPECT_EQ(CountsAfterTheHint(numbered), "20 2 2");
}

TEST_F(LogShapesTest, TheHintNamesTheLikeliestIds) {
  const uint64_t digest = DigestOf("user,item,rating\n7,101,5\n7,102,3\n8,101,4\n");
  for (const char* text :
       {"7,5,101\n7,3,102\n8,4,101\n", "7\t\t101\t\t5\n7\t\t102\t\t3\n8\t\t101\t\t4\n",
        "grade,who,what\n5,7,101\n3,7,102\n4,8,101\n",
        "basket_id,patron_id,tag_id,joke_id,rating\n51,7,61,101,5\n52,7,62,102,3\n54,8,64,101,"
        "4\n"}) {
    EXPECT_EQ(CountsAfterTheHint(text), "3 2 2") << text;
    EXPECT_EQ(DigestOf(text), digest) << text;
  }
  trace_.log.columns = {};
  EXPECT_TRUE(Fails(Read("user,vote,quantity\n7,5,20\n7,3,40\n"), kInvalid, "a user and an item"));
}

TEST_F(LogShapesTest, WithoutAHeaderTheOrderThatWasTakenIsSaid) {
  EXPECT_EQ(CountsOf("11,7,5,1700000000\n12,7,4,1700000060\n"), "2 2 2");
  EXPECT_THAT(notes_, testing::HasSubstr("taken to be --columns user=1,item=2,action=3,time=4,"));
  EXPECT_EQ(CountsOf(Shape("five-columns.csv")), "5 2 3");
  EXPECT_THAT(warnings_, testing::ContainsRegex("column 3 is not used.*action=4,time=5"));
  EXPECT_EQ(CountsOf(Shape("price-in-column-3.csv")), "5 2 4");
}

TEST_F(LogShapesTest, GapsUnnamedColumnsAndHouseholdsAreOrdinary) {
  EXPECT_EQ(CountsOf(Shape("unnamed-last-column.csv")), "4 2 2");
  EXPECT_EQ(CountsOf(Shape("one-empty-rating.csv")), "4 2 2");
  EXPECT_THAT(notes_, testing::HasSubstr("the action is missing in 1 of them"));
  const uint64_t digest = DigestOf("user,item,rating\n7,11,0\n7,12,4\n7,13,5\n");
  for (const char* text :
       {"7,11,\n7,12,4\n7,13,5\n", "user,item,rating\n1,7,11,NA\n2,7,12,4\n3,7,13,5\n",
        "store_id,household_id,product_id,stars,,\n3,7,11,,,\n3,7,12,4,,x\n3,7,13,5\n"}) {
    EXPECT_EQ(DigestOf(text), digest) << text;
  }
  EXPECT_EQ(warnings_, "");
}

TEST_F(LogShapesTest, ATornOrShiftedRowIsNoGap) {
  const std::pair<const char*, const char*> kCases[] = {
      {"user,item,rating\n7,101,5\n7,102,4\n7,10", "has no action"},
      {"user item rating\n7 101 5\n7  4\n7 102 4\n", "has no action"},
      {"user,item,rating,\n7,101,5,\n7,1,002,4,\n7,103,3,\n", "has 5 cells, not 4"},
      {"user,item,date,time\n7,11,2009-04-01,09:05\n7,12,2009-04-01,\n", "part in column 4"}};
  for (const auto& [text, cause] : kCases) EXPECT_TRUE(Fails(Read(text), kInvalid, cause)) << text;
}

TEST_F(LogShapesTest, ADateMayBeSpreadOverColumnsButOnePartIsNoTime) {
  EXPECT_EQ(CountsOf(Shape("day-month-year.tsv")), "5 2 5");
  const uint64_t digest = DigestOf("user,item,time\n7,12,1700000000\n7,11,1700009000\n");
  for (const char* text :
       {"7,11,1.0,5.0,2009.0\n7,12,30,4,2009\n", "7,11,5,1,2009\n7,12,4,30,2009\n",
        "user,item,movie_year,year,month,week_day,day\n7,11,1990,2009,4,1,8\n7,12,1999,2009,4,7,"
        "7\n",
        "user,item,year,month,day,time\n7,11,2009,4,1,09:05\n7,12,2009,4,1,08:07\n",
        "user,item,month,day,year\n7,11,May,1,2009\n7,12,April,2,2009\n",
        "user,item,date_year,date_month,date_day,date_hour,date_minute\n7,11,"
        "2009,4,1,9,5\n7,12,2009,4,1,8,7\n",
        "user,item,date,time\n7,11,2009-04-01,09:05\n7,12,2009-04-01,08:07\n"}) {
    EXPECT_EQ(DigestOf(text), digest) << text;
  }
  for (const char* names :
       {"day,month,age", "order_hour_of_day,x,y", "birth_day,birth_month,birth_year"})
    EXPECT_EQ(CountsOf(absl::StrCat("user,item,", names, "\n7,11,1,4,1990\n7,12,2,4,1890\n")),
              "2 1 1");
  EXPECT_EQ(CountsOf("user,item,year,rating,helpful\n7,11,1990,4,2\n7,12,2001,5,3\n"), "2 1 1");
  EXPECT_EQ(warnings_, "");
}

TEST_F(LogShapesTest, WhatMayBeAMisreadingIsWarnedOf) {
  std::string lonely = "user,item\n";
  for (int row = 0; row < 20; ++row) absl::StrAppend(&lonely, row * 7, ",5\n");
  Must(Read(lonely));
  EXPECT_THAT(warnings_, testing::HasSubstr("one event"));
  Must(Read("user,item,zeit\n1,5,1700000000\n1,6,1700000060\n"));
  EXPECT_THAT(notes_ + warnings_, testing::HasSubstr("zeit"));
}

TEST_F(LogShapesTest, HarderShapesAreReadRightly) {
  std::string capped;
  for (int user = 1; user <= 20; ++user)
    absl::StrAppend(&capped, user, " 21 32 43 54 65 76 87 98 ", 100 + user, "\n");
  const std::pair<std::string, std::string> kCases[] = {
      {"user,item,time\n1,5,202311141000\n1,6,202311141001\n1,7,202311151000\n", "3 1 2"},
      {"user,item,time\n1,5,2023111410\n1,6,2023111510\n", "2 1 2"},
      {"user\titem\n1\t\"Heroes\n1\tLow\n1\tMix 12\"\n2\t\"Low\" live\n", "4 2 2"},
      {"user\titem\n1\t\"two\nlines\"\n", "1 1 1"},
      {"session_id,client,user_pseudo_id,item_id\ns1,ios,u1,11\ns2,web,u1,12\n", "2 1 1"},
      {"user_id,item_id\n1,N11 N12 N13\n2,N12 N14\n", "5 2 2"},
      {"0,1,2,3\n7,5,4,1700000000\n7,6,4,1700000060\n", "2 1 1"},
      {R"({"session":1,"events":[{"aid":11,"ts":1700000000000,"type":"clicks"},{"aid":13,"ts":1700090000000,"type":"carts"}]})",
       "2 1 2"},
      {"1\t11,12,13\n2\t12,14\n", "5 2 2"},
      {capped, "180 20 20"}};
  for (const auto& [text, counts] : kCases) EXPECT_EQ(CountsOf(text), counts) << text;
  EXPECT_EQ(warnings_, "");
  EXPECT_EQ(
      CountsAfterTheHint(
          "B000000013,A1BCDEFGHIJKL,3.0,1700000000\nB000000011,A1BCDEFGHIJKL,4.0,1700000060\n"),
      "2 1 1");
}

TEST_F(LogShapesTest, WhatCannotBeReadIsNotReadInSilence) {
  for (const char* text : {"1:11,12,13\n2:12,14\n", R"({"user_id":[1,1,2],"item_id":[11,12,12]})",
                           R"({"user":1,"items":[[11,1700000000]]})",
                           "user,items\n1,\"[(11, 1700000000), (12, 1700000060)]\"\n"}) {
    EXPECT_FALSE(Read(text).ok()) << text;
  }
  const std::pair<std::string, std::string> kCases[] = {
      {"user,item,timestamp\n1,11,0\n1,12,60000\n", "--time-format"},
      {"user,item,time\n1,11,1700000000\n1,12,1700000060000\n1,13,1700000120\n", "another unit"},
      {"user,item,day\n1,11,300\n1,12,1\n", "user=user,item=item,time=day --time-format days"},
      {"user,item\n7.65612E+16,11\n7.65612E+16,12\n", "rounded"},
      {"7,4,2005-09-06\n7,3,2005-09-07\n", "may be ratings"},
      {"user,item\n1,11,5\n1,12,4\n", "taken for the first columns"},
      {"5,701,9001,1700000000\n3,701,9002,1700000060\n", "users may be ratings"},
      {"who,what\nann,matrix\nann,heat\n", "header"}};
  for (const auto& [text, warning] : kCases) {
    warnings_.clear();
    Must(Read(text));
    EXPECT_THAT(warnings_, testing::HasSubstr(warning)) << text;
  }
}

TEST_F(LogShapesTest, BadRowsAreSkippedOnlyOnRequest) {
  EXPECT_TRUE(Fails(Read(Shape("some-items-empty.csv")), kInvalid, "--skip-bad-rows"));
  trace_.log.skip_bad_rows = true;
  EXPECT_EQ(CountsOf(Shape("some-items-empty.csv")), "5 2 3");
  EXPECT_EQ(Must(Read(Shape("some-items-empty.csv"))).skipped_rows, 1);
  // An open quote does not take the rows after it along.
  EXPECT_EQ(CountsOf("user,item\n1,\"5\n1,6\n1,7\n1,None\n"), "2 1 1");
  const std::string packed = Shape("log.csv.gz");
  EXPECT_TRUE(Fails(Read(packed.substr(0, packed.size() - 9)), kInvalid, "gzip"));
  EXPECT_TRUE(
      Fails(Read(Shape("log.parquet")), kInvalid, "Parquet file, not text; convert it with"));
}

}  // namespace
}  // namespace reckv::bench
