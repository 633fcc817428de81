// No program's output replaces an input, a model, an SSD cache or another output.
#include <gmock/gmock.h>

#include <map>

#include "tests/programs/process.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;

class OverwritesTest : public testing::Test {
 protected:
  OverwritesTest() {
    const fs::path& top = folder_.path();
    fs::copy(RECKV_TEST_DATA_DIR "/models/items-only", top / "model");
    fs::create_directories(top / "ssd/shape-1");
    folder_.Write("ssd/shape-1/reckv.data", "blocks");
    folder_.Write("log.csv", "user,item\n1,2\n1,3\n");
    folder_.Write("data.yml", "prompt_tokens: 8\n");
    folder_.Write("c.yml",
                  "ssd_cache_dir: ssd\nremote_url: rediss://127.0.0.1?ssl_ca_certs=ca.pem");
    folder_.Write("ca.pem", "certificate");
    folder_.Write("in.jsonl", R"({"user": 7, "items": [1], "candidates": [2]})");
    folder_.Write("earlier", "a result");
    fs::create_symlink("log.csv", top / "soft");
    fs::create_symlink("model/config.json", top / "soft-config");
    fs::create_directory_symlink(".", top / "here");
    fs::create_hard_link(top / "log.csv", top / "hard");
    fs::create_hard_link(top / "model/model.safetensors", top / "hard-weights");
    fs::create_hard_link(top / "ssd/shape-1/reckv.data", top / "hard-blocks");
  }

  // `line` is for a shell, in which $bench and $reckv are the programs.
  Outcome Run(const std::string& line) {
    return Process(folder_, "bench=" + Quoted(RECKV_BENCH_PROGRAM) +
                                " reckv=" + Quoted(RECKV_PROGRAM) + " sh -c " + Quoted(line))
        .Finish();
  }

  void ExpectRefused(const std::string& line, const std::string& message) {
    const std::map<fs::path, std::string> before = Files();
    EXPECT_TRUE(Refused(Run(line), message)) << line;
    EXPECT_TRUE(Files() == before) << line;
  }

  std::map<fs::path, std::string> Files() const {
    std::map<fs::path, std::string> files;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder_.path())) {
      if (entry.is_regular_file()) files[entry.path()] = ReadWholeFile(entry.path());
    }
    return files;
  }

  TempFolder folder_;
};

const std::string kDryRun = R"("$bench" --dry-run --trace log.csv )";

TEST_F(OverwritesTest, NoOutputOfTheBenchmarkReplacesItsLogUnderAnyName) {
  for (const char* output : {"--csv log.csv", "--json ./model/../log.csv", "--html here/log.csv",
                             "--csv soft", "--csv hard", "--trace soft --csv log.csv",
                             "--json - >>log.csv", ">>hard", "--trace - --csv log.csv <log.csv"}) {
    ExpectRefused(kDryRun + output, "would write over --trace");
  }
  ExpectRefused("cat log.csv | " + kDryRun + "--trace - --csv log.csv", "piped to --trace");
}

TEST_F(OverwritesTest, NorAnyOtherFileThatTheRunReads) {
  ExpectRefused(R"("$bench" --data data.yml --json data.yml)", "over --data");
  ExpectRefused(kDryRun + "--config c.yml --json c.yml", "over the config file");
  ExpectRefused("RECSYS_FLEXKV_CONFIG_PATH=c.yml " + kDryRun + "--json c.yml", "the config file");
  ExpectRefused(kDryRun + "--config c.yml --json ca.pem", "remote_url's file");
  ExpectRefused(kDryRun + "--config c.yml --json hard-blocks", "the SSD cache's file");
  ExpectRefused(R"("$bench" --model-dir model --json model/config.json)", "the model's file");
  ExpectRefused(R"("$bench" --model-dir model --json hard-weights)", "the model's file");
}

TEST_F(OverwritesTest, NorAFileOfAModelOrACacheThatTheRunDoesNotName) {
  for (const char* output : {"model/model.safetensors", "soft-config", "- >>model/config.json"}) {
    ExpectRefused(kDryRun + "--json " + output, "a file of a model");
  }
  ExpectRefused(kDryRun + "--json ssd/shape-1/reckv.data", "a file of an SSD cache");
}

TEST_F(OverwritesTest, TwoOutputsCannotShareAFile) {
  for (const char* outputs : {"--json new --csv here/new", "--json earlier --html ./earlier",
                              "--json earlier >>earlier", "--json - --csv /dev/stdout"}) {
    ExpectRefused(kDryRun + outputs, "both write to");
  }
}

TEST_F(OverwritesTest, ScoreDoesNotAppendToWhatItReads) {
  const std::string score = R"("$reckv" score --model-dir model )";
  ExpectRefused(score + "in.jsonl >>in.jsonl", "over the input");
  ExpectRefused(score + "<in.jsonl >>in.jsonl", "over the input");
  ExpectRefused(score + "in.jsonl 1<>hard-weights", "the model's file");
  ExpectRefused(score + "in.jsonl --config c.yml >>c.yml", "the config file");
}

TEST_F(OverwritesTest, AnEarlierResultMayBeReplaced) {
  const std::string piped = "cat log.csv | " + kDryRun + "--trace - --json a --csv b --html c";
  for (const std::string& line :
       {kDryRun + "--model-dir model --json earlier --csv model/report.csv --html config.json",
        kDryRun + "--json /dev/null --csv /dev/null >/dev/null", piped, piped}) {
    const Outcome outcome = Run(line);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }
  EXPECT_THAT(ReadWholeFile(folder_.path() / "earlier"), testing::HasSubstr("digest"));
}

}  // namespace
}  // namespace reckv
