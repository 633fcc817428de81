#include <gmock/gmock.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "hstu/weights/files/model_files.h"
#include "tests/programs/process.h"
#include "tests/support/status.h"
#include "tests/support/utf16.h"

namespace reckv {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

const std::string kModels = RECKV_TEST_DATA_DIR "/models/";
const std::string kSsd = " --ssd-cache-gb 0.01 --ssd-cache-dir ssd ";

// For the items-only model: 200 tokens, of which 192 fill whole pages.
std::string RequestOf(int user) {
  Json request = {{"user", user}, {"candidates", {5, 6}}};
  for (int i = 0; i < 200; ++i) request["items"].push_back((user + i * i) % 50);
  return request.dump();
}

Json Tokens(int gpu, int cpu, int ssd, int computed) {
  return {{"gpu", gpu}, {"cpu", cpu}, {"ssd", ssd}, {"remote", 0}, {"computed", computed}};
}

Json Erased(int blocks) { return {{"ok", true}, {"erased_blocks", blocks}}; }

class ScoreTest : public testing::Test {
 protected:
  static std::string Command(const std::string& flags, const std::string& model = "items-only") {
    return Quoted(RECKV_PROGRAM) + " score --model-dir " + Quoted(kModels + model) +
           " --device cpu --restore load --gpu-cache-gb 0.01 --cpu-cache-gb 0.01 " + flags;
  }
  Outcome Run(const std::string& command) { return Process(folder_, command).Finish(); }
  Outcome Score(const std::string& flags, const std::string& input) {
    folder_.Write("in.jsonl", input);
    return Run(Command(flags + " < in.jsonl"));
  }
  static Json Ask(const Process& process, const std::string& line) {
    process.Send(line + '\n');
    return Json::parse(process.ReceiveLine());
  }

