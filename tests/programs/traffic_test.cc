// From the text of --data and --trace to requests.
#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "benchmarks/workload/synthetic.h"
#include "benchmarks/workload/trace.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "hstu/weights/files/model_files.h"
#include "hstu/weights/random_weights.h"
#include "reckv/log.h"
#include "tests/support/hstu_models.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"
#include "tests/support/utf16.h"

namespace reckv::bench {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int64_t>;

class TrafficTest : public testing::Test {
 protected:
  TrafficTest() {
    SetLogSink([this](LogLevel, std::string_view line) { log_.append(line).append("\n"); });
  }
  ~TrafficTest() override { SetLogSink(nullptr); }

  void UseModel(const std::string& name) {
    shape_ = Must(LoadWeights(RECKV_TEST_DATA_DIR "/models/" + name));
  }
  Workload Synthetic(const std::string& data, uint64_t seed = 1) {
    return MakeSynthetic(Must(ReadDataSpec(data)), Vocabulary(shape_),
                         {.seed = seed, .candidates = 3});
  }
  Result<Workload> TraceFile(const std::string& path) {
    return ReadTrace(path, trace_, Vocabulary(shape_), UINT64_MAX);
  }
  Result<Workload> Trace(const std::string& text) { return TraceFile(folder_.Write("log", text)); }
  uint64_t DigestOf(const std::string& text) { return Must(Trace(text)).facts.digest; }

  static std::vector<Request> RequestsOf(const Workload& workload) {
    std::vector<Request> requests(workload.visits.size());
    for (size_t i = 0; i < requests.size(); ++i)
      workload.Fill(workload.visits[i], HistoryCap({}), requests[i]);
    return requests;
  }
  // How many requests begin with each distinct run of so many tokens.
  std::map<std::vector<uint64_t>, int> Beginnings(const Workload& workload, size_t tokens) const {
    std::map<std::vector<uint64_t>, int> counts;
    for (const Request& request : RequestsOf(workload)) {
      std::vector<uint64_t> beginning =
          CacheTokensOfIds(shape_.config, TrustIds(shape_.config, request));
      beginning.resize(tokens);
      ++counts[beginning];
    }
    return counts;
  }

  TempFolder folder_;
  std::string log_;
  Weights shape_ = {.config = DefaultModelConfig(),
                    .id_tables = RandomIdTables(DefaultModelConfig())};
  TraceOptions trace_ = {.fold_ids = true};
};

constexpr const char* kGuidellmExample = R"(data:
  prefix_buckets:
    - prefix_tokens: 64
      prefix_count: 16
      bucket_weight: 40
    - prefix_tokens: 0
      bucket_weight: 60
  prompt_tokens: 32,
  output_tokens: 5,
  samples: 200
)";

TEST_F(TrafficTest, EveryFormOfADescriptionGivesTheSameWorkload) {
  const uint64_t digest = Synthetic(kGuidellmExample).facts.digest;
  const std::string json =
      R"({"prefix_buckets": [{"prefix_tokens": 64, "prefix_count": 16, "bucket_weight": 40},)"
      R"( {"bucket_weight": 60}], "prompt_tokens": 32, "output_tokens": 5, "samples": 200})";
  const std::string pairs =
      "prefix_buckets[1].bucket_weight=60,prompt_tokens=32, output_tokens = 5,samples=200,"
      "prefix_buckets[0].prefix_tokens=64,prefix_buckets[0].prefix_count=16,"
      "prefix_buckets[0].bucket_weight=40,";
  for (const std::string& text : {json, "{\"data\": " + json + "}", pairs, "data: " + pairs}) {
    EXPECT_EQ(Synthetic(text).facts.digest, digest) << text;
    EXPECT_EQ(Synthetic(folder_.Write("d", "\xEF\xBB\xBF" + text + "\r\n")).facts.digest, digest);
  }
  EXPECT_NE(Synthetic(kGuidellmExample, 2).facts.digest, digest);
  EXPECT_EQ(Synthetic("prompt_tokens=8,prefix_tokens=64,prefix_count=3").facts.digest,
            Synthetic("{prompt_tokens: 8, prefix_buckets: [{prefix_tokens: 64, prefix_count: 3}]}")
                .facts.digest);
}