  TempFolder folder_;
};

TEST_F(ScoreTest, NullIsAsIfLeftOutUnlessThatWouldWidenAnOp) {
  const std::string plain = R"({"user": 7, "items": [10, 11], "candidates": [5, 6]})"
                            "\n";
  EXPECT_EQ(Score("", ReadWholeFile(RECKV_TEST_DATA_DIR "/more-shapes/null-option.jsonl")).out,
            Score("", plain + plain).out);
  for (const char* line :
       {R"({"op": "evict", "tier": "gpu", "user": null})", R"({"op": "forget", "user": null})",
        R"({"op": "evict", "tier": null})"}) {
    EXPECT_EQ(Score("", line).status, 2) << line;
  }
}

TEST_F(ScoreTest, ATildeIsTheHomeFolder) {
  std::filesystem::create_directory(folder_.path() / "home");
  const Outcome outcome =
      Run("env HOME=\"$PWD/home\" " +
          Command("--config " + Quoted(RECKV_TEST_DATA_DIR "/more-shapes/tilde.yml")));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(exists(folder_.path() / "home/kv"));
  EXPECT_FALSE(exists(folder_.path() / "~"));
}

TEST_F(ScoreTest, MatchesTheGoldensSinglyAndAsABatch) {
  Json golden;
  Json batch;
  std::string input;
  for (const std::string& line : Lines(ReadWholeFile(kModels + "context/golden.jsonl"))) {
    golden.push_back(Json::parse(line));
    batch.push_back(golden.back()["request"]);
    input += batch.back().dump() + '\n';
  }
  folder_.Write("in.jsonl", input + batch.dump() + "\n[]");
  const Outcome outcome = Run(Command("in.jsonl", "context"));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::vector<std::string> lines = Lines(outcome.out);
  ASSERT_EQ(lines.size(), golden.size() + 2);
  const Json batched = Json::parse(lines[golden.size()]);
  for (size_t i = 0; i < golden.size(); ++i) {
    const Json answer = Json::parse(lines[i]);
    EXPECT_EQ(answer["user"], batch[i]["user"]);
    EXPECT_EQ(answer["logits"], batched[i]["logits"]);
    const Json got = answer["logits"].flatten();
    const Json wanted = golden[i]["logits"].flatten();
    ASSERT_EQ(got.size(), wanted.size());
    for (const auto& logit : wanted.items()) {
      EXPECT_NEAR(got[logit.key()].get<double>(), logit.value().get<double>(), 2e-4);
    }
  }
  EXPECT_EQ(lines.back(), "[]");
}

TEST_F(ScoreTest, PrefetchBringsARestartedCachesBlocksIntoMemory) {
  ASSERT_EQ(Score(kSsd, RequestOf(7)).status, 0);
  Process process(folder_, Command(kSsd));
  Json prefetch = Json::parse(RequestOf(7));
  prefetch.erase("candidates");
  prefetch["op"] = "prefetch";
  EXPECT_EQ(Ask(process, prefetch.dump()), Json({{"ok", true}}));
  Ask(process, R"({"op": "flush"})");
  EXPECT_EQ(Ask(process, RequestOf(7))["tokens"], Tokens(0, 192, 0, 8));
  EXPECT_THAT(Ask(process, R"({"op": "prefetch", "user": 7, "items": [300]})")["error"],
              HasSubstr("out of range"));
}

TEST_F(ScoreTest, InspectSaysWhatAReleaseKeeps) {
  const std::string inspect = Quoted(RECKV_PROGRAM) + " inspect " + Quoted(kModels + "items-only");
  std::filesystem::copy(kModels + "items-only", folder_.path() / "new");
  const Weights weights = Must(LoadWeights(kModels + "items-only"));
  std::string bytes = ReadWholeFile(folder_.path() / "new/model.safetensors");
  const auto report = [&](uint64_t changed_byte) {
    bytes[changed_byte] ^= 1;
    folder_.Write("new/model.safetensors", bytes);
    const Outcome outcome = Run(inspect + " new --cpu-math fp32");
    EXPECT_EQ(outcome.status, 0);
    return outcome.out;
  };
  EXPECT_EQ(
      report(weights.head[0].weight.file_offset),
      "keeps    all blocks\ntrunk    unchanged\ntable    embeddings.item.weight: 300 rows kept "
      "(0 moved), 0 changed, 0 added, 0 removed\n");
  const Tensor& items = weights.embeddings[0];
  EXPECT_THAT(
      report(items.file_offset + 7 * items.row_bytes()),
      testing::ContainsRegex("before its first changed token.*1 changed.*changed ids: 7\n"));
  EXPECT_THAT(
      report(weights.layers[0].proj.file_offset),
      testing::StartsWith("keeps    no blocks\ntrunk    layers.0.proj.weight differs\ntable"));
  for (const char* bad :
       {" missing", " new --verify", " --cpu-math fp32", " new --cpu-math 8", " new new"})
    EXPECT_EQ(Run(inspect + bad).status, 2) << bad;
}

TEST_F(ScoreTest, InspectDescribesAndVerifiesAFolderAndClearEmptiesIt) {
  ASSERT_EQ(Score(kSsd, RequestOf(7)).status, 0);
  const std::string reckv = Quoted(RECKV_PROGRAM);
  const Outcome sound = Run(reckv + " inspect ssd --verify");
  EXPECT_EQ(sound.status, 0);
  EXPECT_THAT(sound.out, testing::ContainsRegex("\nblocks +6\n"));

  std::string data = ReadWholeFile(folder_.path() / "ssd/reckv.data");
  data[6000] ^= 1;
  folder_.Write("ssd/reckv.data", data);
  EXPECT_EQ(Run(reckv + " inspect ssd").status, 0);
  const Outcome damaged = Run(reckv + " inspect ssd --verify");
  EXPECT_EQ(damaged.status, 1);
  EXPECT_THAT(damaged.out, testing::ContainsRegex("corrupt_blocks +1\n"));

  EXPECT_EQ(Run(reckv + " clear ssd").status, 0);
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path() / "ssd"));
  for (const char* bad : {" inspect ssd", " inspect", " clear", " clear missing"}) {
    EXPECT_EQ(Run(reckv + bad).status, 2) << bad;
  }
}

TEST_F(ScoreTest, OpsMoveAHistoryThroughTheTiersAndNeverChangeItsLogits) {
  const Json logits = Json::parse(Score("--no-cache", RequestOf(7)).out)["logits"];
  Process process(folder_, Command(kSsd));
  const auto expect_after = [&](std::initializer_list<const char*> ops, const Json& tokens) {
    for (const char* op : ops) EXPECT_EQ(Ask(process, op)["ok"], true) << op;
    const Json answer = Ask(process, RequestOf(7));
    EXPECT_EQ(answer["tokens"], tokens);
    EXPECT_EQ(answer["logits"], logits);
  };
  expect_after({}, Tokens(0, 0, 0, 200));
  expect_after({R"({"op": "flush"})", R"({"op": "evict", "tier": "gpu", "user": 8})"},
               Tokens(192, 0, 0, 8));
  expect_after({R"({"op": "evict", "tier": "gpu", "user": 7})"}, Tokens(0, 192, 0, 8));
  expect_after({R"({"op": "evict", "tier": "gpu"})", R"({"tier": "cpu", "op": "evict"})"},
               Tokens(0, 0, 192, 8));
  expect_after({R"({"op": "forget", "user": 7})"}, Tokens(0, 0, 0, 200));

  const Json stats = Ask(process, R"({"op": "stats"})");
  EXPECT_EQ(stats["requests"], 5);
  EXPECT_EQ(stats["tokens"], Tokens(192, 192, 192, 424));
  EXPECT_EQ(stats["blocks"]["gpu"], 6);
  for (const char* key :
       {"leased_blocks", "misses_short_prefix", "misses_short_lcp", "skipped_short_on_load",
        "corrupt_blocks", "io_errors", "ssd_bytes_written", "io_engine", "direct_io"}) {
    EXPECT_TRUE(stats.contains(key)) << key;
  }
  EXPECT_EQ(process.Finish().status, 0);
}

TEST_F(ScoreTest, ForgetTakesAListOfUsers) {
  Process process(folder_, Command(kSsd));
  for (const int user : {7, 8, 9}) Ask(process, RequestOf(user));
  Ask(process, R"({"op": "flush"})");
  EXPECT_EQ(Ask(process, R"({"op": "forget", "users": []})"), Erased(0));
  EXPECT_EQ(Ask(process, R"({"users": [9, 7, 7, -1, 18446744073709551615], "op": "forget"})"),
            Erased(12));
  EXPECT_EQ(Ask(process, RequestOf(7))["tokens"], Tokens(0, 0, 0, 200));
  EXPECT_EQ(Ask(process, RequestOf(8))["tokens"], Tokens(192, 0, 0, 8));
  EXPECT_EQ(Ask(process, RequestOf(9))["tokens"], Tokens(0, 0, 0, 200));
}

TEST_F(ScoreTest, ForgetReachesTheNamedFolderWithoutAnSsdTierOrACache) {
  for (const std::string& flags : {std::string("--ssd-cache-dir ssd"), "--no-cache" + kSsd}) {
    Score(kSsd, RequestOf(7));
    EXPECT_EQ(Json::parse(Score(flags, R"({"op": "forget", "user": 7})").out), Erased(6)) << flags;
    EXPECT_EQ(Json::parse(Score(kSsd, RequestOf(7)).out)["tokens"], Tokens(0, 0, 0, 200));
  }
}

TEST_F(ScoreTest, ABadListOfUsersForgetsNobody) {
  const auto forget_repeated = [](int user, size_t times) {
    return Json{{"op", "forget"}, {"users", std::vector<int>(times, user)}}.dump();
  };
  const std::pair<std::string, std::string> kCases[] = {
      {R"({"op": "forget"})", R"(forget needs "user" or a list of "users")"},
      {R"({"op": "forget", "user": 7, "users": [7]})", "not both"},
      {R"({"op": "forget", "users": 7})", "users is 7; give a list of ids"},
      {R"({"op": "forget", "users": [7, 8.5]})", "users[1] is 8.5; give an integer"},
      {R"({"op": "forget", "users": [7, [8]]})", "users[1] is [8]"},
      {R"({"op": "evict", "tier": "gpu", "users": [7]})", R"(evict takes no "users")"},
      {R"({"user": 7, "users": [7]})", R"(a request takes no "users")"},
      {forget_repeated(7, 65537), "users has 65537 ids, over the limit of 65536"}};
  Process process(folder_, Command(""));
  Ask(process, RequestOf(7));
  for (const auto& [line, message] : kCases) {
    EXPECT_THAT(Ask(process, line).value("error", ""), HasSubstr(message));
  }
  EXPECT_EQ(Ask(process, RequestOf(7))["tokens"], Tokens(192, 0, 0, 8));
  EXPECT_EQ(Json::parse(Score("--no-cache", forget_repeated(7, 65536)).out), Erased(0));
}