TEST_F(TrafficTest, SharesAreExactAndShuffled) {
  const Workload workload = Synthetic(kGuidellmExample);
  std::map<int, int> prefixes_by_uses;
  for (const auto& [beginning, uses] : Beginnings(workload, 64)) ++prefixes_by_uses[uses];
  EXPECT_THAT(prefixes_by_uses, ElementsAre(std::pair(1, 120), std::pair(5, 16)));

  std::vector<int> lengths;
  for (const Request& request : RequestsOf(workload)) {
    lengths.push_back(HistoryTokens(request));
    EXPECT_EQ(request.candidates.size(), 5);
    EXPECT_OK(PrepareIds(shape_, HistoryCap({}), request).status());
  }
  EXPECT_EQ(std::ranges::count(lengths, 96), 80);
  EXPECT_EQ(std::ranges::count(lengths, 32), 120);
  EXPECT_FALSE(std::ranges::is_sorted(lengths, std::greater()));
}

// Two tokens of 300 items, drawn by chance, would collide some twenty times.
TEST_F(TrafficTest, MoreSamplesThanItemsShareNothingByAccident) {
  UseModel("items-only");
  const Workload workload = Synthetic("prefix_tokens=30,prompt_tokens=40,samples=2000");
  EXPECT_EQ(Beginnings(workload, 30).size(), 1);
  EXPECT_EQ(Beginnings(workload, 32).size(), 2000);
}

TEST_F(TrafficTest, ReturningUsersExtendTheirHistoriesAndFollowZipf) {
  const Workload workload = Synthetic(
      "population=100,zipf=1,samples=2000,prompt_tokens=20,prompt_tokens_min=10,"
      "prompt_tokens_max=30,new_events=0,new_events_max=1");
  std::map<UserId, Ids> histories;
  std::map<UserId, int> visits;
  std::set<int> first_lengths;
  for (const Request& request : RequestsOf(workload)) {
    Ids& before = histories[request.user];
    if (visits[request.user]++ == 0) {
      first_lengths.insert(HistoryTokens(request));
    } else {
      ASSERT_LE(request.items.size() - before.size(), 1);
      ASSERT_TRUE(std::equal(before.begin(), before.end(), request.items.begin()));
    }
    before = request.items;
  }
  EXPECT_EQ(workload.facts.users, visits.size());
  EXPECT_THAT(first_lengths, ElementsAre(10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30));
  int most = 0;
  for (const auto& [user, count] : visits) most = std::max(most, count);
  EXPECT_NEAR(most, 2000 / 5.187, 60);  // The 100th harmonic number.

  EXPECT_NEAR(Synthetic("population=1,one_time_share=0.5,prompt_tokens=1").facts.users, 500, 60);
}

TEST_F(TrafficTest, EachTurnExtendsAUsersHistory) {
  const Workload workload = Synthetic(RECKV_TEST_DATA_DIR "/more-shapes/turns.yml");
  std::map<UserId, std::vector<int64_t>> lengths;
  for (const Request& request : RequestsOf(workload))
    lengths[request.user].push_back(HistoryTokens(request));
  EXPECT_EQ(lengths.size(), 4);
  for (const auto& [user, turns] : lengths) {
    ASSERT_EQ(turns.size(), 3);
    EXPECT_TRUE(turns[0] < turns[1] && turns[1] < turns[2]);
  }
  const std::string scenario =
      R"({"profile": "sweep", "data": ["prompt_tokens=200,output_tokens=8,samples=4,turns=3"]})";
  EXPECT_EQ(Synthetic(folder_.Write("chat.json", scenario)).facts.digest, workload.facts.digest);
}

TEST_F(TrafficTest, BadDescriptionNamesTheKey) {
  const std::pair<std::string, std::string> kCases[] = {
      {"samples=5", "prompt_tokens is missing"},
      {"promt_tokens=5", "did you mean prompt_tokens?"},
      {"prompt_tokens=-1", R"(prompt_tokens is "-1")"},
      {"prompt_tokens=1.5", "whole number"},
      {"prompt_tokens=1,samples=1e30", R"(samples is "1e30")"},
      {"prompt_tokens=1,prompt_tokens=2", "appears twice"},
      {"prompt_tokens=1,samples", "not key=value"},
      {"prompt_tokens=1,zipf=1", "add population"},
      {"prompt_tokens=9,prompt_tokens_max=3", "from 9 down to 3"},
      {"prompt_tokens=1,prefix_buckets[1].prefix_tokens=1", "prefix_buckets[0] is missing"},
      {"prompt_tokens=1,prefix_buckets[0].bucket_weight=0", "every bucket_weight is 0"},
      {"prompt_tokens=1,prefix_tokens=1,prefix_buckets[0].prefix_count=1", "beside"},
      {"prompt_tokens: 1\nprefix_buckets:\n  - prefix_count: 0", "line 3: prefix_count"},
      {"prompt_tokens: 1\nprefix_buckets: 4", "line 2: prefix_buckets is not a list"},
      {"{\"prompt_tokens\": " + std::string(5000, '['), "line 1"},
      {RECKV_TEST_DATA_DIR "/more-shapes/tab-indent.yml", "tab"},
      {"nowhere.yaml", "nowhere.yaml"}};
  for (const auto& [text, message] : kCases) {
    EXPECT_TRUE(Fails(ReadDataSpec(text), kInvalid, message)) << text;
  }
}