TEST_F(ScoreTest, TransferThreadsIsAFlagAndAConfigKey) {
  folder_.Write("a.yml", "transfer_threads: 3\n");
  EXPECT_THAT(Run(Command("--config a.yml")).err, HasSubstr(" transfer_threads=3"));
  EXPECT_THAT(Run(Command("--transfer-threads 2")).err, HasSubstr(" transfer_threads=2"));
  EXPECT_TRUE(Refused(Run(Command("--transfer-threads 1025")), "from 0 to 1024"));
}

TEST_F(ScoreTest, BadCacheOptionsAreRefusedBeforeTheModelIsRead) {
  EXPECT_TRUE(Refused(Run(Command("--ssd-cache-gb 1", "absent")), "ssd_cache_dir names no folder"));
}

TEST_F(ScoreTest, RanksByTheRequestThenTheDefaultSinglyAndInABatch) {
  Process process(folder_, Command("--default-top-k 1 --default-presence-penalty 100"));
  const std::string request = R"({"user": 1, "items": [6, 9], "candidates": [6, 5])";
  const Json plain = Ask(process, request + '}');
  EXPECT_EQ(plain["ranked"], Json::array({{{"item", 5}, {"score", plain["logits"][1][0]}}}));
  const Json batch = Ask(process, '[' + request + "}, " + request + R"(, "top_k": 0}])");
  EXPECT_EQ(batch[0]["ranked"], plain["ranked"]);
  EXPECT_NEAR(batch[1]["ranked"].at(1)["score"].get<double>(),
              plain["logits"][0][0].get<double>() - 100, 1e-4);
  for (const std::string bad : {R"("top_p": 1.5)", R"("task": 1)", R"("top_k": "2")"}) {
    EXPECT_TRUE(Ask(process, request + ", " + bad + '}').contains("error")) << bad;
  }
  EXPECT_TRUE(Refused(Run(Command("--default-min-p 2")), "--default-min-p: min_p is"));
  EXPECT_TRUE(Refused(Run(Command("--default-task 1")), "task is 1"));
}

TEST_F(ScoreTest, PenaltiesSeeTheEventsThatTheCapDrops) {
  const std::string request =
      R"({"user": 1, "items": [6, 1, 2, 3], "candidates": [6], "presence_penalty": 100})";
  const Json answer = Json::parse(Score("--max-history-len 2", request).out);
  EXPECT_EQ(answer["tokens"]["computed"], 2);
  EXPECT_LT(answer["ranked"][0]["score"], -50);
}

TEST_F(ScoreTest, FlushesAtTheEndOfInput) {
  ASSERT_EQ(Score(kSsd, RequestOf(7)).status, 0);
  EXPECT_EQ(Json::parse(Score(kSsd, RequestOf(7)).out)["tokens"], Tokens(0, 0, 192, 8));
}

TEST_F(ScoreTest, ARankingModelIgnoresTimeAndRefusesRetrieval) {
  Process process(folder_, Command(""));
  const std::string start = R"({"user": 1, "items": [1, 2], "candidates": [3])";
  EXPECT_EQ(Ask(process, start + R"(, "timestamps": [5, 9], "time": 11, "user_vector": false})"),
            Ask(process, start + '}'));
  for (const auto& [rest, error] : {std::pair{R"(, "retrieve": 5})", "need a retrieval model"},
                                    {R"(, "exclude_seen": true})", "need a retrieval model"},
                                    {R"(, "user_vector": 1})", "give true or false"},
                                    {R"(, "time": 1.5})", "give an integer"}}) {
    EXPECT_THAT(Ask(process, start + rest).dump(), testing::HasSubstr(error));
  }
}

TEST_F(ScoreTest, OpsAnswerWithoutACache) {
  Process process(folder_, Command("--no-cache" + kSsd));
  EXPECT_EQ(Ask(process, R"({"user": 1, "items": [1, 2], "candidates": []})")["logits"],
            Json::array());
  EXPECT_EQ(Ask(process, R"({"op": "evict", "tier": "ssd"})")["ok"], true);
  EXPECT_EQ(Ask(process, R"({"op": "stats"})")["tokens"], Tokens(0, 0, 0, 2));
  EXPECT_EQ(process.Finish().status, 0);
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
}

TEST_F(ScoreTest, BadLinesGetErrorsAndTheStreamGoesOn) {
  const std::pair<std::string, std::string> kCases[] = {
      {R"({"user": 1, "items": [123456789]})", "123456789"},
      {Json{{"user", 1}, {"items", std::vector<int>(5000)}}.dump(), "max_seq_len"},
      {R"({"op": "flsh"})", "did you mean flush?"},
      {R"({"op": "evict"})", R"(evict needs "tier")"},
      {R"({"op": "evict", "tier": "disk"})", "use gpu, cpu or ssd"},
      {R"({"op": "flush", "user": 1})", R"(flush takes no "user")"},
      {"\xFF\xFF", "not valid UTF-8"},
      {std::string((32 << 20) + 100000, ' ') + "x", "over the limit of 32 MiB"}};
  std::string input;
  for (const auto& [line, message] : kCases) input += line + '\n';
  const Outcome outcome = Score("", input + R"({"user": 18446744073709551615, "candidates": [1]})");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("8 lines got errors"));
  const std::vector<std::string> lines = Lines(outcome.out);
  ASSERT_EQ(lines.size(), std::size(kCases) + 1);
  for (size_t i = 0; i < std::size(kCases); ++i) {
    const std::string error = Json::parse(lines[i])["error"];
    EXPECT_THAT(error, testing::StartsWith("line " + std::to_string(i + 1) + ": "));
    EXPECT_THAT(error, HasSubstr(kCases[i].second));
  }
  EXPECT_THAT(lines.back(), HasSubstr(R"("user":18446744073709551615,"logits":[[)"));
}

TEST_F(ScoreTest, PrettyPrintedJsonGetsOneErrorAndHidesNoRequest) {
  const Json request = {{"user", "}"}, {"items", {1, 2}}, {"candidates", {3}}};
  const Json batch = Json::array({request, request});
  const std::string spread[] = {request.dump(2),
                                batch.dump(1, '\t'),
                                batch.dump(0),
                                "[\r\n" + request.dump() + ",\r\n" + request.dump() + "\r\n]",
                                "{\"user\": 1,\n \"items\": [1]}",
                                "{\"user\": 1,",
                                "["};
  std::string input;
  for (const std::string& text : spread) input += text + '\n' + RequestOf(1) + '\n';
  const Outcome outcome = Score("--no-cache", input);
  EXPECT_EQ(outcome.status, 2);
  const std::vector<std::string> lines = Lines(outcome.out);
  ASSERT_EQ(lines.size(), 2 * std::size(spread)) << outcome.out;
  for (size_t i = 0; i < lines.size(); ++i)
    EXPECT_THAT(lines[i], testing::ContainsRegex(i % 2 == 0 ? "pretty-printed.*jq -c" : "logits"));
}

TEST_F(ScoreTest, LinesThatWereCutShortEachGetAnErrorAndHideNoRequest) {
  const std::string cut = R"({"user": 1, "items": [1,)";
  const std::string whole = RequestOf(1);
  const std::string lines[] = {cut, cut, whole, cut, ' ' + whole, '[' + whole + ',', cut, whole};
  std::string input;
  for (const std::string& line : lines) input += line + '\n';
  const std::vector<std::string> answers = Lines(Score("--no-cache", input).out);
  ASSERT_EQ(answers.size(), std::size(lines));
  for (size_t i = 0; i < answers.size(); ++i)
    EXPECT_THAT(answers[i], HasSubstr(lines[i].ends_with(',') ? "error" : "logits"));
}