TEST_F(TrafficTest, EveryShapeOfALogGivesTheSameRequests) {
  const std::filesystem::path shapes = RECKV_TEST_DATA_DIR "/log-shapes";
  const Workload first = Must(TraceFile(shapes / "movielens.csv"));
  EXPECT_EQ(first.facts.events, 60);
  EXPECT_EQ(first.facts.users, 4);
  for (const char* name : {"double-colon.dat", "iso-time.csv", "kuairand.csv", "no-header.tsv",
                           "spreadsheet.csv", "typed-header.inter"}) {
    SCOPED_TRACE(name);
    const Workload other = Must(TraceFile(shapes / name));
    EXPECT_EQ(other.facts.digest, first.facts.digest);
    EXPECT_EQ(other.visits.back().seconds, first.visits.back().seconds);
    EXPECT_EQ(Beginnings(other, 30), Beginnings(first, 30));
  }
}

TEST_F(TrafficTest, ARequestEndsAtAPauseOrALimitAndEarlierEventsAreItsHistory) {
  trace_.session_gap_s = 60;
  trace_.request_events = 3;
  const std::vector<Request> requests =
      RequestsOf(Must(Trace("user,item,action,time\n7,15,1,200\n7,11,2,0\n8,21,1,30\n7,12,3,60\n7,"
                            "13,4,61\n7,14,5,62\n")));
  ASSERT_EQ(requests.size(), 4);
  EXPECT_THAT(requests[0].items, ElementsAre());
  EXPECT_THAT(requests[0].candidates, ElementsAre(11, 12, 13));
  EXPECT_EQ(requests[1].user, 8);
  EXPECT_THAT(requests[2].candidates, ElementsAre(14));
  EXPECT_THAT(requests[3].items, ElementsAre(11, 12, 13, 14));
  EXPECT_THAT(requests[3].actions, ElementsAre(2, 3, 4, 5));
  EXPECT_THAT(requests[3].candidates, ElementsAre(15));
}

TEST_F(TrafficTest, DigestFollowsIdsActionsAndBoundariesButNotTimes) {
  const uint64_t digest = DigestOf("1,5,2,100\n1,6,3,200\n");
  EXPECT_EQ(DigestOf("1,5,2,100\n2,6,3,200\n"), DigestOf("2,6,3,100\n1,5,2,200\n"));
  EXPECT_EQ(DigestOf("1,5,2,700\n1,6,3,705\n"), digest);
  for (const char* other : {"2,5,2,100\n2,6,3,200\n", "1,5,2,100\n1,7,3,200\n",
                            "1,5,2,100\n1,6,4,200\n", "1,5,2,100\n1,6,3,9000\n"}) {
    EXPECT_NE(DigestOf(other), digest) << other;
  }
}

TEST_F(TrafficTest, LogSavedAnotherWayGivesTheSameDigest) {
  const std::string clean =
      "user,item,time\nann,a b,1650008074\nann,c,1650008084\nann,d,1650018084\n";
  const uint64_t digest = DigestOf(clean);
  EXPECT_EQ(Must(Trace(clean)).facts.requests, 2);
  for (const char* text :
       {"ann|a b|1650008074000\rann|c|1650008084000\rann|d|1650018084000",
        " User , Item , Time \n ann , a b , 1650008074000000\n,,\n \"\" , "
        ",\nann,c,1650008084000000,,\n\nann,d,1650018084000000000e-3\n",
        "note,ts,item_id,uid\n\"x, \"\"y\"\"\nz\",2022-04-15T09:34:34+02:00,\"a "
        "b\",ann\n,2022-04-15 07:34:44,c,ann\n,2022/04/15 10:21:24 AM,d,ann\n",
        "My log\nuser;item;time\nann;a "
        "b;20220415073434\nuser;item;time\nann;c;20220415073444\nann;d;20220415102124\n"}) {
    EXPECT_EQ(DigestOf(text), digest) << text;
  }
  for (const char* text :
       {"# From the shop\nann,a b,4/15/2022 07:34:34\nann,c,4/15/2022 07:34:44\nann,d,5/4/2022\n",
        "ann,a b,44666.3157\nann,c,44666.3158\nann,d,44666.43\n"}) {
    EXPECT_EQ(DigestOf(text), digest) << text;
  }
  EXPECT_EQ(DigestOf("1.000e+00 36.00 5 9\n"), DigestOf("1,36,5,9\n"));
  EXPECT_NE(DigestOf("01,36,5,9\n"), DigestOf("1,36,5,9\n"));
  EXPECT_THAT(log_, testing::HasSubstr("line 1 is a title"));
  EXPECT_EQ(DigestOf("\xFF\xFE" + AsciiToUtf16(clean)), digest);
  EXPECT_TRUE(Fails(Trace(AsciiToUtf16(clean)), kInvalid, "without a byte-order mark"));

  trace_.log.columns = Must(ParseColumnChoices("user=who,item=3,time=when"));
  EXPECT_EQ(DigestOf("when,who,what\n1,ann,a b\n2,ann,c\n5000,ann,d\n"), digest);
}

// Read by itself, the first time would be in seconds, and so the last of the three.
TEST_F(TrafficTest, TheTimeUnitIsChosenOnceForTheFile) {
  const Workload workload = Must(Trace("1,5,99999999000\n1,6,100000001000\n1,7,100000002000\n"));
  EXPECT_THAT(RequestsOf(workload).at(0).candidates, ElementsAre(5, 6, 7));
}

TEST_F(TrafficTest, RowOfWordsThatNameColumnsIsStillData) {
  EXPECT_EQ(Must(Trace("ann,book,view,100\nbob,movie,click,200\nann,pen,view,300\n")).facts.events,
            3);
}

TEST_F(TrafficTest, UnreadableRowIsNamedByLineAndCause) {
  const std::string top = "user,item,rating,time\n\n1,2,3,4\n";
  const std::pair<std::string, std::string> kCases[] = {
      {top + "1,,3,4\n", "line 4: \"1,,3,4\" has no item"},
      {top + "1,2,3\n", "line 4: \"1,2,3\" has no time"},
      {top + "1,2,3,4,5\n", "has 5 cells, not 4"},
      {top + "1,2,good,4\n", "line 4: the action is \"good\""},
      {top + "1,2,3,soon\n", "line 4: the time is \"soon\""},
      {top + "1,2,3,2022-02-30\n", "line 4: the time is"},
      {top + "1,2,3,2022-02-03\n", "earlier ones are numbers"},
      {top + "1,\"2,3,4\n1,2,3,4\n", "line 4: a quote opens"},
      {top + "1,\"2\"x,3,4\n", "line 4: text follows"},
      {top + std::string("1,2\0", 4), "line 4: it is not text"},
      {top + std::string(65 << 20, '1'), "line 4: it is over the limit"},
      {"1,2,3,01/02/2024\n", "--time-format dmy or mdy"},
      {"1,2,#DIV/0!,4\n1,2,3,4\n", "line 1: the action is \"#DIV/0!\""},
      {"a,b,c\n1,2,3\n", "--columns user=a,item=b"},
      {"user,item\n", "no events"},
      {"", "no events"}};
  for (const auto& [text, message] : kCases) EXPECT_TRUE(Fails(Trace(text), kInvalid, message));

  std::string many = top;
  for (int row = 0; row < 500; ++row) absl::StrAppend(&many, row, ",2,3,4\n");
  EXPECT_TRUE(Fails(Trace(many + "oops\n"), kInvalid, "line 504"));
}

TEST_F(TrafficTest, ATrainedModelRefusesWhatTheDefaultOneFolds) {
  const std::string log = "ann,-7,0.5,1\nann,shoe,900,9000\nann,1,1,90000\n";
  for (const Request& request : RequestsOf(Must(Trace(log)))) {
    EXPECT_OK(PrepareIds(shape_, HistoryCap({}), request).status());
  }
  UseModel("context");
  for (const Request& request : RequestsOf(Must(Trace(log)))) {
    EXPECT_OK(PrepareIds(shape_, HistoryCap({}), request).status());
  }
  trace_.fold_ids = false;
  EXPECT_TRUE(Fails(Trace("1,5,1,1\n1,300,1,2\n"), kInvalid, "line 2: the item is \"300\""));
  EXPECT_TRUE(Fails(Trace("1,5,8,1\n"), kInvalid, "line 1: the action is \"8\""));
  shape_.config.action_values = {0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4};
  EXPECT_THAT(RequestsOf(Must(Trace("1,5,3.5,1\n1,6,1,9000\n"))).at(1).actions, ElementsAre(6));
}

}  // namespace
}  // namespace reckv::bench