TEST_F(ScoreTest, EveryWayOfSavingGivesTheSameAnswers) {
  const std::string clean = Score("", RequestOf(1) + '\n' + RequestOf(2) + '\n').out;
  ASSERT_EQ(Lines(clean).size(), 2);
  const std::string windows = RequestOf(1) + "\r\n \r\n\r\n" + RequestOf(2);
  for (const std::string& saved : {"\xEF\xBB\xBF" + windows, "\xFF\xFE" + AsciiToUtf16(windows)}) {
    const Outcome outcome = Score("", saved);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(outcome.out, clean);
  }
}

TEST_F(ScoreTest, AFlagBeatsTheFileAndZeroIsAValue) {
  folder_.Write("a.yml", "page_size: 16\nprefix_cache_min_tokens: 64\ncache_namespace: a\n");
  folder_.Write("b.json", R"({"page_size": 8})");
  const std::string variable = "RECSYS_FLEXKV_CONFIG_PATH=a.yml ";
  const std::string log =
      Run(variable + Command("--cache-namespace= --prefix-cache-min-tokens 0")).err;
  EXPECT_THAT(log, HasSubstr(" page_size=16 prefix_cache_min_tokens=0 "));
  EXPECT_THAT(log, HasSubstr(R"( cache_namespace="" )"));
  for (const std::string flag : {"--config b.json", "--flexkv-config-path b.json"}) {
    EXPECT_THAT(Run(variable + Command(flag)).err,
                HasSubstr(" page_size=8 prefix_cache_min_tokens=128 "));
  }
}

TEST_F(ScoreTest, BadUsageIsOneLine) {
  const std::string reckv = Quoted(RECKV_PROGRAM);
  folder_.Write("noisy.yml", "redis_host: cache\n");  // Its warning must not add a line.
  folder_.Write("config.json", "{");
  const std::pair<std::string, std::string> kCases[] = {
      {reckv, "no subcommand"},
      {reckv + " scor", "did you mean score?"},
      {reckv + " score", "--model-dir is missing"},
      {reckv + " score --model-dir .", "config.json"},
      {Command("--cpu_cache_gb=1"), "did you mean --cpu-cache-gb?"},
      {Command("--page-size 0"), R"(--page-size: page_size is "0")"},
      {Command("--page-size"), "--page-size has no value"},
      {Command("--model-version --threads 1"), "--model-version has no value"},
      {Command("--device gpu"), "gpu"},
      {Command("--config noisy.yml --ssd-cache-gb 1"), "ssd_cache_dir"},
      {Command("--config noisy.yml --cpu-cache-gb 1000000"), "cpu_cache_gb"},
      {Command("'no\nsuch'"), "cannot read no such"},
      {Command("."), "Is a directory"},
      {Command("a b"), R"(unexpected argument "b")"},
      {Command(">&-"), "stdout is closed"},
      {"RECSYS_FLEXKV_CONFIG_PATH=gone " + Command(""), "RECSYS_FLEXKV_CONFIG_PATH: cannot read"}};
  for (const auto& [command, message] : kCases) EXPECT_TRUE(Refused(Run(command), message));
}

TEST_F(ScoreTest, AReaderThatStopsIsAClearFailure) {
  Process process(folder_, Command(""));
  process.StopReading();
  process.Send(RequestOf(1) + '\n');
  const Outcome outcome = process.Finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("cannot write to stdout"));
}

TEST_F(ScoreTest, SignalsStopItWhileItWaitsForInput) {
  for (const int signal : {SIGINT, SIGTERM}) {
    Process process(folder_, Command(kSsd));
    EXPECT_EQ(Ask(process, RequestOf(1))["user"], 1);
    EXPECT_EQ(process.Kill(signal).status, -signal);
  }
}

}  // namespace
}  // namespace reckv
